from decimal import Decimal

import django.db.models.deletion
from django.db import migrations, models

import agents.models.users
import common.money


class Migration(migrations.Migration):
    dependencies = [
        ("analytics", "0007_cache_lifetimes"),
        ("tenants", "0002_user_daily_cap"),
    ]

    operations = [
        migrations.CreateModel(
            name="UserSpend",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "user",
                    models.CharField(
                        blank=True,
                        db_column="end_user",
                        db_default="",
                        default="",
                        max_length=256,
                        validators=[agents.models.users.validate_user],
                    ),
                ),
                ("day", models.DateField()),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"))),
                ("held_usd", common.money.MoneyField(default=Decimal("0"))),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tenants.tenant",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("tenant", "user", "day"), name="one_spend_per_user_and_day")
                ],
            },
        ),
        migrations.CreateModel(
            name="UserTotal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                ("attempts", models.BigIntegerField()),
                ("failed_attempts", models.BigIntegerField()),
                ("fallbacks", models.BigIntegerField()),
                ("unknown_outcomes", models.BigIntegerField()),
                ("over_reservations", models.BigIntegerField()),
                ("cost", models.BigIntegerField()),
                ("failed_cost", models.BigIntegerField()),
                ("estimated_cost", models.BigIntegerField(db_default=0)),
                ("held", models.BigIntegerField(db_default=0)),
                ("tokens_in", models.BigIntegerField()),
                ("tokens_read", models.BigIntegerField()),
                ("tokens_written", models.BigIntegerField()),
                ("tokens_out", models.BigIntegerField()),
                ("days", models.PositiveSmallIntegerField()),
                (
                    "user",
                    models.CharField(
                        blank=True,
                        db_column="end_user",
                        db_default="",
                        default="",
                        max_length=256,
                        validators=[agents.models.users.validate_user],
                    ),
                ),
                ("agent_id", models.UUIDField()),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tenants.tenant",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["days", "day", "tenant"], name="user_total_by_block")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("tenant", "user", "days", "day", "agent_id", "model", "phase"), name="one_user_total"
                    )
                ],
            },
        ),
    ]
