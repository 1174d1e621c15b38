"""Fetches each configured provider's model list and stores it for all processes."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby

from django.db import transaction
from django.utils import timezone

from routing.catalogue import get_refreshed_router
from routing.models import ListedModel
from runtime.catalogue import Catalogue
from runtime.catalogue.price_table import look_up_model_fields
from runtime.providers.discovery import find_family, find_unpriced_models
from runtime.providers.endpoint import Endpoint
from runtime.providers.failures import ProviderFailure
from runtime.providers.listing import ModelListing, list_models

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProviderListing:
    """A provider's complete model list under one key, or the error that prevented reading it."""

    provider: str
    models: list[ModelListing] = field(default_factory=list)
    error: str = ""
    # Empty for the environment's key.
    credential_id: str = ""


@dataclass(frozen=True)
class DiscoveryResult:
    """What changed for one provider."""

    provider: str
    listed: int = 0
    # New models, priced from the price table or from their family.
    estimated: list[str] = field(default_factory=list)
    # New models of no known family, which cannot be selected.
    unpriced: list[str] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    error: str = ""


def fetch_listings(endpoints: list[Endpoint]) -> list[ProviderListing]:
    """Fetch the model lists concurrently, so that a slow provider does not delay the others."""
    with ThreadPoolExecutor(max_workers=8) as pool:
        return list(pool.map(_fetch_listing, endpoints))


def _fetch_listing(endpoint: Endpoint) -> ProviderListing:
    listing = ProviderListing(endpoint.provider.name, credential_id=endpoint.options.id)
    try:
        return replace(listing, models=list_models(endpoint))
    except ProviderFailure as failure:
        return replace(listing, error=f"{failure.reason}: {endpoint.describe_failure(failure)}")


def discover_models() -> list[DiscoveryResult]:
    """Fetch and store every provider's model list with the operator's keys. If all fail, its stored list is kept."""
    listings = fetch_listings(get_refreshed_router().list_platform_endpoints())
    groups = groupby(listings, lambda listing: listing.provider)
    return [_store_listing(_merge_listings(list(group))) for _, group in groups]


def _merge_listings(listings: list[ProviderListing]) -> ProviderListing:
    """Return the models that any key of one provider lists, or the first error if no key could list them."""
    if all(listing.error for listing in listings):
        return listings[0]
    models = {model.name: model for listing in listings for model in listing.models}
    return ProviderListing(listings[0].provider, list(models.values()))


def _store_listing(listing: ProviderListing) -> DiscoveryResult:
    if listing.error:
        logger.warning("The model list of %s could not be read. %s", listing.provider, listing.error)
        return DiscoveryResult(listing.provider, error=listing.error)
    previous_names = _replace_rows(listing)
    catalogue = get_refreshed_router().catalogue
    new_models = [listed for listed in listing.models if listed.name not in previous_names]
    return DiscoveryResult(
        listing.provider,
        len(listing.models),
        estimated=[listed.name for listed in new_models if _warn_if_estimated(catalogue, listed)],
        unpriced=[listed.name for listed in find_unpriced_models(catalogue, new_models)],
        withdrawn=sorted(previous_names - {listed.name for listed in listing.models}),
    )


@transaction.atomic
def _replace_rows(listing: ProviderListing) -> set[str]:
    """Replace the provider's stored models with `listing`, and return the previously stored names."""
    rows, now = ListedModel.objects.filter(provider=listing.provider), timezone.now()
    previous_names = set(rows.values_list("name", flat=True))
    # Upsert in sorted order, so that the periodic job and a manual discovery can run concurrently without deadlock.
    ListedModel.objects.bulk_create(
        [ListedModel(**asdict(listed), seen_at=now) for listed in sorted(listing.models, key=lambda model: model.name)],
        update_conflicts=True,
        unique_fields=["provider", "name"],
        update_fields=["retires", "context_tokens", "max_output_tokens", "seen_at"],
    )
    rows.filter(name__in=previous_names - {listed.name for listed in listing.models}).delete()
    return previous_names


def _warn_if_estimated(catalogue: Catalogue, listed: ModelListing) -> bool:
    model, family_model = catalogue.models.get(listed.name), find_family(catalogue, listed)
    if not (family_model and model and model.estimated_prices and model.provider == listed.provider):
        return False
    source = (
        "the genai-prices table"
        if look_up_model_fields(catalogue.providers[model.provider], model.id)
        else family_model.id
    )
    logger.warning("The prices of %r are an estimate: those of %s. Set its own in the catalogue.", model.id, source)
    return True
