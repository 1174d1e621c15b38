from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("analytics", "0009_gateway_calls"),
    ]

    operations = [
        migrations.AddField(
            model_name="llmcall",
            name="credential_id",
            field=models.UUIDField(blank=True, null=True, verbose_name="provider key"),
        ),
        migrations.AddField(
            model_name="llmcall",
            name="paid_by",
            field=models.CharField(
                choices=[("platform", "The operator"), ("tenant", "The organisation")],
                db_default="platform",
                default="platform",
                max_length=10,
            ),
        ),
    ]
