"""A tenant's callback URLs and the deliveries queued for them."""

import uuid
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from agents.models.tasks import EventType
from common.encryption import EncryptedField
from runtime.security.ssrf import MAX_URL_LENGTH, SsrfGuard, parse_url
from runtime.text.input_errors import InvalidInput
from tenants.models import ApiKey, Tenant
from webhooks.signing_secrets import MAX_SECRET_CHARACTERS, generate_secret


def validate_url(url: str) -> None:
    try:
        SsrfGuard(settings.KERNOVA_ALLOW_PRIVATE_HOSTS).check_url(url)
    except InvalidInput as error:
        raise ValidationError(error.cause) from None
    if parse_url(url).userinfo:
        raise ValidationError("Must hold no user name or password. The signature shows that Kernova is the sender.")


def validate_events(value: Any) -> None:
    if isinstance(value, list) and any(event not in EventType.values for event in value):
        raise ValidationError(f"The events are {', '.join(EventType.values)}.")


def list_event_types() -> list[str]:
    return list(EventType.values)


class Callback(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", verbose_name="organisation")
    # Encrypted, and so kept out of the audit log, because many services put a key in it.
    url = EncryptedField("URL", max_length=MAX_URL_LENGTH, validators=[validate_url])
    events = models.JSONField(default=list_event_types, validators=[validate_events])
    include_children = models.BooleanField(default=False, help_text="Also report the end of each sub-agent's task.")
    enabled = models.BooleanField(default=True, help_text="While it is off, new events are dropped and retries wait.")
    secret = EncryptedField(max_length=MAX_SECRET_CHARACTERS, default=generate_secret)
    # Only tasks that this key can access are reported. Null reports every task.
    key = models.ForeignKey(
        ApiKey, models.RESTRICT, null=True, editable=False, related_name="+", verbose_name="created by key"
    )
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    def __str__(self) -> str:
        return parse_url(self.url).netloc.decode()


class DeliveryStatus(models.TextChoices):
    PENDING = "pending", "pending"
    DELIVERED = "delivered", "delivered"
    FAILED = "failed", "failed"


class CallbackDelivery(models.Model):
    """One event for one callback. The row is both a queue entry and a log entry."""

    # Sent as `webhook-id`, the same on every attempt.
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    callback = models.ForeignKey(Callback, models.CASCADE, related_name="deliveries", db_index=False)
    event = models.CharField(max_length=40, choices=EventType)
    task_id = models.UUIDField(null=True, blank=True)
    body = models.TextField()
    status = models.CharField(max_length=10, choices=DeliveryStatus, default=DeliveryStatus.PENDING)
    # Null unless pending. During an attempt, the time at which the lease expires.
    next_attempt_at = models.DateTimeField("next attempt", null=True, blank=True)
    # Random for each attempt. A worker whose token no longer matches records no result.
    lease_token = models.UUIDField(null=True, blank=True)
    # Failed attempts since the delivery was queued or last resent.
    failures = models.PositiveSmallIntegerField(default=0)
    # The latest attempts, oldest first.
    attempts = models.JSONField(default=list, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "callback deliveries"
        indexes = [
            models.Index(fields=["next_attempt_at"], name="callback_delivery_due"),
            models.Index(fields=["callback", "next_attempt_at"], name="callback_delivery_queue"),
            models.Index(fields=["callback", "created_at"], name="callback_delivery_log"),
            models.Index(fields=["created_at"], name="callback_delivery_by_time"),
        ]

    def __str__(self) -> str:
        return f"{self.event} to {self.callback}"
