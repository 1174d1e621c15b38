import uuid
from decimal import Decimal

import django.core.validators
import django.db.models.deletion
import django.db.models.functions.text
import django.db.models.manager
import django.utils.timezone
from django.db import migrations, models

import agents.models.agent
import common.encryption
import common.json_values
import common.money
import common.validators


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="JobTurn",
            fields=[
                ("name", models.CharField(max_length=50, primary_key=True, serialize=False)),
                ("due_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Agent",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=100)),
                ("description", models.TextField(blank=True, max_length=2000)),
                ("instructions", models.TextField(blank=True, max_length=100000)),
                (
                    "role",
                    models.CharField(
                        default="general",
                        help_text="Picks the default model tier. An unlisted role uses the cheap one.",
                        max_length=50,
                    ),
                ),
                (
                    "tool_policy",
                    common.json_values.JsonField(
                        blank=True,
                        default=dict,
                        help_text='For example {"allow": ["product.*"], "deny": ["*.delete"]}. Deny wins. Leave allow out to allow everything; an empty allow list allows nothing.',
                        validators=[common.validators.validate_tool_policy],
                    ),
                ),
                (
                    "approval",
                    common.json_values.JsonField(
                        blank=True,
                        default=dict,
                        help_text='For example {"require": ["product.update"], "skip": ["memory.delete"]}. Destructive tools need approval unless skipped.',
                        validators=[common.validators.validate_approval_rules],
                    ),
                ),
                (
                    "config",
                    common.json_values.JsonField(
                        blank=True, default=dict, validators=[agents.models.agent.validate_config]
                    ),
                ),
                (
                    "is_default",
                    models.BooleanField(
                        default=False, help_text="Runs the tasks that name no agent.", verbose_name="default"
                    ),
                ),
                (
                    "paused",
                    models.BooleanField(
                        default=False, help_text="Stops its tasks before their next model call. Set by staff."
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("deleted_at", models.DateTimeField(editable=False, null=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="agents",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("deleted_at", None)),
                        fields=("tenant", "name"),
                        name="agent_name_per_tenant",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("is_default", True)),
                        fields=("tenant",),
                        name="one_default_agent_per_tenant",
                    ),
                ],
            },
            managers=[
                ("with_deleted", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="PromptPrefix",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=32)),
                ("content", models.TextField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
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
                "constraints": [models.UniqueConstraint(fields=("tenant", "digest"), name="one_prefix_per_digest")],
            },
        ),
        migrations.CreateModel(
            name="Brand",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("voice", models.TextField(blank=True, max_length=5000)),
                ("writing_guidance", models.TextField(blank=True, max_length=20000)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="brand_by_id"),
                    models.Index(fields=["tenant", "revision"], name="brand_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="brand_by_name"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="McpServer",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=100)),
                (
                    "tool_prefix",
                    models.CharField(
                        blank=True,
                        help_text="Put before the name of each of its tools, such as github_.",
                        max_length=50,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9_.-]+\\Z", "Use only letters, digits, '_', '.' and '-'."
                            )
                        ],
                    ),
                ),
                (
                    "enabled",
                    models.BooleanField(
                        default=True, help_text="Switching it off hides its tools and keeps their list."
                    ),
                ),
                (
                    "availability",
                    common.json_values.JsonField(
                        blank=True,
                        default=dict,
                        help_text='Its tools are visible only while this holds. For example {"kind": "auth", "providerId": "github"}.',
                    ),
                ),
                ("managed", models.BooleanField(default=False, editable=False, verbose_name="registered by staff")),
                ("endpoint", models.JSONField(editable=False)),
                ("credentials", common.encryption.EncryptedField(editable=False)),
                ("last_error", models.TextField(blank=True, editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="mcp_servers",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "verbose_name": "MCP server",
                "constraints": [models.UniqueConstraint(fields=("tenant", "name"), name="mcp_server_name_per_tenant")],
            },
        ),
        migrations.CreateModel(
            name="Memory",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "memories",
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="memory_by_id"),
                    models.Index(fields=["tenant", "revision"], name="memory_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="memory_by_name"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "type",
                    models.CharField(
                        choices=[
                            ("task.completed", "Task Completed"),
                            ("task.failed", "Task Failed"),
                            ("approval.needed", "Approval Needed"),
                            ("budget.threshold", "Budget Threshold"),
                        ],
                        max_length=40,
                    ),
                ),
                ("data", models.JSONField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="tenants.tenant"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Playbook",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("content", models.TextField(blank=True, max_length=100000)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="playbook_by_id"),
                    models.Index(fields=["tenant", "revision"], name="playbook_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="playbook_by_name"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Product",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("sku", models.CharField(blank=True, max_length=100, verbose_name="SKU")),
                ("category", models.CharField(blank=True, max_length=200)),
                (
                    "price",
                    models.DecimalField(
                        blank=True,
                        decimal_places=4,
                        max_digits=15,
                        null=True,
                        validators=[django.core.validators.MinValueValidator(Decimal("0"))],
                    ),
                ),
                (
                    "currency",
                    models.CharField(
                        default="USD",
                        max_length=3,
                        validators=[
                            django.core.validators.RegexValidator("^[A-Z]{3}$", "Use an ISO 4217 code such as EUR.")
                        ],
                    ),
                ),
                ("attributes", common.json_values.JsonField(blank=True, default=dict)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="product_by_id"),
                    models.Index(fields=["tenant", "revision"], name="product_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="product_by_name"
                    ),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("sku"), name="product_by_sku"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="RecordClock",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.CharField(max_length=20)),
                ("revision", models.BigIntegerField(default=0)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="tenants.tenant"
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("tenant", "kind"), name="one_clock_per_tenant_and_kind")
                ],
            },
        ),
        migrations.CreateModel(
            name="Segment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("criteria", common.json_values.JsonField(blank=True, default=dict)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="segment_by_id"),
                    models.Index(fields=["tenant", "revision"], name="segment_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="segment_by_name"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Strategy",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True, max_length=20000)),
                ("archived", models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")),
                ("revision", models.BigIntegerField(editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("content", models.TextField(blank=True, max_length=100000)),
                (
                    "status",
                    models.CharField(
                        choices=[("draft", "Draft"), ("published", "Published")], default="draft", max_length=10
                    ),
                ),
                (
                    "review_by",
                    models.DateField(blank=True, help_text="After this date the strategy is stale.", null=True),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "strategies",
                "indexes": [
                    models.Index(fields=["tenant", "id"], name="strategy_by_id"),
                    models.Index(fields=["tenant", "revision"], name="strategy_by_revision"),
                    models.Index(
                        models.F("tenant"), django.db.models.functions.text.Lower("name"), name="strategy_by_name"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Task",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("source", models.CharField(default="api", max_length=20)),
                ("goal", models.TextField()),
                ("context", models.JSONField(blank=True, default=dict)),
                (
                    "priority",
                    models.PositiveSmallIntegerField(
                        choices=[(0, "critical"), (1, "high"), (2, "medium"), (3, "low")], default=2
                    ),
                ),
                ("max_cost_cents", models.PositiveIntegerField(blank=True, null=True)),
                ("timeout_seconds", models.PositiveIntegerField(blank=True, null=True)),
                ("synthesize", models.BooleanField(default=True)),
                ("conversation_id", models.CharField(blank=True, max_length=200)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("request_digest", models.CharField(blank=True, max_length=32)),
                ("ancestors", models.JSONField(blank=True, default=list)),
                ("forked_from", models.UUIDField(blank=True, null=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("waiting_approval", "Waiting Approval"),
                            ("waiting_children", "Waiting Children"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        max_length=20,
                    ),
                ),
                ("result", models.TextField(blank=True)),
                ("error_code", models.CharField(blank=True, max_length=50)),
                ("error_message", models.TextField(blank=True)),
                ("simulated", models.BooleanField(default=False)),
                ("state_version", models.PositiveSmallIntegerField(blank=True, null=True)),
                ("policy_version", models.PositiveIntegerField(blank=True, null=True)),
                ("budget_usd", common.money.MoneyField(blank=True, null=True, verbose_name="budget (USD)")),
                ("cost_usd", common.money.MoneyField(default=Decimal("0"), verbose_name="cost (USD)")),
                (
                    "tree_cost_usd",
                    common.money.MoneyField(default=Decimal("0"), verbose_name="cost with sub-agents (USD)"),
                ),
                ("tree_reserved_usd", common.money.MoneyField(default=Decimal("0"))),
                ("model_calls", models.PositiveIntegerField(default=0)),
                ("input_tokens", models.PositiveBigIntegerField(default=0)),
                ("cache_read_tokens", models.PositiveBigIntegerField(default=0)),
                ("cache_write_tokens", models.PositiveBigIntegerField(default=0)),
                ("output_tokens", models.PositiveBigIntegerField(default=0)),
                ("queued_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("run_after", models.DateTimeField(default=django.utils.timezone.now)),
                ("lease_token", models.BigIntegerField(blank=True, null=True)),
                ("lease_expires_at", models.DateTimeField(blank=True, null=True)),
                ("lost_leases", models.PositiveSmallIntegerField(default=0)),
                ("deadline_at", models.DateTimeField(blank=True, null=True)),
                ("clock_stopped_at", models.DateTimeField(blank=True, null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                (
                    "agent",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="tasks",
                        to="agents.agent",
                    ),
                ),
                (
                    "key",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="tenants.apikey",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="children",
                        to="agents.task",
                    ),
                ),
                (
                    "prefix",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="tasks",
                        to="agents.promptprefix",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="descendants",
                        to="agents.task",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tasks",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "status", "priority", "queued_at"], name="task_queue"),
                    models.Index(fields=["status", "created_at"], name="task_by_status"),
                    models.Index(fields=["tenant", "created_at"], name="task_by_tenant"),
                    models.Index(fields=["tenant", "status", "created_at"], name="task_by_tenant_status"),
                    models.Index(fields=["agent", "tenant", "created_at"], name="task_by_agent"),
                    models.Index(fields=["agent", "tenant", "status", "created_at"], name="task_by_agent_status"),
                    models.Index(fields=["created_at"], name="task_by_time"),
                    models.Index(fields=["tenant", "conversation_id", "created_at"], name="task_by_conversation"),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key", ""), _negated=True),
                        fields=("tenant", "idempotency_key"),
                        name="task_idempotency",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="McpListing",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("content", models.TextField()),
                ("tool_count", models.PositiveIntegerField()),
                ("partial", models.TextField(blank=True, verbose_name="why the list may be incomplete")),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "server",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="listing", to="agents.mcpserver"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TaskInput",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="input",
                        serialize=False,
                        to="agents.task",
                    ),
                ),
                ("images", models.JSONField(default=list)),
                ("attachment", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "task", "position", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("position", models.PositiveIntegerField()),
                ("entry", models.TextField()),
                (
                    "task",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="steps",
                        to="agents.task",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Approval",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("call_key", models.CharField(max_length=50)),
                ("tool", models.CharField(max_length=300)),
                ("arguments", models.JSONField()),
                ("call_digest", models.CharField(max_length=64)),
                ("rule", models.TextField(verbose_name="why it needs approval")),
                ("in_doubt", models.BooleanField(default=False, verbose_name="may already have happened")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("approved", "Approved"),
                            ("denied", "Denied"),
                            ("expired", "Expired"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="pending",
                        max_length=10,
                    ),
                ),
                (
                    "reason",
                    models.TextField(
                        blank=True, help_text="Given with the decision. The model sees it after a denial."
                    ),
                ),
                ("decided_by", models.CharField(blank=True, max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("expires_at", models.DateTimeField()),
                ("decided_at", models.DateTimeField(blank=True, null=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="approvals",
                        to="agents.task",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "created_at"], name="approval_by_tenant"),
                    models.Index(fields=["tenant", "status", "created_at"], name="approval_by_tenant_status"),
                    models.Index(fields=["created_at"], name="approval_by_time"),
                    models.Index(fields=["status", "expires_at"], name="approval_by_status"),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("task", "call_key", "call_digest"), name="one_approval_per_call")
                ],
            },
        ),
        migrations.CreateModel(
            name="TraceEvent",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("type", models.CharField(max_length=40)),
                ("data", models.JSONField(default=dict)),
                (
                    "task",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="trace",
                        to="agents.task",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["task", "id"], name="trace_in_order")],
            },
        ),
    ]
