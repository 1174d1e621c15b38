from django.db import migrations, models

import common.validators


class Migration(migrations.Migration):
    dependencies = [
        ("tenants", "0002_user_daily_cap"),
    ]

    operations = [
        migrations.AddField(
            model_name="tenant",
            name="allow_platform_credentials",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Whether a call may move to the operator's keys when the organisation's own key cannot serve it.",
                verbose_name="may fall back to the operator's keys",
            ),
        ),
        migrations.AddField(
            model_name="tenant",
            name="allowed_providers",
            field=models.JSONField(
                blank=True,
                help_text="The only providers that get its data, under any key. Null allows all, and an empty list none.",
                null=True,
                validators=[common.validators.validate_provider_names],
            ),
        ),
    ]
