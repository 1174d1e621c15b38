"""The inbound delivery log. Only requests with a valid signature can make it grow without bound."""

from contextlib import suppress
from datetime import datetime, timedelta

from django.db import IntegrityError
from django.db.models import F
from django.utils import timezone

from common.database import delete_in_batches
from common.errors import ApiError
from webhooks.models import HookDelivery, Receipt
from webhooks.models.hooks import HookOutcome

MAX_UNVERIFIED_DELIVERIES = 100
_RATE_LIMIT_WINDOW = timedelta(minutes=1)


def record_rejection(delivery: HookDelivery, error: ApiError) -> None:
    delivery.outcome, delivery.error_code, delivery.reason = HookOutcome.REFUSED, error.code, error.message
    record_without_task(delivery)


def record_without_task(delivery: HookDelivery) -> None:
    # The hook may have been deleted since the request arrived.
    with suppress(IntegrityError):
        (_record_verified if delivery.verified else _record_unverified)(delivery)


def _record_verified(delivery: HookDelivery) -> None:
    """Log a signed request that started no task. Repeats share a row, because anyone who saw it can resend it."""
    duplicates = delivery.webhook.deliveries.filter(
        body_digest=delivery.body_digest, outcome=delivery.outcome, error_code=delivery.error_code
    )
    if not duplicates.update(repeats=F("repeats") + 1):
        delivery.save()


def _record_unverified(delivery: HookDelivery) -> None:
    """Log an unverified request, keeping the newest `MAX_UNVERIFIED_DELIVERIES`. If that many arrived within
    `_RATE_LIMIT_WINDOW`, write nothing, to protect the database.
    """
    unverified = delivery.webhook.deliveries.filter(body_digest="")
    oldest = (
        unverified.order_by("-created_at").values_list("created_at", flat=True)[MAX_UNVERIFIED_DELIVERIES - 1 :].first()
    )
    if oldest:
        if oldest > timezone.now() - _RATE_LIMIT_WINDOW:
            return
        unverified.filter(created_at__lte=oldest).delete()
    delivery.save()


def prune_deliveries(before: datetime) -> int:
    """Delete deliveries and id receipts older than `before`, and return the number of deliveries deleted. Body receipts
    are kept.
    """
    delete_in_batches(Receipt.objects.filter(prunable_since__lt=before))
    return delete_in_batches(HookDelivery.objects.filter(created_at__lt=before))
