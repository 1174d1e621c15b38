"""This process's router, built from the catalogue file, the discovered models, stored keys and shared cooldowns."""

import copy
import functools
import math
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import fields
from uuid import UUID

from agents.models import Agent
from common.catalogue import get_file_catalogue
from routing.cooldowns import DatabaseCooldownStore, read_routing_state
from routing.credential_cache import CredentialCache
from routing.models import ListedModel
from runtime.fallback.credentials import Credentials
from runtime.providers.discovery import merge_discovered_models
from runtime.providers.listing import ModelListing
from runtime.router import Router

REFRESH_INTERVAL_SECONDS = 5


def load_listed_models() -> list[ModelListing]:
    rows = ListedModel.objects.order_by("provider", "name").values_list(*(field.name for field in fields(ModelListing)))
    return [ModelListing(*row) for row in rows]


class _RouterCache:
    def __init__(self) -> None:
        self._file_catalogue = get_file_catalogue()
        self.credentials = CredentialCache()
        router = Router(self._file_catalogue, os.environ, DatabaseCooldownStore())
        self.router = router.with_credentials(self.credentials.get_credentials)
        self.refreshed_at = -math.inf
        self._listings: list[ModelListing] = []

    def refresh(self) -> None:
        # Query outside the lock, so that its holder never waits for a database connection.
        started, listings = time.monotonic(), load_listed_models()
        with _lock:
            if started < self.refreshed_at:
                return
            if listings != self._listings:
                # A shallow copy shares the SDK clients, while calls in flight keep their original catalogue.
                router = copy.copy(self.router)
                router.catalogue = merge_discovered_models(self._file_catalogue, listings)
                self.router, self._listings = router, listings
            self.refreshed_at = started


_lock = threading.Lock()
_router_cache: _RouterCache | None = None


def _get_router_cache() -> _RouterCache:
    global _router_cache
    with _lock:
        _router_cache = _router_cache or _RouterCache()
        return _router_cache


def get_router(required_model_ids: Iterable[str] = ()) -> Router:
    """Return the cached router, refreshed if it is older than `REFRESH_INTERVAL_SECONDS` or lacks any of
    `required_model_ids`. It has only the operator's keys, so it must not serve a tenant's call.
    """
    cache = _get_router_cache()
    if (
        time.monotonic() - cache.refreshed_at > REFRESH_INTERVAL_SECONDS
        or not cache.router.catalogue.models.keys() >= set(required_model_ids)
    ):
        cache.refresh()
    return cache.router


def get_tenant_router(tenant_id: UUID, agent_id: UUID | None = None, required_model_ids: Iterable[str] = ()) -> Router:
    """Return a view of the cached router that uses only the credentials and providers that the tenant may use.

    The view follows later changes of both. Calls with the same `agent_id` start with the same key.
    """
    load_credentials = functools.partial(_get_router_cache().credentials.get_credentials, tenant_id)
    return get_router(required_model_ids).with_credentials(load_credentials, str(agent_id or tenant_id))


def get_refreshed_router() -> Router:
    """Refresh and return the router. Pages and edits must see a discovery that another process just stored."""
    cache = _get_router_cache()
    cache.refresh()
    return _pin_credentials(cache.router)


def get_refreshed_agent_router(agent: Agent) -> Router:
    """Refresh the router, and return the view that serves the calls of `agent`."""
    _get_router_cache().refresh()
    return _pin_credentials(get_tenant_router(agent.tenant_id, agent.pk))


def _pin_credentials(router: Router) -> Router:
    """Return a view that reads the latest credentials once, at its first use, so that a page shows one state."""

    @functools.cache
    def load_credentials() -> Credentials:
        read_routing_state.cache_clear()
        return router.load_credentials()

    return router.with_credentials(load_credentials, router.affinity_key)


def reset_router() -> None:
    """Drop the cached router, so that the next use reloads the catalogue file and the credentials."""
    global _router_cache
    with _lock:
        _router_cache = None
    get_file_catalogue.cache_clear()
    read_routing_state.cache_clear()
