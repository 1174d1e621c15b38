"""Provider rules for tool schemas: which ones get a 400, and which arguments constrained decoding can produce."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runtime.simulator.checks import Json
from runtime.simulator.conversation import Conversation
from runtime.simulator.errors import require
from runtime.simulator.steps import Call

_LOOKAROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Unicode properties, word boundaries and backreferences.
_XAI_REJECTED_ESCAPES = frozenset("pPbBk123456789")
_SCALAR_TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,), "null": (type(None),)}


def check_tool_schema(provider: str, name: str, schema: Json) -> None:
    """Raise `Refusal` if `provider` rejects a request that offers `schema`."""
    for path, node in iterate_subschemas(schema, "parameters"):
        error = next(_find_errors(provider, node), None)
        message = f"Invalid schema for function '{name}': {error} Found at {path}."
        require(error is None, message, "invalid_function_parameters", "tools")


def iterate_subschemas(node: object, path: str) -> Iterator[tuple[str, Json]]:
    if not isinstance(node, dict):
        return
    yield path, node
    for keyword, value in node.items():
        if keyword in ("items", "additionalProperties"):
            yield from iterate_subschemas(value, f"{path}.{keyword}")
        elif keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            for name, child in value.items():
                yield from iterate_subschemas(child, f"{path}.{keyword}.{name}")
        elif keyword in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
            for index, child in enumerate(value):
                yield from iterate_subschemas(child, f"{path}.{keyword}[{index}]")


def _find_errors(provider: str, node: Json) -> Iterator[str]:
    if provider != "ollama":
        if isinstance(node.get("required"), bool):
            yield "'required' is not of type 'array'."
        if isinstance(node.get("items"), list):
            yield "'items' is not of type 'object'."
    if isinstance(pattern := node.get("pattern"), str):
        yield from _find_pattern_errors(provider, pattern)
    if provider == "xai" and [] in (node.get("enum"), node.get("anyOf")):
        yield "'enum' and 'anyOf' need at least one entry."
    if provider == "moonshot" and isinstance(declared := node.get("type"), str):
        for value in node.get("enum") or ():
            if type(value) not in _SCALAR_TYPES.get(declared, ()):
                yield f"enum value ({value}) does not match any type in [{declared}]."


def _find_pattern_errors(provider: str, pattern: str) -> Iterator[str]:
    if provider == "openai":
        if not _compile_pattern(pattern):
            yield f"{pattern!r} is not a 'regex'."
        if any(opening in _ESCAPE.sub("_", pattern) for opening in _LOOKAROUND):
            yield "regex lookaround is not supported."
    if provider == "xai" and not _XAI_REJECTED_ESCAPES.isdisjoint(_ESCAPE.findall(pattern)):
        yield f"{pattern!r} has an unsupported escape."


def _compile_pattern(pattern: str) -> re.Pattern[str] | None:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(pattern, re.DOTALL)
    except re.PatternError, OverflowError:
        return None


def constrain_call(conversation: Conversation, call: Call) -> Call:
    """Return `call` without the arguments that xAI's grammar cannot generate. Raw argument text is not changed."""
    schema = conversation.tools.get(call.name)
    if conversation.provider != "xai" or schema is None or not isinstance(call.arguments, dict):
        return call
    return replace(call, arguments=_constrain_value(call.arguments, schema))


def _constrain_value(value: Any, schema: object) -> Any:
    if not isinstance(schema, dict):
        return value
    if branches := schema.get("anyOf"):
        matching = [branch for branch in branches if _matches_type(value, branch)]
        candidates = [_constrain_value(value, branch) for branch in matching]
        return value if not candidates or value in candidates else candidates[0]
    if isinstance(value, list):
        return [_constrain_value(item, schema.get("items")) for item in value]
    if isinstance(value, dict) and schema.get("type") == "object":
        # `additionalProperties` defaults to false.
        properties, additional = schema.get("properties", {}), schema.get("additionalProperties", False)
        return {
            name: _constrain_value(item, properties.get(name, additional))
            for name, item in value.items()
            if name in properties or additional is not False
        }
    if isinstance(value, str) and (pattern := _compile_pattern(schema.get("pattern", ".*"))):
        # A pattern must match the whole string, so generation stops at the end of the match.
        match = pattern.fullmatch(value) or pattern.search(value)
        return match[0] if match else value
    return value


def _matches_type(value: object, schema: object) -> bool:
    declared = schema.get("type") if isinstance(schema, dict) else None
    types = _SCALAR_TYPES | {"object": (dict,), "array": (list,)}
    return not isinstance(declared, str) or type(value) in types.get(declared, ())
