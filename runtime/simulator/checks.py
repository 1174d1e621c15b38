"""Request validation that the protocols share. Each check raises `ProviderRejection` for an invalid value."""

import re
from collections.abc import Collection
from typing import Any

from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.models import Model

Json = dict[str, Any]

_TYPE_NAMES = {str: "a string", int: "an integer", list: "an array", dict: "an object"}


def split_names(words: str) -> frozenset[str]:
    return frozenset(words.split())


def require_type[T](value: object, kind: type[T], path: str) -> T:
    if value is None:
        raise ProviderRejection(f"Missing required parameter: '{path}'.", code="missing_required_parameter", param=path)
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ProviderRejection(
            f"Invalid type for '{path}': expected {_TYPE_NAMES[kind]}.", code="invalid_type", param=path
        )
    return value


def read_objects(value: object, path: str) -> list[tuple[str, Json]]:
    """Return the objects of the array `value`, each with its path."""
    return [
        (f"{path}[{i}]", require_type(item, dict, f"{path}[{i}]"))
        for i, item in enumerate(require_type(value, list, path))
    ]


def read_content_parts(content: object, text_type: str, path: str) -> list[tuple[str, Json]]:
    """Return `content`, a string or an array, as blocks with their paths."""
    return [(path, {"type": text_type, "text": content})] if isinstance(content, str) else read_objects(content, path)


def reject_unknown_fields(value: Json, allowed: Collection[str], path: str = "") -> None:
    for name in value:
        if name not in allowed:
            field_path = f"{path}.{name}" if path else name
            raise ProviderRejection(f"Unknown parameter: '{field_path}'.", code="unknown_parameter", param=field_path)


def require_one_of(value: object, allowed: Collection[str], path: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        message = f"Unsupported value for '{path}': {value!r}. Supported values are: {', '.join(allowed) or 'none'}."
        raise ProviderRejection(message, code="unsupported_value", param=path)
    return value


def require_string(value: object, max_length: int, path: str) -> str:
    text = require_type(value, str, path)
    require(text, f"Invalid '{path}': empty string.", "empty_string", path)
    message = f"Invalid '{path}': string too long. Expected a string with maximum length {max_length}, got {len(text)}."
    require(len(text) <= max_length, message, "string_above_max_length", path)
    return text


def require_identifier(value: object, max_length: int | None, path: str) -> str:
    text = require_type(value, str, path)
    pattern = "[a-zA-Z0-9_-]" + (f"{{1,{max_length}}}" if max_length else "+")
    message = f"Invalid '{path}': string does not match pattern '^{pattern}$'."
    require(re.fullmatch(pattern, text), message, "invalid_value", path)
    return text


def read_tool_list(value: object, model: Model) -> list[tuple[str, Json]]:
    tools = read_objects(value or [], "tools")
    require(model.tools or not tools, f"registry.ollama.ai/library/{model.id}:latest does not support tools")
    message = f"Invalid 'tools': array too long. Expected an array with maximum length 128, got {len(tools)}."
    require(len(tools) <= 128 or model.provider in ("anthropic", "ollama"), message, "array_above_max_length", "tools")
    return tools


def require_object_schema(value: object, path: str) -> Json:
    schema = require_type(value, dict, path)
    require(
        schema.get("type") == "object" and schema.keys().isdisjoint(("oneOf", "anyOf", "allOf")),
        f"Invalid schema at '{path}': it must have type 'object', and no oneOf, anyOf or allOf at the top level.",
        "invalid_function_parameters",
        path,
    )
    return schema


def read_output_limit(value: object, model: Model, path: str, minimum: int = 1) -> int:
    if value is None:
        return model.max_output
    limit = require_type(value, int, path)
    require(limit >= minimum, f"Invalid '{path}': expected a value >= {minimum}.", "integer_below_min_value", path)
    message = f"{path} is too large: {limit}. {model.id} supports at most {model.max_output} output tokens."
    require(limit <= model.max_output or model.provider == "ollama", message, "invalid_value", path)
    return limit


def is_reasoning_enabled(effort: object, model: Model, path: str) -> bool:
    """Return whether `model` reasons at `effort`. Reject an unsupported `effort`."""
    return model.reasons if effort is None else require_one_of(effort, model.efforts, path) != "none"


def reject_sampling_parameters(body: Json) -> None:
    for name in ("temperature", "top_p"):
        message = f"Unsupported parameter: '{name}' is not supported with this model."
        require(body.get(name) in (None, 1), message, "unsupported_parameter", name)
