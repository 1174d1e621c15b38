import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0007_stored_profile"),
        ("analytics", "0006_saved_tokens"),
    ]

    operations = [
        migrations.CreateModel(
            name="CacheLifetimeCosts",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("phase", models.CharField(max_length=20)),
                ("model", models.CharField(max_length=200)),
                ("costs", models.JSONField(default=dict)),
                ("pause_count", models.FloatField(default=0)),
                ("long_cache", models.CharField(default="none", max_length=10)),
                (
                    "agent",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="agents.agent"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("agent", "phase", "model"), name="one_cache_lifetime")],
            },
        ),
    ]
