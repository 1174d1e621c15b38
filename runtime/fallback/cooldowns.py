"""Cooldowns (circuit breakers) for models and credentials after a failure."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from runtime.catalogue.schema import CooldownSeconds
from runtime.policy import Chain
from runtime.providers.failures import TRANSIENT_REASONS, FailureReason

_CREDENTIAL_REASONS = (FailureReason.BILLING, FailureReason.AUTH)
# These are specific to one request, so they start no cooldown.
_REQUEST_SPECIFIC_REASONS = (
    FailureReason.INVALID_REQUEST,
    FailureReason.CONTEXT_OVERFLOW,
    FailureReason.CONTENT_FILTER,
    FailureReason.INVALID_OUTPUT,
    FailureReason.CANCELLED,
)
# One tenant's request can cause these while the model works for all other tenants.
_TENANT_SCOPED_REASONS = (
    FailureReason.SERVER,
    FailureReason.TIMEOUT,
    FailureReason.FORBIDDEN,
    FailureReason.MODEL_NOT_FOUND,
)
_MAX_PROBE_INTERVAL_SECONDS = 120


@dataclass(frozen=True)
class CooldownScope:
    """What a cooldown applies to: one model under one credential or, if `model` is empty, the whole credential."""

    provider: str
    credential: str
    model: str = ""
    # If nonzero, limits the scope to calls with this attempt timeout, which is below the default.
    timeout_seconds: float = 0
    # If not empty, limits the scope to this tenant's calls.
    tenant: str = ""

    @property
    def model_scope(self) -> CooldownScope:
        return CooldownScope(self.provider, self.credential, self.model)

    @property
    def credential_scope(self) -> CooldownScope:
        return CooldownScope(self.provider, self.credential)

    @property
    def all_tenants_scope(self) -> CooldownScope:
        return replace(self, tenant="")

    @property
    def enclosing_scopes(self) -> tuple[CooldownScope, ...]:
        """Every scope whose cooldown applies to this one, from the narrowest to the widest."""
        return self, self.all_tenants_scope, replace(self, timeout_seconds=0), self.model_scope, self.credential_scope

    def get_affected_scope(self, reason: FailureReason) -> CooldownScope:
        """Return the scope that a failure for `reason` affects. A short timeout does not affect calls with a longer
        one.
        """
        if reason in _CREDENTIAL_REASONS:
            return self.credential_scope
        if reason not in _TENANT_SCOPED_REASONS:
            return self.model_scope
        return self if reason is FailureReason.TIMEOUT else replace(self, timeout_seconds=0)


@dataclass(frozen=True)
class Cooldown:
    """Retained after it expires, to count consecutive failures. `until` is infinite if only a reset ends it."""

    reason: FailureReason
    failures: int
    until: float
    detail: str = ""
    # A probe is a request sent during the cooldown, because the whole chain is in cooldown.
    probe_count: int = 0
    # No probe is sent before this time: the provider's Retry-After, or the backoff after a failed probe.
    next_probe_at: float = 0
    # While a probe is in flight, the time at which it times out.
    probe_expires_at: float = 0

    def allows_probe(self, now: float) -> bool:
        return self.until < math.inf and max(self.next_probe_at, self.probe_expires_at) <= now


class CooldownStore(Protocol):
    def get_all(self) -> Mapping[CooldownScope, Cooldown]: ...

    def update(self, scope: CooldownScope, change: Callable[[Cooldown | None], Cooldown]) -> None:
        """Read and replace one entry, atomically."""

    def clear(self, scope: CooldownScope) -> None: ...


class MemoryCooldownStore:
    def __init__(self) -> None:
        self._entries: dict[CooldownScope, Cooldown] = {}
        self._lock = threading.Lock()

    def get_all(self) -> Mapping[CooldownScope, Cooldown]:
        return self._entries.copy()

    def update(self, scope: CooldownScope, change: Callable[[Cooldown | None], Cooldown]) -> None:
        with self._lock:
            self._entries[scope] = change(self._entries.get(scope))

    def clear(self, scope: CooldownScope) -> None:
        self._entries.pop(scope, None)


def find_active_cooldowns(
    entries: Mapping[CooldownScope, Cooldown], scope: CooldownScope, now: float
) -> dict[CooldownScope, Cooldown]:
    """Return the unexpired cooldowns that apply to `scope`, from the narrowest to the widest."""
    return {
        key: entry
        for key in (scope.enclosing_scopes if entries else ())
        if (entry := entries.get(key)) and entry.until > now
    }


def find_longest_cooldown(
    entries: Mapping[CooldownScope, Cooldown], scope: CooldownScope, now: float
) -> Cooldown | None:
    """Return the active cooldown of `scope` that expires last, or None."""
    return max(find_active_cooldowns(entries, scope, now).values(), key=lambda entry: entry.until, default=None)


def acquire_probe(store: CooldownStore, scope: CooldownScope, cooldown: Cooldown, now: float, timeout: float) -> bool:
    """Return whether this caller acquired the single probe of `scope`. `cooldown` is its last read entry."""
    acquired = False

    def acquire(current: Cooldown | None) -> Cooldown:
        nonlocal acquired
        current = current or _build_expired_cooldown(cooldown)
        acquired = current.allows_probe(now)
        return replace(current, probe_expires_at=now + timeout) if acquired else current

    store.update(scope, acquire)
    return acquired


def release_probe(
    store: CooldownStore, scope: CooldownScope, cooldown: Cooldown, now: float, *, back_off: bool
) -> None:
    """Release the probe of `scope` after it did not succeed. With `back_off`, double the interval to the next one."""

    def release(current: Cooldown | None) -> Cooldown:
        current = replace(current or _build_expired_cooldown(cooldown), probe_expires_at=0)
        if not back_off:
            return current
        interval = min(2 ** min(current.probe_count, 20), _MAX_PROBE_INTERVAL_SECONDS)
        next_probe_at = max(current.next_probe_at, now + interval)
        return replace(current, probe_count=current.probe_count + 1, next_probe_at=next_probe_at)

    store.update(scope, release)


def _build_expired_cooldown(cooldown: Cooldown) -> Cooldown:
    """Build the entry to store for a `cooldown` that another caller has cleared since it was read."""
    return Cooldown(cooldown.reason, failures=0, until=0)


@dataclass(frozen=True)
class FailureEvent:
    """One failed attempt, which starts or extends a cooldown."""

    reason: FailureReason
    detail: str
    retry_after: float | None
    failed_at: float

    def record(self, store: CooldownStore, scope: CooldownScope, chain: Chain, defaults: CooldownSeconds) -> None:
        """Update the cooldown in `store`. A tenant-scoped one applies to all once a second tenant has it."""
        if self.reason in _REQUEST_SPECIFIC_REASONS:
            return
        scope, change = (
            scope.get_affected_scope(self.reason),
            partial(self._compute_next_cooldown, chain=chain, defaults=defaults),
        )
        store.update(scope, change)
        if scope.tenant and any(
            stored_scope != scope
            and stored_scope.all_tenants_scope == scope.all_tenants_scope
            and self._is_confirming_failure(entry)
            for stored_scope, entry in store.get_all().items()
        ):
            store.update(scope.all_tenants_scope, change)
            # The shared cooldown replaces it, so that any tenant's success ends it.
            store.clear(scope)

    def _is_confirming_failure(self, cooldown: Cooldown) -> bool:
        is_same_kind = cooldown.reason is self.reason or {cooldown.reason, self.reason} <= TRANSIENT_REASONS
        return is_same_kind and cooldown.until > self.failed_at

    def _compute_next_cooldown(self, previous: Cooldown | None, chain: Chain, defaults: CooldownSeconds) -> Cooldown:
        if self.reason is FailureReason.MODEL_NOT_FOUND:
            return Cooldown(self.reason, 1, math.inf, self.detail)
        retry_at = self.failed_at + self.retry_after if self.retry_after else 0
        if previous and previous.until > self.failed_at:
            # Only a Retry-After extends it. Otherwise every probe and every call already in flight would.
            until, next_probe_at = max(previous.until, retry_at), max(previous.next_probe_at, retry_at)
            return replace(previous, until=until, next_probe_at=next_probe_at)
        failure_count = previous.failures + 1 if previous else 1
        base_seconds = chain.cooldown_seconds or getattr(defaults, self.reason)
        seconds = min(
            base_seconds * 2 ** min(failure_count - 1, 20),
            chain.longest_cooldown_seconds or max(defaults.longest, base_seconds),
        )
        probe_count = previous.probe_count if previous else 0
        return Cooldown(
            self.reason, failure_count, max(self.failed_at + seconds, retry_at), self.detail, probe_count, retry_at
        )
