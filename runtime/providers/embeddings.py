"""OpenAI's embeddings API, which compatible servers also offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runtime.catalogue import Model
from runtime.catalogue.pricing import Usage
from runtime.providers.failures import FailureReason, ProviderFailure
from runtime.providers.wire import SHAPE_ERRORS, WireRequest, has_token_counts, may_be_model_reply, read_token_count


@dataclass(frozen=True)
class EmbeddingReply:
    # One for each input text, in order.
    vectors: list[list[float]]
    # None when the provider reported no usage.
    input_tokens: int | None


def render_embedding_request(model: Model, texts: Sequence[str], dimensions: int | None = None) -> WireRequest:
    body = {"model": model.wire_id, "input": texts, "encoding_format": "float"}
    return WireRequest("/embeddings", body if dimensions is None else body | {"dimensions": dimensions})


def parse_embedding_reply(body: Any, text_count: int, dimensions: int | None = None) -> EmbeddingReply:
    """Raises `ProviderFailure` unless `body` has `text_count` vectors, each of `dimensions` if that is set."""
    try:
        vectors = [row["embedding"] for row in sorted(body["data"], key=lambda row: row.get("index") or 0)]
        usage = body.get("usage")
        input_tokens = read_token_count(usage, "prompt_tokens") if has_token_counts(usage, "prompt_tokens") else None
    except SHAPE_ERRORS:
        raise ProviderFailure(
            FailureReason.SERVER, "the reply holds no embeddings", maybe_billed=may_be_model_reply(body)
        ) from None
    if len(vectors) != text_count or not all(vector and isinstance(vector, list) for vector in vectors):
        reason, detail = FailureReason.SERVER, f"the reply does not have one vector for each of {text_count} texts"
    elif dimensions is not None and any(len(vector) != dimensions for vector in vectors):
        reason, detail = FailureReason.INVALID_REQUEST, f"the model ignored `dimensions` = {dimensions}"
    else:
        return EmbeddingReply(vectors, input_tokens)
    raise ProviderFailure(reason, detail, maybe_billed=True, usage=Usage(input_tokens) if input_tokens else None)
