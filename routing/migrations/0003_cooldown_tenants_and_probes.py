from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("routing", "0002_copy_llm_override"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="cooldownentry",
            name="one_cooldown_per_scope",
        ),
        migrations.AddField(
            model_name="cooldownentry",
            name="next_probe_at",
            field=models.FloatField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="cooldownentry",
            name="probe_count",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="cooldownentry",
            name="probe_expires_at",
            field=models.FloatField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="cooldownentry",
            name="tenant",
            field=models.CharField(blank=True, db_default="", default="", max_length=36),
        ),
        migrations.AddConstraint(
            model_name="cooldownentry",
            constraint=models.UniqueConstraint(
                fields=("provider", "credential", "model", "timeout_seconds", "tenant"), name="one_cooldown_per_scope"
            ),
        ),
    ]
