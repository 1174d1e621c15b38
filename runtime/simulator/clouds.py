"""Azure's and Amazon Bedrock's routes to another provider's models: paths, authentication, model names and limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.exchange import Exchange

_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_BEDROCK_MAX_IMAGE_BYTES = 5 * 2**20
_BEDROCK_REGIONAL_PRICE_FACTOR = Decimal("1.1")
_AZURE_V1_VERSIONS = ("v1", "preview")


@dataclass(frozen=True)
class Cloud:
    # Whose models, protocol and error format it has.
    provider: str
    base_path: str
    endpoints: tuple[str, ...]
    key_headers: tuple[str, ...]
    # A model's name is this, followed by its id at `provider`.
    model_prefix: str
    price_factor: Decimal = Decimal(1)


CLOUDS = {
    "azure": Cloud(
        "openai",
        "/azure/openai/v1",
        ("/responses", "/chat/completions", "/embeddings"),
        ("api-key", "authorization"),
        "deployment-",
    ),
    # The route of the SDK's `AzureOpenAI` client, which requires a dated `api-version`.
    "azure-dated": Cloud("openai", "/azure/openai", ("/responses",), ("api-key",), "deployment-"),
    "bedrock-openai": Cloud(
        "openai",
        "/bedrock/openai/v1",
        ("/responses", "/chat/completions"),
        ("authorization",),
        "openai.",
        _BEDROCK_REGIONAL_PRICE_FACTOR,
    ),
    "bedrock-claude": Cloud(
        "anthropic",
        "/bedrock/anthropic",
        ("/v1/messages",),
        ("authorization", "x-api-key"),
        "anthropic.",
        _BEDROCK_REGIONAL_PRICE_FACTOR,
    ),
}
CLOUD_BY_PATH = {cloud.base_path + endpoint: name for name, cloud in CLOUDS.items() for endpoint in cloud.endpoints}


def get_model_id(exchange: Exchange) -> str:
    """Return the provider's own id for the model of `exchange`, or "" if its cloud has no model of that name."""
    prefix = CLOUDS[exchange.cloud].model_prefix if exchange.cloud else ""
    return exchange.model.removeprefix(prefix) if exchange.model.startswith(prefix) else ""


def check_cloud_request(exchange: Exchange) -> None:
    _check_key_header(exchange)
    version = exchange.query.get("api-version")
    match exchange.cloud:
        case "azure":
            require(version in (None, *_AZURE_V1_VERSIONS), "API version not supported")
        case "azure-dated" if not version:
            raise ProviderRejection("Resource not found", status=404, code="404")
        case "bedrock-claude":
            require(get_model_id(exchange) != "claude-sonnet-4-6", "This API version needs Claude 4.7 or later.")
            for source in _iter_sources(exchange.body.get("messages")):
                require(source.get("type") not in ("url", "file"), "URL and file sources are not supported")
                is_image = str(source.get("media_type")).startswith("image/")
                require(not is_image or len(str(source.get("data"))) <= _BEDROCK_MAX_IMAGE_BYTES, "image exceeds 5 MB")


def _check_key_header(exchange: Exchange) -> None:
    """Require exactly one header with a key, in which only `authorization` has the scheme `Bearer`."""
    names = [name for name in _KEY_HEADERS if name in exchange.headers]
    if len(names) != 1 or names[0] not in CLOUDS[exchange.cloud].key_headers:
        raise ProviderRejection(kind="auth")
    if exchange.headers[names[0]].startswith("Bearer ") != (names[0] == "authorization"):
        raise ProviderRejection(kind="auth")


def _iter_sources(blocks: Any) -> Iterator[dict[str, Any]]:
    """Yield the `source` of each image and document in the messages or content `blocks`."""
    for block in blocks if isinstance(blocks, list) else ():
        if isinstance(block, dict):
            if isinstance(source := block.get("source"), dict):
                yield source
            yield from _iter_sources(block.get("content"))
