"""Formats a tool schema as a one-line TypeScript-style signature, which takes fewer tokens than JSON."""

import re
from itertools import islice
from typing import Any

from runtime.text.strings import dump_compact_json

MAX_RESULT_TYPE_CHARACTERS = 800

_PLAIN_NAME = re.compile(r"[\w.-]+")
# A result type is shortened by applying these limits on object nesting and on fields per object, in this order.
_RESULT_TYPE_LIMITS = ((6, 40), (4, 40), (3, 40), (2, 40), (1, 40), (1, 20), (1, 10))
_MAX_RESULT_ENUM_VALUES = 8
_JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_UNINFORMATIVE_TYPES = ("any", "object", "Array<any>", "Array<object>")


def format_signature(name: str, description: str, parameters: dict[str, Any], result_type: str = "") -> str:
    """Return a line such as `order.get(id: integer (The order), full?: boolean) -> {total: number} Gets an order.`"""
    keywords = dict(parameters)
    keywords.pop("type", None)
    fields = _format_fields(keywords)
    head = f"{format_name(name)}({fields}){_format_annotations(keywords)}{result_type and f' -> {result_type}'}"
    return f"{head} {_collapse_whitespace(description)}".rstrip()


def format_result_type(schema: dict[str, Any], max_characters: int = MAX_RESULT_TYPE_CHARACTERS) -> str:
    """Return the type of a portable `schema` without annotations, or "" if nothing useful fits in `max_characters`."""
    for max_depth, max_fields in _RESULT_TYPE_LIMITS:
        if len(text := _format_result_node(schema, max_depth, max_fields)) <= max_characters:
            return "" if text in _UNINFORMATIVE_TYPES else text
    return ""


def _format_result_node(schema: dict[str, Any], max_depth: int, max_fields: int) -> str:
    match schema:
        case {"anyOf": alternatives}:
            return " | ".join(dict.fromkeys(_format_result_node(node, max_depth, max_fields) for node in alternatives))
        case {"enum": values} if len(values) <= _MAX_RESULT_ENUM_VALUES:
            return "|".join(map(dump_compact_json, values))
        case {"items": items}:
            return f"Array<{_format_result_node(items, max_depth, max_fields)}>"
        case {"properties": properties} if properties and max_depth:
            fields = [
                f"{format_name(name)}{'' if name in schema.get('required', ()) else '?'}: "
                + _format_result_node(node, max_depth - 1, max_fields)
                for name, node in islice(properties.items(), max_fields)
            ]
            has_other_fields = len(properties) > max_fields or "additionalProperties" in schema
            return f"{{{', '.join(fields + ['...'] * has_other_fields)}}}"
        case {"additionalProperties": dict(values)} if max_depth:
            return f"Record<string, {_format_result_node(values, max_depth, max_fields)}>"
    # A result schema is not validated, so its `type` may be any text.
    return str(schema["type"]) if schema.get("type") in _JSON_TYPES else "any"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def format_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else dump_compact_json(name)


def _format_fields(keywords: dict[str, Any]) -> str:
    required, properties = keywords.pop("required", ()), keywords.pop("properties", {})
    return ", ".join(
        f"{format_name(name)}{'' if name in required else '?'}: {_format_type(schema)}"
        for name, schema in properties.items()
    )


def _format_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return dump_compact_json(schema)
    keywords = dict(schema)
    declared_type = keywords.pop("type", "any")
    if "enum" in keywords:
        type_text = "|".join(map(dump_compact_json, keywords.pop("enum")))
    elif declared_type == "any" and "anyOf" in keywords:
        type_text = " | ".join(map(_format_type, keywords.pop("anyOf")))
    elif declared_type == "object" and keywords.get("properties"):
        type_text = f"{{{_format_fields(keywords)}}}"
    elif declared_type == "object" and keywords.get("additionalProperties") is True:
        # The type `object` already means any keys.
        type_text, keywords = (
            "object",
            {key: keywords[key] for key in keywords if key not in ("properties", "additionalProperties")},
        )
    elif declared_type == "array" and "items" in keywords:
        type_text = f"Array<{_format_type(keywords.pop('items'))}>"
    else:
        type_text = declared_type if isinstance(declared_type, str) else "|".join(declared_type)
    return type_text + _format_annotations(keywords)


def _format_annotations(keywords: dict[str, Any]) -> str:
    """Format the description and every one of `keywords` that the notation cannot express."""
    description = _collapse_whitespace(keywords.pop("description", ""))
    annotations = [description, *(f"{keyword}={dump_compact_json(value)}" for keyword, value in keywords.items())]
    return f" ({' '.join(filter(None, annotations))})" if any(annotations) else ""
