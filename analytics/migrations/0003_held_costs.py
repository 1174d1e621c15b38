from decimal import Decimal

from django.db import migrations, models

import common.money


class Migration(migrations.Migration):
    dependencies = [
        ("analytics", "0002_cache_metrics"),
    ]

    # In the order in which running workers lock these tables, so that the migration cannot deadlock with one.
    operations = [
        migrations.AddField(
            model_name="spendcounter",
            name="day_held_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0")),
        ),
        migrations.AddField(
            model_name="spendcounter",
            name="month_held_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0")),
        ),
        migrations.AddField(
            model_name="llmcall",
            name="held_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0"), verbose_name="held (USD)"),
        ),
        migrations.AddField(
            model_name="daytotal",
            name="estimated_cost",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="daytotal",
            name="held",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="agenttotal",
            name="estimated_cost",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="agenttotal",
            name="held",
            field=models.BigIntegerField(db_default=0),
        ),
    ]
