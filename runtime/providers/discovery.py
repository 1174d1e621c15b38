"""Merges the models that providers list into the catalogue, without changing any configured value."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from runtime.catalogue import Catalogue, Model, Provider
from runtime.catalogue.price_table import look_up_model_fields
from runtime.providers.listing import ModelListing, normalize_model_name

# These share a chat family's name, but neither its prices nor its protocol.
_NON_CHAT_NAME = re.compile(r"embed|rerank|moderation|transcribe|realtime|\b(tts|audio|image|video|live)\b")


def get_listing_key(model: Model) -> tuple[str, str]:
    """Return the provider and the name under which the provider lists `model`."""
    return model.provider, normalize_model_name(model.wire_id)


def find_family(catalogue: Catalogue, listing: ModelListing) -> Model | None:
    """Return the configured model of the first `families` pattern that matches `listing`, or None."""
    provider = catalogue.providers.get(listing.provider)
    families = provider.families.items() if provider else ()
    family = next((catalogue.models[name] for pattern, name in families if fnmatchcase(listing.name, pattern)), None)
    return None if family and family.kind == "chat" and _NON_CHAT_NAME.search(listing.name) else family


def build_discovered_model(listing: ModelListing, family: Model, provider: Provider) -> Model:
    """Build a model from `family`, preferring the price table's prices. `opt_in` and `premium` are inherited."""
    family = family.model_copy(update=look_up_model_fields(provider, listing.name))
    overrides = {
        "id": listing.name,
        "provider": listing.provider,
        "provider_model": None,
        "served_as": None,
        "estimated_prices": True,
        # An older model of the family may reject every effort.
        "default_effort": None,
        "retires": listing.retires,
        "context_tokens": listing.context_tokens or family.context_tokens,
        "max_output_tokens": listing.max_output_tokens or family.max_output_tokens,
    }
    return family.model_copy(update=overrides)


def merge_discovered_models(configured: Catalogue, listings: Iterable[ModelListing]) -> Catalogue:
    """Add `listings` to `configured`. A model of no known family is omitted, as its capabilities are unknown."""
    models_by_key = defaultdict(list)
    for model in configured.models.values():
        models_by_key[get_listing_key(model)].append(model)
    retiring_models: dict[str, Model] = {}
    new_models = []
    for listing in listings:
        if matching_models := models_by_key.get((listing.provider, listing.name)):
            undated_models = (model for model in matching_models if model.retires is None)
            retiring_models |= {
                model.id: model.model_copy(update={"retires": listing.retires}) for model in undated_models
            }
        elif family := find_family(configured, listing):
            new_models.append(build_discovered_model(listing, family, configured.providers[listing.provider]))
    return configured.model_copy(update={"models": configured.models | retiring_models}).with_models(new_models)


def find_unpriced_models(catalogue: Catalogue, listings: Iterable[ModelListing]) -> list[ModelListing]:
    """Return the `listings` that `merge_discovered_models` omitted from `catalogue`."""
    known_keys = set(map(get_listing_key, catalogue.models.values()))
    return [listing for listing in listings if (listing.provider, listing.name) not in known_keys]
