"""Inbound hooks, their delivery log and their deduplication receipts."""

import re
import uuid
from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import models
from django.urls import reverse

from agents.lifecycle.submission import MAX_GOAL_CHARACTERS
from agents.models import Agent, Task
from agents.models.tasks import TaskPriority
from common.encryption import EncryptedField
from tenants.models import ApiKey, Tenant
from webhooks.signing_secrets import MAX_SECRET_CHARACTERS, validate_standard_secret

DEFAULT_GOAL = "Read the attached webhook event and take the appropriate action."

_validate_name = RegexValidator(
    r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z", "Use letters and digits, and then also '_', '.', '-'."
)
# Web servers drop a header with an underscore in its name.
_validate_header = RegexValidator(r"^[A-Za-z0-9-]+\Z", "Use only letters, digits and '-'.")

MAX_EVENT_PATTERNS = 100
_EVENT_PATTERN = re.compile(r"[\w.:/* -]{1,100}")


def validate_event_patterns(patterns: Any) -> None:
    if not isinstance(patterns, list) or len(patterns) > MAX_EVENT_PATTERNS:
        raise ValidationError(f"Must be a list of at most {MAX_EVENT_PATTERNS} event names.")
    if not all(isinstance(pattern, str) and _EVENT_PATTERN.fullmatch(pattern) for pattern in patterns):
        raise ValidationError("An event name has up to 100 letters, digits, spaces and characters among _ . : / - *.")


class HttpMethod(models.TextChoices):
    POST = "POST", "POST"
    PUT = "PUT", "PUT"
    PATCH = "PATCH", "PATCH"


class SignatureAlgorithm(models.TextChoices):
    SHA256 = "sha256", "HMAC-SHA256 of the body"
    SHA512 = "sha512", "HMAC-SHA512 of the body"
    SHA1 = "sha1", "HMAC-SHA1 of the body"
    STANDARD = "standard-webhooks", "Standard Webhooks or Svix"
    STRIPE = "stripe", "Stripe"
    SLACK = "slack", "Slack"


class BodyDeduplication(models.TextChoices):
    AUTO = "auto", "If it first came with an unsigned delivery id"
    ALWAYS = "always", "Always"
    NEVER = "never", "Never"


# The schemes that sign a timestamp with the body, by the header that identifies each.
_SCHEMES_BY_HEADER: dict[str, str] = {
    "webhook-signature": SignatureAlgorithm.STANDARD,
    "svix-signature": SignatureAlgorithm.STANDARD,
    "stripe-signature": SignatureAlgorithm.STRIPE,
    "x-slack-signature": SignatureAlgorithm.SLACK,
}
_DEFAULT_SIGNATURE_HEADERS: dict[str, str] = {
    SignatureAlgorithm.SHA1: "x-hub-signature",
    **{scheme: header for header, scheme in reversed(_SCHEMES_BY_HEADER.items())},
}


