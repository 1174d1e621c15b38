"""This process's copy of the stored credentials, and the revisions that tell every process when to drop a part of it.

A model call makes no query for credentials: the latest revision arrives with the cooldowns, which it reads anyway.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from django.db import transaction
from django.db.models import Max
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from routing.cooldowns import read_routing_state
from routing.models import CooldownEntry, CredentialRevision, ProviderCredential
from runtime.fallback.credentials import Credentials
from runtime.providers.endpoint import Endpoint
from tenants.models import Tenant

MAX_CACHED_TENANTS = 2_048
_PLATFORM_OWNER = "platform"
# Locking this row makes revisions commit in the order of their numbers.
_LOCK_OWNER = "lock"
_TENANT_POLICY_FIELDS = ("allowed_providers", "allow_platform_credentials")


class CredentialCache:
    """Thread-safe. It queries outside its lock, so that the holder never waits for a database connection."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._revision = 0
        # By `CredentialRevision.owner`. A tenant's entry includes the platform's endpoints.
        self._entries: LRUCache[str, Credentials] = LRUCache(MAX_CACHED_TENANTS)

    def get_credentials(self, tenant_id: UUID | None = None) -> Credentials:
        """Return what the tenant may use or, without `tenant_id`, only the operator's credentials."""
        owner, revision = _format_owner(tenant_id), read_routing_state().credential_revision
        if revision != self._revision:
            self._evict_changed_entries(revision)
        with self._lock:
            credentials = self._entries.get(owner)
        if credentials is None:
            credentials = self._load_credentials(tenant_id)
            with self._lock:
                # Otherwise another thread has processed a change that the query may have missed.
                if revision == self._revision:
                    self._entries[owner] = credentials
        return credentials

    def _evict_changed_entries(self, revision: int) -> None:
        previous = self._revision
        owners = set(CredentialRevision.objects.filter(number__gt=previous).values_list("owner", flat=True))
        with self._lock:
            # The revision is lower after the database is restored from a backup.
            if _PLATFORM_OWNER in owners or revision < previous or self._revision < previous:
                self._entries.clear()
            for owner in owners:
                self._entries.pop(owner, None)
            self._revision = revision

    def _load_credentials(self, tenant_id: UUID | None) -> Credentials:
        if tenant_id is None:
            return Credentials(_load_endpoints(None))
        allowed_providers, allows_platform = Tenant.objects.values_list(*_TENANT_POLICY_FIELDS).get(pk=tenant_id)
        return Credentials(
            self.get_credentials().platform_endpoints,
            _load_endpoints(tenant_id),
            None if allowed_providers is None else frozenset(allowed_providers),
            allows_platform,
        )


def _format_owner(tenant_id: UUID | None) -> str:
    return str(tenant_id or _PLATFORM_OWNER)


def _load_endpoints(tenant_id: UUID | None) -> Mapping[str, Sequence[Endpoint]]:
    """Return an entry for each provider for which the owner has a credential, even a disabled one."""
    endpoints: dict[str, list[Endpoint]] = {}
    for credential in ProviderCredential.objects.filter(tenant=tenant_id).order_by("pk"):
        provider_endpoints = endpoints.setdefault(credential.provider, [])
        if credential.enabled and credential.get_base_url():
            provider_endpoints.append(credential.build_endpoint())
    return endpoints


@transaction.atomic
def _record_revision(tenant_id: UUID | None) -> None:
    CredentialRevision.objects.select_for_update().get_or_create(owner=_LOCK_OWNER)
    latest_number = CredentialRevision.objects.aggregate(latest=Max("number"))["latest"]
    CredentialRevision(_format_owner(tenant_id), latest_number + 1).save()
    # For the rest of this transaction, and for the other threads once it has committed.
    read_routing_state.cache_clear()
    transaction.on_commit(read_routing_state.cache_clear)


@receiver([post_save, post_delete], sender=ProviderCredential)
def record_credential_change(instance: ProviderCredential, update_fields: Any = None, **_: Any) -> None:
    """A signal also covers the deletes of an erasure. `QuerySet.update` sends none, so it must not change a value."""
    if update_fields is None or not update_fields.isdisjoint(("api_key", "base_url", "headers", "enabled")):
        # Every model call reads all cooldowns, so those of a replaced key must not accumulate.
        CooldownEntry.objects.filter(credential__startswith=str(instance.pk)).delete()
    _record_revision(instance.tenant_id)


@receiver(post_save, sender=Tenant)
def record_tenant_change(instance: Tenant, created: bool, update_fields: Any = None, **_: Any) -> None:
    if not created and (update_fields is None or not update_fields.isdisjoint(_TENANT_POLICY_FIELDS)):
        _record_revision(instance.pk)
