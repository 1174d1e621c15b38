import uuid

import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import common.encryption
import webhooks.models.callbacks
import webhooks.signing_secrets


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("agents", "0001_initial"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Callback",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                (
                    "url",
                    common.encryption.EncryptedField(
                        max_length=4096, validators=[webhooks.models.callbacks.validate_url], verbose_name="URL"
                    ),
                ),
                (
                    "events",
                    models.JSONField(
                        default=webhooks.models.callbacks.list_event_types,
                        validators=[webhooks.models.callbacks.validate_events],
                    ),
                ),
                (
                    "include_children",
                    models.BooleanField(default=False, help_text="Also report the end of each sub-agent's task."),
                ),
                (
                    "enabled",
                    models.BooleanField(
                        default=True, help_text="While it is off, new events are dropped and retries wait."
                    ),
                ),
                (
                    "secret",
                    common.encryption.EncryptedField(default=webhooks.signing_secrets.generate_secret, max_length=1000),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Webhook",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                (
                    "name",
                    models.CharField(
                        help_text="The last part of its address.",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9][A-Za-z0-9_.-]*\\Z", "Use letters and digits, and then also '_', '.', '-'."
                            )
                        ],
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
                (
                    "method",
                    models.CharField(
                        choices=[("POST", "POST"), ("PUT", "PUT"), ("PATCH", "PATCH")], default="POST", max_length=10
                    ),
                ),
                ("secret", common.encryption.EncryptedField(max_length=1000)),
                (
                    "signature_algorithm",
                    models.CharField(
                        choices=[
                            ("sha256", "HMAC-SHA256 of the body"),
                            ("sha512", "HMAC-SHA512 of the body"),
                            ("sha1", "HMAC-SHA1 of the body"),
                            ("standard-webhooks", "Standard Webhooks"),
                        ],
                        default="sha256",
                        max_length=20,
                    ),
                ),
                (
                    "signature_header",
                    models.CharField(
                        blank=True,
                        help_text="Leave it empty for the header that GitHub or Standard Webhooks uses.",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9-]+\\Z", "Use only letters, digits and '-'."
                            )
                        ],
                    ),
                ),
                (
                    "id_header",
                    models.CharField(
                        default="x-github-delivery",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9-]+\\Z", "Use only letters, digits and '-'."
                            )
                        ],
                        verbose_name="delivery id header",
                    ),
                ),
                (
                    "event_header",
                    models.CharField(
                        default="x-github-event",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9-]+\\Z", "Use only letters, digits and '-'."
                            )
                        ],
                    ),
                ),
                (
                    "deduplicate_bodies",
                    models.CharField(
                        choices=[
                            ("auto", "If it first came with an unsigned delivery id"),
                            ("always", "Always"),
                            ("never", "Never"),
                        ],
                        default="auto",
                        help_text="When a body that was seen before counts as a redelivery.",
                        max_length=10,
                    ),
                ),
                (
                    "goal",
                    models.TextField(
                        default="Read the attached webhook event and take the appropriate action.", max_length=200000
                    ),
                ),
                (
                    "priority",
                    models.PositiveSmallIntegerField(
                        choices=[(0, "critical"), (1, "high"), (2, "medium"), (3, "low")], default=2
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "agent",
                    models.ForeignKey(
                        blank=True,
                        help_text="The default agent, when empty.",
                        null=True,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="agents.agent",
                    ),
                ),
                (
                    "key",
                    models.ForeignKey(
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="tenants.apikey",
                        verbose_name="created by key",
                    ),
                ),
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
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("tenant", "name"), name="webhook_name_per_tenant")],
            },
        ),
        migrations.CreateModel(
            name="CallbackDelivery",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                (
                    "event",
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
                ("task_id", models.UUIDField(blank=True, null=True)),
                ("body", models.TextField()),
                (
                    "status",
                    models.CharField(
                        choices=[("pending", "pending"), ("delivered", "delivered"), ("failed", "failed")],
                        default="pending",
                        max_length=10,
                    ),
                ),
                ("next_attempt_at", models.DateTimeField(blank=True, null=True, verbose_name="next attempt")),
                ("lease_token", models.UUIDField(blank=True, null=True)),
                ("failures", models.PositiveSmallIntegerField(default=0)),
                ("attempts", models.JSONField(blank=True, default=list)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "callback",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="webhooks.callback",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "callback deliveries",
                "indexes": [
                    models.Index(fields=["next_attempt_at"], name="callback_delivery_due"),
                    models.Index(fields=["callback", "next_attempt_at"], name="callback_delivery_queue"),
                    models.Index(fields=["callback", "created_at"], name="callback_delivery_log"),
                    models.Index(fields=["created_at"], name="callback_delivery_by_time"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64)),
                ("task_id", models.UUIDField()),
                ("prunable_since", models.DateTimeField(db_index=True, null=True)),
                (
                    "webhook",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="receipts",
                        to="webhooks.webhook",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("webhook", "digest"), name="one_receipt_per_digest")],
            },
        ),
        migrations.CreateModel(
            name="HookDelivery",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                (
                    "outcome",
                    models.CharField(
                        choices=[("accepted", "accepted"), ("ping", "ping"), ("refused", "refused")], max_length=10
                    ),
                ),
                ("error_code", models.CharField(blank=True, max_length=50)),
                ("reason", models.TextField(blank=True)),
                ("verified", models.BooleanField(default=False, verbose_name="signature verified")),
                ("event", models.CharField(blank=True, max_length=200)),
                ("delivery_id", models.CharField(blank=True, max_length=200, verbose_name="sender's delivery id")),
                ("body", models.TextField(blank=True)),
                ("body_digest", models.CharField(blank=True, max_length=64)),
                ("id_digest", models.CharField(blank=True, max_length=64)),
                ("replayable", models.BooleanField(default=False)),
                (
                    "repeats",
                    models.PositiveIntegerField(default=0, help_text="How many more times the same request came."),
                ),
                ("replayed_by", models.CharField(blank=True, max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="received")),
                (
                    "task",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="agents.task",
                    ),
                ),
                (
                    "webhook",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="webhooks.webhook",
                    ),
                ),
            ],
            options={
                "verbose_name": "webhook delivery",
                "verbose_name_plural": "webhook deliveries",
                "indexes": [
                    models.Index(fields=["webhook", "created_at"], name="hook_delivery_by_hook"),
                    models.Index(fields=["webhook", "body_digest", "created_at"], name="hook_delivery_by_body"),
                    models.Index(fields=["created_at"], name="hook_delivery_by_time"),
                ],
            },
        ),
    ]
