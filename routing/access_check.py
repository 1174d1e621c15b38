"""Checks that credentials can access the models. Listing is free; only a paid call verifies funding."""

import copy
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Literal

from common.errors import ApiError
from routing.catalogue import get_refreshed_router, get_tenant_router
from routing.discovery import ProviderListing, fetch_listings
from runtime.billing.attempts import Completion, ModelAttempt, SkipReason
from runtime.catalogue import Catalogue, Model
from runtime.catalogue.pricing import format_usd
from runtime.fallback.cooldowns import MemoryCooldownStore
from runtime.messages import ToolResult, ToolResults, UserMessage
from runtime.policy import Chain
from runtime.providers.discovery import get_listing_key
from runtime.providers.endpoint import Endpoint
from runtime.providers.failures import FailureReason
from runtime.requests import ModelRequest
from runtime.router import Router
from runtime.toolset import ToolSchema, ToolSet
from tenants.models import Tenant

_ECHO_TEXT = "kernova"
_ECHO_TOOL = ToolSchema.of(
    "echo",
    "Returns the text that it is given.",
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
)
_ECHO_REQUEST = ModelRequest(
    (UserMessage(f"Call the echo tool once with the text '{_ECHO_TEXT}', then reply with its result."),),
    tools=ToolSet.of([_ECHO_TOOL]),
    max_output_tokens=1_024,
    effort="low",
    cache="off",
)
_SMOKE_TEST_TIMEOUT_SECONDS = 60
_MAX_OTHER_MODELS = 20


@dataclass(frozen=True)
class ProviderAccess:
    provider: str
    listed: list[str] = field(default_factory=list)
    not_listed: list[str] = field(default_factory=list)
    # The models of a provider that has no model list.
    unchecked: list[str] = field(default_factory=list)
    # If `not_listed` is not empty: some names that the provider lists and the catalogue file lacks.
    others: list[str] = field(default_factory=list)
    error: str = ""
    # Empty for the environment's key.
    credential_id: str = ""


@dataclass(frozen=True)
class SmokeTestResult:
    model: str
    # "unknown" if the request failed for a reason unrelated to the account's credit.
    funding: Literal["funded", "not funded", "unknown"]
    requests: int
    cost_usd: str
    error: str


@dataclass(frozen=True)
class AccessReport:
    ok: bool
    providers: list[ProviderAccess]
    smoke: SmokeTestResult | None


def require_providers(router: Router) -> None:
    if not router.list_platform_endpoints():
        providers = router.catalogue.providers.values()
        variables = ", ".join(router.get_missing_setting(provider) for provider in providers)
        raise ApiError(f"No provider is set up. Set one of {variables}, or add a key under Provider keys.")


def check_models(model_id: str | None = None, *, smoke: bool = False, tenant_slug: str | None = None) -> AccessReport:
    """Check each key's access to `model_id`, or to every model. `smoke` adds at most two billable requests.

    The keys are the operator's or, with `tenant_slug`, that tenant's own.
    """
    router, endpoints = _select_tenant_keys(tenant_slug) if tenant_slug else _select_platform_keys()
    router = copy.copy(router)
    # Use a private store, so that the check neither observes nor starts the workers' cooldowns.
    router.cooldowns = MemoryCooldownStore()
    models = [_require_available_model(router, model_id)] if model_id else list(router.catalogue.models.values())
    providers = {model.provider for model in models}
    listings = fetch_listings([endpoint for endpoint in endpoints if endpoint.provider.name in providers])
    if not listings:
        raise ApiError(f"{model_id}: {tenant_slug} has no enabled key for its provider.")
    provider_results = [_build_provider_access(router.catalogue, listing, models) for listing in listings]
    smoke_result = (
        _run_smoke_test(router, model_id or _select_smoke_test_model(router, provider_results)) if smoke else None
    )
    failed = any(result.error or (model_id and result.not_listed) for result in provider_results) or (
        smoke_result and smoke_result.error
    )
    return AccessReport(not failed, provider_results, smoke_result)


def _select_platform_keys() -> tuple[Router, list[Endpoint]]:
    router = get_refreshed_router()
    require_providers(router)
    return router, router.list_platform_endpoints()


