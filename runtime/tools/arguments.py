"""Decodes object and array arguments that a model sent as JSON text."""

import json
from typing import Any

from runtime.text.strings import clean_json, dump_compact_json, measure_json_depth
from runtime.tools.schema import MAX_DEPTH, SchemaNode

# Keeps decoding linear in the size of the arguments. A value with more alternatives is not decoded.
_MAX_ALTERNATIVE_COUNT = 32


def decode_arguments(arguments: dict[str, Any], portable_schema: SchemaNode) -> dict[str, Any]:
    """Return a copy of `arguments`. A string is decoded only where `portable_schema` accepts no string."""
    decoded: dict[str, Any] = _decode_value(arguments, [portable_schema])
    return decoded


def parse_container(text: str) -> Any:
    """Return the object or array that `text` encodes, once or repeatedly, or else `text`."""
    value: Any = text
    try:
        while isinstance(value, str):
            value = json.loads(value)
        if isinstance(value, dict | list) and measure_json_depth(value) <= MAX_DEPTH:
            dump_compact_json(value)  # Raises ValueError for NaN and infinity.
            return clean_json(value)
    except ValueError, RecursionError:
        pass
    return text


def _decode_value(value: Any, schemas: list[SchemaNode]) -> Any:
    if not isinstance(value, str | dict | list):
        return value
    if not 0 < sum(len(schema.get("anyOf", [schema])) for schema in schemas) <= _MAX_ALTERNATIVE_COUNT:
        return value
    alternatives = [branch for schema in schemas for branch in schema.get("anyOf", [schema])]
    types = {schema.get("type") for schema in alternatives}
    if None in types:
        return value
    if isinstance(value, str) and "string" not in types and types & {"object", "array"}:
        value = parse_container(value)
    if isinstance(value, list):
        item_schemas = [schema["items"] for schema in alternatives if "items" in schema]
        return [_decode_value(item, item_schemas) for item in value]
    if isinstance(value, dict):
        return {name: _decode_value(item, get_property_schemas(alternatives, name)) for name, item in value.items()}
    return value


def get_property_schemas(alternatives: list[SchemaNode], name: str) -> list[SchemaNode]:
    schemas = (branch.get("properties", {}).get(name, branch.get("additionalProperties")) for branch in alternatives)
    return [schema for schema in schemas if isinstance(schema, dict)]