class Webhook(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False, verbose_name="organisation")
    name = models.CharField(max_length=100, validators=[_validate_name], help_text="The last part of its address.")
    enabled = models.BooleanField(default=True)
    method = models.CharField(max_length=10, choices=HttpMethod, default=HttpMethod.POST)

    secret = EncryptedField(max_length=MAX_SECRET_CHARACTERS)
    signature_algorithm = models.CharField(max_length=20, choices=SignatureAlgorithm, default=SignatureAlgorithm.SHA256)
    signature_header = models.CharField(
        max_length=100,
        blank=True,
        validators=[_validate_header],
        help_text="Leave it empty for GitHub's header, or the one that the chosen scheme uses.",
    )
    id_header = models.CharField(
        "delivery id header", max_length=100, default="x-github-delivery", validators=[_validate_header]
    )
    event_header = models.CharField(max_length=100, default="x-github-event", validators=[_validate_header])
    deduplicate_bodies = models.CharField(
        max_length=10,
        choices=BodyDeduplication,
        default=BodyDeduplication.AUTO,
        help_text="When a body that was seen before counts as a redelivery.",
    )
    events = models.JSONField(
        default=list,
        db_default=models.Value([], models.JSONField()),
        blank=True,
        validators=[validate_event_patterns],
        help_text="The events that start a task, such as issues.opened or invoice.*. Every event, when empty.",
    )

    agent = models.ForeignKey(
        Agent, models.RESTRICT, null=True, blank=True, related_name="+", help_text="The default agent, when empty."
    )
    goal = models.TextField(max_length=MAX_GOAL_CHARACTERS, default=DEFAULT_GOAL)
    priority = models.PositiveSmallIntegerField(choices=TaskPriority, default=TaskPriority.MEDIUM)
    # The key whose tool policy applies to the hook's tasks. Null for a hook that staff created.
    key = models.ForeignKey(
        ApiKey, models.RESTRICT, null=True, editable=False, related_name="+", verbose_name="created by key"
    )
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="webhook_name_per_tenant")]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.agent and self.agent.tenant_id != self.tenant_id:
            raise ValidationError({"agent": "This agent belongs to another organisation."})
        if self.agent and self.agent.deleted_at and self.enabled:
            message = f"The agent {self.agent} has been deleted. Choose another agent, or disable the hook."
            raise ValidationError({"agent": message})
        algorithm = self.signature_algorithm
        if (
            algorithm in _SCHEMES_BY_HEADER.values()
            and _SCHEMES_BY_HEADER.get(self.header_to_verify.lower()) != algorithm
        ):
            raise ValidationError(
                {"signature_header": f"The {algorithm} scheme uses {_DEFAULT_SIGNATURE_HEADERS[algorithm]}."}
            )
        if self.is_standard and self.secret:
            try:
                validate_standard_secret(self.secret)
            except ValidationError as error:
                raise ValidationError({"secret": error}) from None

    @property
    def path(self) -> str:
        return reverse("hook", args=[self.tenant.slug, self.name])

    @property
    def header_to_verify(self) -> str:
        return self.signature_header or _DEFAULT_SIGNATURE_HEADERS.get(self.signature_algorithm, "x-hub-signature-256")

    @property
    def scheme(self) -> str:
        """The `SignatureAlgorithm` in effect: a sender's own signature header selects that sender's scheme."""
        return _SCHEMES_BY_HEADER.get(self.header_to_verify.lower(), self.signature_algorithm)

    @property
    def is_standard(self) -> bool:
        return self.scheme == SignatureAlgorithm.STANDARD

    @property
    def signs_timestamp(self) -> bool:
        return self.scheme in _SCHEMES_BY_HEADER.values()


class HookOutcome(models.TextChoices):
    ACCEPTED = "accepted", "accepted"
    PING = "ping", "ping"
    FILTERED = "filtered", "filtered"
    REFUSED = "refused", "refused"


class HookDelivery(models.Model):
    """An entry of the inbound log. The body is stored only if the signature is valid."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries", db_index=False)
    outcome = models.CharField(max_length=10, choices=HookOutcome)
    error_code = models.CharField(max_length=50, blank=True)
    reason = models.TextField(blank=True)
    verified = models.BooleanField("signature verified", default=False)
    event = models.CharField(max_length=200, blank=True)
    delivery_id = models.CharField("sender's delivery id", max_length=200, blank=True)
    # Unredacted, for replay. The admin shows a redacted copy.
    body = models.TextField(blank=True)
    body_digest = models.CharField(max_length=64, blank=True)
    id_digest = models.CharField(max_length=64, blank=True)
    replayable = models.BooleanField(default=False)
    task = models.ForeignKey(Task, models.SET_NULL, null=True, blank=True, related_name="+")
    repeats = models.PositiveIntegerField(default=0, help_text="How many more times the same request came.")
    replayed_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField("received", auto_now_add=True)

    class Meta:
        verbose_name = "webhook delivery"
        verbose_name_plural = "webhook deliveries"
        indexes = [
            models.Index(fields=["webhook", "created_at"], name="hook_delivery_by_hook"),
            # Also finds a hook's unverified requests, whose digest is empty.
            models.Index(fields=["webhook", "body_digest", "created_at"], name="hook_delivery_by_body"),
            models.Index(fields=["created_at"], name="hook_delivery_by_time"),
        ]

    def __str__(self) -> str:
        return f"{self.event or 'Request'} to {self.webhook}"


class Receipt(models.Model):
    """Deduplication record of a delivery id or body. It commits with the task it started and may outlive it."""

    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="receipts", db_index=False)
    digest = models.CharField(max_length=64)
    task_id = models.UUIDField()
    # Null for a body digest: the body's signature never expires, so its receipt is never pruned.
    prunable_since = models.DateTimeField(null=True, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["webhook", "digest"], name="one_receipt_per_digest")]

    def __str__(self) -> str:
        return self.digest
