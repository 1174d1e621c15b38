"""Stores cooldowns in the database, so that all workers share them."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple
from uuid import UUID

from cachetools import TTLCache, cached
from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet

from agents import round_sql
from common.sql import fetch_rows
from routing.models import CooldownEntry, ProviderCredential
from runtime.fallback.cooldowns import Cooldown, CooldownScope
from runtime.providers.failures import TRANSIENT_REASONS, FailureReason
from tenants import audit
from tenants.audit import Actor

logger = logging.getLogger(__name__)

# An expired cooldown is kept this long, to count consecutive failures.
_EXPIRED_RETENTION_SECONDS = 3_600
# Every model call reads the cooldowns, so a busy process shares one query. It sees another's change this much later.
_CACHE_SECONDS = 0.05

_COOLDOWN_COLUMNS = [field.name for field in fields(Cooldown)]


class RoutingState(NamedTuple):
    cooldowns: Mapping[CooldownScope, Cooldown]
    credential_revision: int


def _parse_cooldown(reason: str, failures: int, until: float | None, *other_columns: Any) -> Cooldown:
    return Cooldown(FailureReason(reason), failures, math.inf if until is None else until, *other_columns)


# No `condition`: threads that wait for another's query could hold every pooled connection.
@cached(TTLCache(maxsize=1, ttl=_CACHE_SECONDS), lock=threading.Lock())
def read_routing_state() -> RoutingState:
    """Call `read_routing_state.cache_clear` after changing a part of the result."""
    rows = fetch_rows(round_sql.select_routing_state())
    cooldowns = {CooldownScope(*row[1:6]): _parse_cooldown(*row[6:]) for row in rows if row[1]}
    return RoutingState(cooldowns, credential_revision=rows[0][0])


class DatabaseCooldownStore:
    def get_all(self) -> Mapping[CooldownScope, Cooldown]:
        return read_routing_state().cooldowns

    def update(self, scope: CooldownScope, change: Callable[[Cooldown | None], Cooldown]) -> None:
        try:
            self._upsert_entry(scope, change)
        except IntegrityError:
            # Another worker inserted the row first, so the retry can lock it.
            self._upsert_entry(scope, change)
        read_routing_state.cache_clear()

    @transaction.atomic
    def _upsert_entry(self, scope: CooldownScope, change: Callable[[Cooldown | None], Cooldown]) -> None:
        row = CooldownEntry.objects.select_for_update().filter(**asdict(scope)).first()
        before = _parse_cooldown(*(getattr(row, name) for name in _COOLDOWN_COLUMNS)) if row else None
        if (after := change(before)) != before:
            columns = asdict(scope) | asdict(after) | {"until": None if after.until == math.inf else after.until}
            entry = CooldownEntry(pk=row.pk if row else None, **columns)
            entry.save()
            if after.reason not in TRANSIENT_REASONS and after.until > (before.until if before else 0):
                skipped = scope.model or f"Every model of {scope.provider}"
                skipped += f" under the key {entry.credential_id}" if entry.credential_id else ""
                logger.warning("%s is being skipped (%s), and waiting is unlikely to fix it.", skipped, after.reason)

    def clear(self, scope: CooldownScope) -> None:
        CooldownEntry.objects.filter(**asdict(scope)).delete()
        read_routing_state.cache_clear()


def filter_active_cooldowns() -> QuerySet[CooldownEntry]:
    is_active = Q(until=None) | Q(until__gt=time.time())
    return CooldownEntry.objects.filter(is_active).order_by("provider", "model")


def list_cooldowns_with_keys() -> list[tuple[CooldownEntry, ProviderCredential | None]]:
    """Return each active cooldown with its stored credential, which is None for the environment's key."""
    entries = list(filter_active_cooldowns())
    credentials = ProviderCredential.objects.select_related("tenant").defer("api_key", "headers")
    by_id = credentials.in_bulk({entry.credential_id for entry in entries if entry.credential_id})
    return [(entry, by_id.get(UUID(entry.credential_id)) if entry.credential_id else None) for entry in entries]


def list_platform_cooldowns() -> list[tuple[CooldownEntry, ProviderCredential | None]]:
    """Like `list_cooldowns_with_keys`, without tenants' own keys, whose failures must not alert the operator."""
    return [(entry, key) for entry, key in list_cooldowns_with_keys() if not (key and key.tenant_id)]


def prune_cooldowns() -> int:
    """Delete entries that expired over an hour ago, and return their count.

    Every model call reads all entries, and an inactive tenant's would otherwise stay forever.
    """
    return CooldownEntry.objects.filter(until__lt=time.time() - _EXPIRED_RETENTION_SECONDS).delete()[0]


def reset_cooldowns(actor: Actor, entries: QuerySet[CooldownEntry]) -> int:
    """Delete `entries`, which ends the cooldowns and resets their failure counts. Return the number deleted."""
    with transaction.atomic():
        locked_entries = list(entries.select_for_update().order_by("pk"))
        for entry in locked_entries:
            audit.record_change(actor, "reset", entry, before=audit.build_snapshot(entry))
            entry.delete()
    read_routing_state.cache_clear()
    return len(locked_entries)
