"""Embeddings: hashed bags of words, so that texts that share words are close and equal texts are equal."""

import base64
import math
import re
import struct
import zlib
from collections import Counter

from runtime.simulator import checks, tokens
from runtime.simulator.checks import Json
from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.models import Model


def create_embeddings(model: Model, body: Json) -> tuple[Json, int]:
    """Return the response body without `usage`, and the number of tokens to bill."""
    checks.reject_unknown_fields(body, ("model", "input", "dimensions", "encoding_format", "user"))
    encoding = checks.require_one_of(body.get("encoding_format", "float"), ("float", "base64"), "encoding_format")
    dimensions = checks.require_type(body.get("dimensions", model.dimensions), int, "dimensions")
    require(1 <= dimensions <= model.dimensions, f"Invalid 'dimensions': expected 1 to {model.dimensions}.")

    texts = _read_inputs(body.get("input"))
    token_counts = [tokens.count_tokens(model.provider, text) for text in texts]
    if max(token_counts) > model.window:
        message = (
            f"This model's maximum context length is {model.window} tokens, however you requested {max(token_counts)}."
        )
        raise ProviderRejection(message, kind="context_overflow")
    require(
        sum(token_counts) <= 300_000,
        f"Requested {sum(token_counts)} tokens, max 300000 per request",
        "max_tokens_per_request",
    )

    data = []
    for index, text in enumerate(texts):
        vector = _compute_vector(text, dimensions)
        value = vector if encoding == "float" else base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode()
        data.append({"object": "embedding", "index": index, "embedding": value})
    return {"object": "list", "model": model.id, "data": data}, sum(token_counts)


def _read_inputs(value: object) -> list[str]:
    inputs = [value] if isinstance(value, str) else checks.require_type(value, list, "input")
    if inputs and isinstance(inputs[0], int):
        inputs = [inputs]
    require(1 <= len(inputs) <= 2048, "Invalid 'input': expected 1 to 2048 inputs.", param="input")
    require(all(inputs), "Invalid 'input': an input cannot be empty.", param="input")
    return [
        _decode_tokens(item) if isinstance(item, list) else checks.require_type(item, str, "input") for item in inputs
    ]


def _decode_tokens(token_ids: list[object]) -> str:
    encoding = tokens.load_encoding()
    numbers = [checks.require_type(number, int, "input") for number in token_ids]
    require(all(0 <= number < encoding.n_vocab for number in numbers), "Invalid token in 'input'.", param="input")
    return encoding.decode(numbers)


def _compute_vector(text: str, dimensions: int) -> list[float]:
    words = re.findall(r"[^\W_]+", text.casefold()) or [text]
    counts = Counter(zlib.crc32(word.encode()) % dimensions for word in words)
    norm = math.hypot(*counts.values())
    vector = [0.0] * dimensions
    for index, count in counts.items():
        vector[index] = count / norm
    return vector
