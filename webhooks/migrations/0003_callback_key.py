import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("tenants", "0001_initial"),
        ("webhooks", "0002_event_filter_and_sender_schemes"),
    ]

    operations = [
        migrations.AddField(
            model_name="callback",
            name="key",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.RESTRICT,
                related_name="+",
                to="tenants.apikey",
                verbose_name="created by key",
            ),
        ),
    ]
