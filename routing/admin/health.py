"""The provider health page."""

from collections import Counter
from typing import Any

from django.contrib import admin, messages
from django.db.models import Count, Max
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import URLPattern

from common.errors import ApiError
from routing.access_check import require_providers
from routing.admin.base import CustomPagesAdmin
from routing.catalogue import get_refreshed_router, load_listed_models
from routing.cooldowns import filter_active_cooldowns, list_cooldowns_with_keys, reset_cooldowns
from routing.discovery import DiscoveryResult, discover_models
from routing.flags import list_flags_in_use
from routing.models import CooldownEntry, ListedModel, ProviderCredential
from routing.status import list_model_statuses
from runtime.providers.discovery import find_unpriced_models
from runtime.router import Router
from tenants.audit import Actor
from tenants.models import Tenant

HEALTH_URL_NAME = "admin:routing_cooldownentry_changelist"


def _build_live_context(router: Router) -> dict[str, Any]:
    cooldowns = list_cooldowns_with_keys()
    platform_cooldowns = [entry for entry, key in cooldowns if not (key and key.tenant_id)]
    key_counts = Counter(endpoint.provider.name for endpoint in router.list_platform_endpoints())
    tenant_keys = ProviderCredential.objects.filter(enabled=True, tenant__isnull=False)
    tenant_key_counts = dict(tenant_keys.values_list("provider").annotate(Count("pk")))
    listed_at = dict(ListedModel.objects.values_list("provider").annotate(Max("seen_at")))
    providers = [
        {
            "provider": provider,
            "missing": router.get_missing_setting(provider),
            "cooling": [entry for entry in platform_cooldowns if entry.provider == name],
            "key_count": key_counts[name],
            "tenant_key_count": tenant_key_counts.get(name, 0),
            "listed_at": listed_at.get(name),
        }
        for name, provider in router.catalogue.providers.items()
    ]
    tenants = Tenant.objects.filter(pk__in=[entry.tenant for entry, _ in cooldowns if entry.tenant])
    names = {str(tenant.pk): tenant.name for tenant in tenants}
    return {"providers": providers, "cooldowns": [(entry, key, names.get(entry.tenant)) for entry, key in cooldowns]}


def _add_discovery_messages(request: HttpRequest, results: list[DiscoveryResult]) -> None:
    for result in results:
        if result.error:
            messages.error(
                request, f"The list of {result.provider} could not be read, so its last one stays. {result.error}"
            )
    if estimated := [name for result in results for name in result.estimated]:
        messages.warning(request, f"New, with their family's prices as an estimate: {', '.join(estimated)}.")
    if succeeded := [result for result in results if not result.error]:
        messages.success(
            request, f"Listed: {', '.join(f'{result.listed} at {result.provider}' for result in succeeded)}."
        )


@admin.register(CooldownEntry)
class ProviderHealth(CustomPagesAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.build_url_pattern("", self.health_view, "changelist", "GET", "HEAD"),
            self.build_url_pattern("live/", self.live_view, "live", "GET"),
            self.build_url_pattern("reset/", self.reset_view, "reset_all", "POST"),
            self.build_url_pattern("<int:entry_id>/reset/", self.reset_view, "reset", "POST"),
            self.build_url_pattern("discover/", self.discover_view, "discover", "POST"),
        ]

    def health_view(self, request: HttpRequest) -> HttpResponse:
        router = get_refreshed_router()
        context = {
            "attention": list_flags_in_use(),
            "statuses": list_model_statuses(router),
            "unpriced": find_unpriced_models(router.catalogue, load_listed_models()),
        }
        return self.render_page(request, "health", context | _build_live_context(router))

    def live_view(self, request: HttpRequest) -> HttpResponse:
        return render(request, "routing/providers.html", _build_live_context(get_refreshed_router()))

    def reset_view(self, request: HttpRequest, entry_id: int | None = None) -> HttpResponse:
        entries = filter_active_cooldowns() if entry_id is None else filter_active_cooldowns().filter(pk=entry_id)
        count = reset_cooldowns(Actor.from_request(request), entries)
        messages.success(request, "Reset. The next call tries again." if count else "That cooldown had already ended.")
        return redirect(HEALTH_URL_NAME)

    def discover_view(self, request: HttpRequest) -> HttpResponse:
        try:
            require_providers(get_refreshed_router())
            _add_discovery_messages(request, discover_models())
        except ApiError as error:
            messages.error(request, error.message)
        return redirect(HEALTH_URL_NAME)
