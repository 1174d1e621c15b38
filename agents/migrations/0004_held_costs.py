from decimal import Decimal

from django.db import migrations, models

import common.money


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0003_memory_scope"),
    ]

    operations = [
        migrations.AddField(
            model_name="task",
            name="estimated_cost_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0"), verbose_name="estimated cost (USD)"),
        ),
        migrations.AddField(
            model_name="task",
            name="held_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0"), verbose_name="held (USD)"),
        ),
        migrations.AddField(
            model_name="task",
            name="tree_held_usd",
            field=common.money.MoneyField(db_default=0, default=Decimal("0")),
        ),
        migrations.AddField(
            model_name="task",
            name="warnings",
            field=models.JSONField(blank=True, db_default=[], default=list),
        ),
    ]
