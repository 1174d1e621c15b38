from django.db import migrations

import common.money


class Migration(migrations.Migration):
    dependencies = [
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="tenant",
            name="user_daily_cap_usd",
            field=common.money.MoneyField(
                blank=True,
                help_text="For each end user. Leave empty for no cap.",
                null=True,
                verbose_name="daily cap per user (USD)",
            ),
        ),
    ]
