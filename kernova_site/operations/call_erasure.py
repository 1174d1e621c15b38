"""Removes from calls without a task what could identify a person or a prompt. Their tokens and costs stay."""

from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet

from analytics.models import LlmCall, SpendCounter
from analytics.reports.rollup import acquire_rollup_lock
from common.database import split_into_batches

# Whoever can read the database could confirm a guess of a short message from its hash.
_NO_HASHES = {"cache_metrics": None, "prefix_key": None, "turn_key": None}
_NO_IDENTIFIERS = _NO_HASHES | {"end_user": "", "request_id": ""}


def erase_user_calls(tenant_id: UUID, user: str) -> int:
    """Return the number of calls that were changed. Afterwards, no settlement adds to the spend of `user`."""
    # The exclusion lets SQLite see that the partial index applies.
    calls = LlmCall.objects.filter(tenant=tenant_id, end_user=user).exclude(end_user="")
    call_count = _update_calls(calls, _NO_IDENTIFIERS)
    with transaction.atomic():
        # Wait for a settlement that has already read the user.
        SpendCounter.objects.filter(tenant=tenant_id).select_for_update().first()
    return call_count


def erase_tenant_calls(tenant_id: UUID) -> None:
    calls = LlmCall.objects.filter(tenant=tenant_id, task=None)
    _update_calls(calls.exclude(end_user="", request_id="", prefix_key=None), _NO_IDENTIFIERS)


def prune_prompt_hashes(cutoff: datetime) -> int:
    """Clear the hashes of the gateway calls before `cutoff` that no job has yet to read, and return their count."""
    calls = LlmCall.objects.filter(turn_key__isnull=False, created_at__lt=cutoff, rolled_up=True, diagnosed=True)
    return _update_calls(calls, _NO_HASHES)


def _update_calls(calls: QuerySet[LlmCall], values: dict[str, Any]) -> int:
    call_ids = list(calls.values_list("pk", flat=True))
    for batch in split_into_batches(call_ids):
        with transaction.atomic():
            # The rollup updates the same rows in another order, which could deadlock.
            acquire_rollup_lock(skip_locked=False)
            LlmCall.objects.filter(pk__in=batch).update(**values)
    return len(call_ids)
