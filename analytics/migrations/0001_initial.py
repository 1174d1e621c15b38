from decimal import Decimal

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import common.money


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("agents", "0001_initial"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="SpendCounter",
            fields=[
                (
                    "tenant",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="spend",
                        serialize=False,
                        to="tenants.tenant",
                    ),
                ),
                ("day", models.DateField()),
                ("day_usd", common.money.MoneyField(default=Decimal("0"))),
                ("month_usd", common.money.MoneyField(default=Decimal("0"))),
                ("reserved_usd", common.money.MoneyField(default=Decimal("0"))),
                ("day_warned", models.BooleanField(default=False)),
                ("month_warned", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="AgentMissTotal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                (
                    "cause",
                    models.CharField(
                        choices=[
                            ("first_use", "First use"),
                            ("expired", "Expired"),
                            ("instructions_changed", "Instructions changed"),
                            ("brand_changed", "Brand guidance changed"),
                            ("reference_changed", "Business reference changed"),
                            ("tools_changed", "Tool set changed"),
                            ("fallback", "Fallback to another model"),
                            ("compaction", "Compaction"),
                            ("too_short", "Prefix too short"),
                            ("caching_off", "Caching off"),
                            ("unexplained", "Unexplained"),
                        ],
                        max_length=30,
                    ),
                ),
                ("tokens", models.BigIntegerField(default=0)),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="cost (USD)")),
                ("day", models.DateField()),
                ("misses", models.BigIntegerField(default=0)),
                ("tenant_id", models.UUIDField()),
                ("agent_id", models.UUIDField()),
            ],
            options={
                "indexes": [models.Index(fields=["tenant_id", "day"], name="miss_total_by_tenant")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("agent_id", "day", "model", "phase", "cause"), name="one_agent_miss_total"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="AgentTotal",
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
                ("tokens_in", models.BigIntegerField()),
                ("tokens_read", models.BigIntegerField()),
                ("tokens_written", models.BigIntegerField()),
                ("tokens_out", models.BigIntegerField()),
                ("measured", models.BigIntegerField()),
                ("measured_in", models.BigIntegerField()),
                ("measured_read", models.BigIntegerField()),
                ("measured_written", models.BigIntegerField()),
                ("input_cost", models.BigIntegerField()),
                ("uncached_cost", models.BigIntegerField()),
                ("write_premium", models.BigIntegerField()),
                ("latency", models.BigIntegerField()),
                ("reused_reads", models.BigIntegerField()),
                ("compacted_tokens", models.BigIntegerField()),
                ("completed_cost", models.BigIntegerField()),
                ("days", models.PositiveSmallIntegerField()),
                ("tenant_id", models.UUIDField()),
                ("agent_id", models.UUIDField()),
                ("completed_tasks", models.BigIntegerField()),
            ],
            options={
                "indexes": [models.Index(fields=["tenant_id", "days", "day"], name="total_by_tenant")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("days", "day", "agent_id", "model", "phase"), name="one_agent_total"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="CarriedTasks",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("previous_day", models.DateField()),
                ("agent_id", models.UUIDField()),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                ("tasks", models.BigIntegerField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("day", "previous_day", "agent_id", "model", "phase"), name="one_carry"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="DayMissTotal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                (
                    "cause",
                    models.CharField(
                        choices=[
                            ("first_use", "First use"),
                            ("expired", "Expired"),
                            ("instructions_changed", "Instructions changed"),
                            ("brand_changed", "Brand guidance changed"),
                            ("reference_changed", "Business reference changed"),
                            ("tools_changed", "Tool set changed"),
                            ("fallback", "Fallback to another model"),
                            ("compaction", "Compaction"),
                            ("too_short", "Prefix too short"),
                            ("caching_off", "Caching off"),
                            ("unexplained", "Unexplained"),
                        ],
                        max_length=30,
                    ),
                ),
                ("tokens", models.BigIntegerField(default=0)),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="cost (USD)")),
                ("day", models.DateField()),
                ("misses", models.BigIntegerField(default=0)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("day", "model", "phase", "cause"), name="one_day_miss_total")
                ],
            },
        ),
        migrations.CreateModel(
            name="DayTotal",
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
                ("tokens_in", models.BigIntegerField()),
                ("tokens_read", models.BigIntegerField()),
                ("tokens_written", models.BigIntegerField()),
                ("tokens_out", models.BigIntegerField()),
                ("measured", models.BigIntegerField()),
                ("measured_in", models.BigIntegerField()),
                ("measured_read", models.BigIntegerField()),
                ("measured_written", models.BigIntegerField()),
                ("input_cost", models.BigIntegerField()),
                ("uncached_cost", models.BigIntegerField()),
                ("write_premium", models.BigIntegerField()),
                ("latency", models.BigIntegerField()),
                ("reused_reads", models.BigIntegerField()),
                ("compacted_tokens", models.BigIntegerField()),
                ("completed_cost", models.BigIntegerField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("day", "model", "phase"), name="one_day_total")],
            },
        ),
        migrations.CreateModel(
            name="LlmCall",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("phase", models.CharField(max_length=20)),
                ("provider", models.CharField(max_length=50)),
                ("model", models.CharField(max_length=200)),
                ("served_model", models.CharField(blank=True, max_length=200)),
                ("policy_version", models.PositiveIntegerField(default=0)),
                ("is_fallback", models.BooleanField(default=False)),
                ("effort", models.CharField(blank=True, max_length=10)),
                ("max_output_tokens", models.PositiveIntegerField(default=0)),
                ("estimated_prices", models.BooleanField(default=False)),
                (
                    "status",
                    models.CharField(
                        choices=[("reserved", "Reserved"), ("succeeded", "Succeeded"), ("failed", "Failed")],
                        default="reserved",
                        max_length=10,
                    ),
                ),
                ("reason", models.CharField(blank=True, max_length=30, verbose_name="why it failed")),
                (
                    "billing",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("reported", "reported"),
                            ("estimated", "estimated"),
                            ("unknown", "unknown"),
                            ("none", "none"),
                        ],
                        max_length=10,
                    ),
                ),
                ("lease_token", models.BigIntegerField(blank=True, null=True)),
                ("reserved_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="reserved (USD)")),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="cost (USD)")),
                ("latency_ms", models.PositiveIntegerField(default=0)),
                ("input_tokens", models.PositiveIntegerField(default=0)),
                ("cache_read_tokens", models.PositiveIntegerField(default=0)),
                ("cache_write_tokens", models.PositiveIntegerField(default=0)),
                ("cache_write_long_tokens", models.PositiveIntegerField(default=0)),
                ("output_tokens", models.PositiveIntegerField(default=0)),
                ("reasoning_tokens", models.PositiveIntegerField(default=0)),
                ("raw_usage", models.JSONField(blank=True, null=True)),
                ("input_rate", common.money.MoneyField(default=Decimal("0"))),
                ("cache_read_rate", common.money.MoneyField(default=Decimal("0"))),
                ("cache_write_rate", common.money.MoneyField(default=Decimal("0"))),
                ("cache_write_long_rate", common.money.MoneyField(default=Decimal("0"))),
                ("output_rate", common.money.MoneyField(default=Decimal("0"))),
                ("rolled_up", models.BooleanField(db_default=False, default=False)),
                ("diagnosed", models.BooleanField(db_default=False, default=False)),
                (
                    "agent",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="agents.agent",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.RESTRICT, related_name="calls", to="agents.task"
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "verbose_name": "model call",
                "db_table": "llm_calls",
                "indexes": [
                    models.Index(fields=["tenant", "created_at"], name="call_by_tenant"),
                    models.Index(fields=["created_at"], name="call_by_time"),
                    models.Index(condition=models.Q(("status", "reserved")), fields=["status"], name="call_reserved"),
                    models.Index(condition=models.Q(("rolled_up", False)), fields=["id"], name="call_not_rolled_up"),
                    models.Index(
                        condition=models.Q(("diagnosed", False)),
                        fields=["agent", "created_at"],
                        name="call_undiagnosed",
                    ),
                    models.Index(
                        condition=models.Q(("diagnosed", True)),
                        fields=["agent", "model", "phase", "created_at"],
                        name="call_lane",
                    ),
                    models.Index(fields=["model", "created_at"], name="call_by_model"),
                    models.Index(
                        condition=models.Q(("phase", "loop"), _negated=True),
                        fields=["phase", "created_at"],
                        name="call_by_phase",
                    ),
                    models.Index(condition=models.Q(("status", "failed")), fields=["created_at"], name="call_failed"),
                    models.Index(
                        condition=models.Q(("is_fallback", True)), fields=["created_at"], name="call_to_fallback"
                    ),
                    models.Index(
                        condition=models.Q(("billing", "unknown")), fields=["created_at"], name="call_unknown_outcome"
                    ),
                    models.Index(
                        condition=models.Q(("cost_usd__gt", models.F("reserved_usd"))),
                        fields=["created_at"],
                        name="call_over_reservation",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="SeenVersion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("days_sent", models.BigIntegerField()),
                ("day", models.DateField()),
                ("agent_id", models.UUIDField()),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                ("kind", models.CharField(max_length=10)),
                ("digest", models.CharField(max_length=64)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("day", "agent_id", "model", "phase", "kind", "digest"), name="one_seen_version"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="CacheEfficiency",
            fields=[],
            options={
                "verbose_name": "Cache Efficiency",
                "verbose_name_plural": "Cache Efficiency",
                "proxy": True,
            },
            bases=("analytics.daytotal",),
        ),
        migrations.CreateModel(
            name="Usage",
            fields=[],
            options={
                "verbose_name": "Usage",
                "verbose_name_plural": "Usage",
                "proxy": True,
            },
            bases=("analytics.daytotal",),
        ),
        migrations.CreateModel(
            name="CacheMiss",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", models.CharField(max_length=200)),
                ("phase", models.CharField(max_length=20)),
                (
                    "cause",
                    models.CharField(
                        choices=[
                            ("first_use", "First use"),
                            ("expired", "Expired"),
                            ("instructions_changed", "Instructions changed"),
                            ("brand_changed", "Brand guidance changed"),
                            ("reference_changed", "Business reference changed"),
                            ("tools_changed", "Tool set changed"),
                            ("fallback", "Fallback to another model"),
                            ("compaction", "Compaction"),
                            ("too_short", "Prefix too short"),
                            ("caching_off", "Caching off"),
                            ("unexplained", "Unexplained"),
                        ],
                        max_length=30,
                    ),
                ),
                ("tokens", models.BigIntegerField(default=0)),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="cost (USD)")),
                ("tenant_id", models.UUIDField()),
                ("agent_id", models.UUIDField()),
                ("created_at", models.DateTimeField()),
                ("evidence", models.CharField(max_length=300)),
                (
                    "edit",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="tenants.auditentry",
                    ),
                ),
                (
                    "call",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="misses",
                        to="analytics.llmcall",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "cache misses",
                "indexes": [
                    models.Index(fields=["created_at"], name="miss_by_time"),
                    models.Index(fields=["cause", "created_at"], name="miss_by_cause"),
                    models.Index(fields=["tenant_id", "created_at"], name="miss_by_tenant"),
                    models.Index(condition=models.Q(("edit__isnull", False)), fields=["edit"], name="miss_by_edit"),
                    models.Index(
                        condition=models.Q(("edit__isnull", False)), fields=["created_at"], name="miss_after_edit"
                    ),
                ],
                "constraints": [models.UniqueConstraint(fields=("call", "cause"), name="one_miss_per_cause")],
            },
        ),
    ]