def _select_tenant_keys(slug: str) -> tuple[Router, list[Endpoint]]:
    if (tenant := Tenant.objects.filter(slug=slug).first()) is None:
        raise ApiError(f"No organisation has the slug {slug}.")
    router = get_tenant_router(tenant.pk)
    if endpoints := [endpoint for group in router.load_credentials().tenant_endpoints.values() for endpoint in group]:
        return router, endpoints
    raise ApiError(f"{slug} has no enabled provider key.")


def _require_available_model(router: Router, model_id: str) -> Model:
    candidate = router.get_candidate(model_id)
    if isinstance(candidate, ModelAttempt):
        detail = f"Set {candidate.error}." if candidate.reason is SkipReason.NOT_CONFIGURED else candidate.error
        raise ApiError(f"{model_id}: {detail}")
    return candidate.model


def _build_provider_access(catalogue: Catalogue, listing: ProviderListing, models: list[Model]) -> ProviderAccess:
    access = ProviderAccess(listing.provider, error=listing.error, credential_id=listing.credential_id)
    if not catalogue.providers[listing.provider].lists_models:
        return replace(access, unchecked=[model.id for model in models if model.provider == listing.provider])
    listed_models = {(listed.provider, listed.name) for listed in listing.models}
    for model in models:
        if model.provider == listing.provider and not listing.error:
            # A retired id is no longer listed, but works as long as the model that serves it is listed.
            serving = catalogue.models[model.served_as or model.id]
            (
                access.listed
                if {get_listing_key(model), get_listing_key(serving)} & listed_models
                else access.not_listed
            ).append(model.id)
    if access.not_listed:
        configured = {get_listing_key(model) for model in catalogue.models.values() if not model.estimated_prices}
        access.others.extend(sorted(name for _, name in listed_models - configured)[:_MAX_OTHER_MODELS])
    return access


def _select_smoke_test_model(router: Router, provider_results: list[ProviderAccess]) -> str:
    listed = {name for result in provider_results for name in (*result.listed, *result.unchecked)}
    for name in router.available(Chain(router.catalogue.tiers["cheap"])):
        model = router.catalogue.models[name]
        if name in listed and model.tools and not model.opt_in:
            return name
    error_details = "".join(f" {result.provider}: {result.error}" for result in provider_results if result.error)
    raise ApiError(f"No model of the cheap tier is listed, so name the one to try.{error_details}")


def _run_smoke_test(router: Router, model_id: str) -> SmokeTestResult:
    """Request a tool call from `model_id`, then send its result. A chain of one model prevents a fallback."""
    if router.catalogue.models[model_id].kind != "chat":
        raise ApiError(f"{model_id} is not a chat model, so it cannot call a tool.")
    chain = Chain((model_id,), _SMOKE_TEST_TIMEOUT_SECONDS)
    # With an effort set, the request would name the model that serves a retired id, not the id under test.
    request = replace(_ECHO_REQUEST, effort=None) if router.catalogue.models[model_id].served_as else _ECHO_REQUEST
    completions = [router.complete(request, chain)]
    if (reply := completions[0].reply) and reply.message.calls:
        results = ToolResults((ToolResult(_ECHO_TEXT),) * len(reply.message.calls))
        follow_up = replace(request, messages=(*request.messages, reply.message, results))
        completions.append(router.complete(follow_up, chain))
    return _build_smoke_test_result(model_id, completions)


def _build_smoke_test_result(model_id: str, completions: list[Completion]) -> SmokeTestResult:
    attempts = [attempt for completion in completions for attempt in completion.attempts]
    last_attempt = attempts[-1]
    if last_attempt.reason:
        error = f"{last_attempt.reason}: {last_attempt.error}"
    else:
        error = "" if len(completions) == 2 else "The model answered without calling the echo tool."
    return SmokeTestResult(
        model_id,
        "not funded"
        if last_attempt.reason is FailureReason.BILLING
        else "funded"
        if completions[0].success
        else "unknown",
        requests=sum(not isinstance(attempt.reason, SkipReason) for attempt in attempts),
        cost_usd=format_usd(sum((attempt.cost for attempt in attempts), Decimal(0))),
        error=error,
    )
