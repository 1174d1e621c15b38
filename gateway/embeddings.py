"""OpenAI's embeddings API, served by the catalogue's `embedding_model`."""

import base64
import struct
import threading
from typing import Annotated, Literal

from django.http import HttpResponseBase
from pydantic import Field

from gateway.call_threads import start_call
from gateway.errors import FinalError
from gateway.failures import build_failure_error
from gateway.protocols.parsing import Name, Settings, TokenCount, User
from gateway.responding import COST_HEADER, MODEL_HEADER, build_json_response
from gateway.routing_context import RoutingContext
from runtime.catalogue.pricing import format_usd
from runtime.policy import Chain

_Text = Annotated[str, Field(min_length=1)]


class EmbeddingsBody(Settings):
    model: Name
    # Token ids are refused, because they belong to a model that the client does not choose.
    input: Annotated[list[_Text], Field(min_length=1, max_length=2_048)] | _Text
    dimensions: TokenCount | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: User = ""


async def respond_with_embeddings(body: EmbeddingsBody, context: RoutingContext, body_bytes: int) -> HttpResponseBase:
    cancellation = threading.Event()
    try:
        return await start_call(
            context.scope.tenant_id, body_bytes, lambda: _fetch_response(body, context, cancellation)
        )
    finally:
        cancellation.set()


def _fetch_response(body: EmbeddingsBody, context: RoutingContext, cancellation: threading.Event) -> HttpResponseBase:
    if not (model_id := context.router.catalogue.embedding_model):
        raise FinalError("The operator has set no `embedding_model` in the catalogue.", code="no_provider", status=503)
    texts = [body.input] if isinstance(body.input, str) else body.input
    # There is no fallback, because the vectors of two models cannot be compared.
    completion = context.router.embed_texts(
        texts, Chain((model_id,)), context.build_terms(cancellation), dimensions=body.dimensions
    )
    if completion.reply is None:
        raise build_failure_error(completion)
    encode = _encode_base64 if body.encoding_format == "base64" else list
    rows = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(completion.reply.vectors)
    ]
    token_count = completion.attempts[-1].usage.input
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    response = build_json_response({"object": "list", "model": body.model, "data": rows, "usage": usage})
    response[MODEL_HEADER], response[COST_HEADER] = model_id, format_usd(completion.cost)
    return response


def _encode_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
