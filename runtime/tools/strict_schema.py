"""Converts a portable schema to the subset that every provider's structured output accepts.

The root is an object, every object is closed, and every property is required, with null in place of an omitted one.
Bounds, patterns and descriptions are left out, because the prompt and local validation have the whole schema.
"""

from collections.abc import Iterator
from typing import Any

from runtime.tools.arguments import get_property_schemas
from runtime.tools.schema import SchemaNode

# The lowest limits among the providers, which are OpenAI's.
_MAX_LEVEL_COUNT = 10
_MAX_ENUM_VALUE_COUNT = 1_000
_NULL = {"type": "null"}


class _NotExpressible(Exception):
    """The schema has a value of any type, a free-form object or recursion, or it exceeds a limit."""


def build_strict_schema(portable: SchemaNode) -> SchemaNode | None:
    if portable.get("type") != "object":
        return None
    try:
        strict = _convert_node(portable, 1)
    except _NotExpressible:
        return None
    return strict if sum(_iter_enum_sizes(strict)) <= _MAX_ENUM_VALUE_COUNT else None


def _convert_node(node: SchemaNode, level: int) -> SchemaNode:
    if "anyOf" in node:
        return {"anyOf": [_convert_node(branch, level) for branch in node["anyOf"]]}
    if "type" not in node or "additionalProperties" in node or level > _MAX_LEVEL_COUNT:
        raise _NotExpressible
    strict: SchemaNode = {key: node[key] for key in ("type", "enum") if key in node}
    if node["type"] == "array":
        strict["items"] = _convert_node(node["items"], level + 1)
    elif node["type"] == "object":
        properties = {name: _convert_node(value, level + 1) for name, value in node["properties"].items()}
        for name in properties.keys() - node.get("required", ()):
            if _NULL not in (branches := _list_alternatives([properties[name]])):
                properties[name] = {"anyOf": [*branches, _NULL]}
        strict |= {"properties": properties, "required": list(properties), "additionalProperties": False}
    return strict


def _iter_enum_sizes(node: SchemaNode) -> Iterator[int]:
    yield len(node.get("enum", ()))
    for child in (*node.get("anyOf", ()), *node.get("properties", {}).values(), *filter(None, [node.get("items")])):
        yield from _iter_enum_sizes(child)


def _list_alternatives(schemas: list[SchemaNode]) -> list[SchemaNode]:
    return [
        alternative
        for schema in schemas
        for alternative in (_list_alternatives(schema["anyOf"]) if "anyOf" in schema else [schema])
    ]


def remove_placeholder_nulls(value: Any, portable_schemas: list[SchemaNode]) -> Any:
    """Return `value` without the nulls that stand for omitted properties: the optional ones that cannot be null."""
    if not (portable_schemas and isinstance(value, dict | list)):
        return value
    alternatives = _list_alternatives(portable_schemas)
    if isinstance(value, list):
        item_schemas = [schema["items"] for schema in alternatives if "items" in schema]
        return [remove_placeholder_nulls(item, item_schemas) for item in value]
    # Another member of a union may allow null in a property of the same name.
    alternatives = [schema for schema in alternatives if _is_matching_member(value, schema)] or alternatives
    return {
        name: remove_placeholder_nulls(item, get_property_schemas(alternatives, name))
        for name, item in value.items()
        if item is not None or not _is_placeholder(name, alternatives)
    }


def _is_matching_member(value: dict[str, Any], schema: SchemaNode) -> bool:
    """Return whether `value` has the property names and the discriminator of `schema` in its strict form."""
    properties = schema.get("properties", {})
    return value.keys() == properties.keys() and all(
        item is None or item in properties[name].get("enum", [item]) for name, item in value.items()
    )


def _is_placeholder(name: str, alternatives: list[SchemaNode]) -> bool:
    owners = [schema for schema in alternatives if name in schema.get("properties", {})]
    types = {schema.get("type", "null") for schema in _list_alternatives(get_property_schemas(owners, name))}
    return "null" not in types and any(name not in owner.get("required", ()) for owner in owners)
