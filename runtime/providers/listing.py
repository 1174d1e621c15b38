"""Fetches a provider's list of the models that a credential can access."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, OnErrorOmit, ValidationError, WrapValidator

from runtime.catalogue.schema import Count, Name
from runtime.providers.endpoint import Endpoint
from runtime.providers.failures import FailureReason, ProviderFailure

MAX_PAGES = 100
MAX_MODELS = 5_000
_PAGE_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class ModelListing:
    provider: str
    name: str
    retires: date | None = None
    context_tokens: int | None = None
    max_output_tokens: int | None = None


def normalize_model_name(name: str) -> str:
    """Normalise `name`: Gemini lists `models/x` and Ollama `x:latest`, and both accept `x`."""
    return name.removeprefix("models/").removesuffix(":latest")


def _validate_or_none(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


_OPTIONAL = WrapValidator(_validate_or_none)
_OptionalDate = Annotated[date | None, BeforeValidator(lambda timestamp: str(timestamp)[:10]), _OPTIONAL]


class _ModelListEntry(BaseModel):
    id: Name
    retires: _OptionalDate = Field(None, validation_alias=AliasChoices("shutdown_date", "retires_at"))
    max_input_tokens: Annotated[Count | None, _OPTIONAL] = None
    max_tokens: Annotated[Count | None, _OPTIONAL] = None


class _ModelListPage(BaseModel):
    # Null from an Ollama that has no models.
    data: list[OnErrorOmit[_ModelListEntry]] | None
    has_more: bool | None = None
    last_id: str | None = None


def list_models(endpoint: Endpoint) -> list[ModelListing]:
    """Return every page's models, or raise `ProviderFailure`: a partial list would look like withdrawn models."""
    provider = endpoint.provider
    if not provider.lists_models:
        return []
    path, cursor = ("/v1/models", "after_id") if provider.api == "messages" else ("/models", "after")
    models_by_name: dict[str, ModelListing] = {}
    query: dict[str, Any] = {}
    for _ in range(MAX_PAGES):
        page, previous_count = _read_page(endpoint, path, query), len(models_by_name)
        for entry in page.data or ():
            name = normalize_model_name(entry.id)
            models_by_name[name] = ModelListing(
                provider.name, name, entry.retires, entry.max_input_tokens, entry.max_tokens
            )
        if len(models_by_name) > MAX_MODELS:
            raise ProviderFailure(FailureReason.SERVER, f"the model list has more than {MAX_MODELS:,} entries")
        if not page.has_more:
            return list(models_by_name.values())
        if len(models_by_name) == previous_count or not page.last_id:
            break
        query = {cursor: page.last_id}
    raise ProviderFailure(FailureReason.SERVER, "the model list does not end")


def _read_page(endpoint: Endpoint, path: str, query: dict[str, Any]) -> _ModelListPage:
    try:
        return _ModelListPage.model_validate(endpoint.get(path, query, _PAGE_TIMEOUT_SECONDS))
    except ValidationError:
        raise ProviderFailure(FailureReason.SERVER, "the reply is not a model list") from None
