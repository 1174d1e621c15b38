"""Converts keywords of older JSON Schema drafts, which servers mix freely, to draft 2020-12."""

import re
from typing import Any

_STANDARD_DIALECT = re.compile(r"https?://json-schema\.org/")
_SUBSCHEMA_KEYWORDS = frozenset(
    {"additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "extends", "if", "items", "not"}
    | {"oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"}
)
_SUBSCHEMA_MAP_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def upgrade_schema(source: Any) -> Any:
    """Return a converted copy of a schema or a list of schemas. Invalid values are left for the validator to report."""
    if isinstance(source, list):
        return [upgrade_schema(member) for member in source]
    if not isinstance(source, dict):
        return source
    # Go and Java serialisers write an unset keyword as null.
    node = {keyword: value for keyword, value in source.items() if value is not None or keyword in ("const", "default")}
    _upgrade_required(node)
    for keyword, value in node.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            node[keyword] = upgrade_schema(value)
        # PHP serialises an empty map as an empty list.
        elif keyword in _SUBSCHEMA_MAP_KEYWORDS and (isinstance(value, dict) or value == []):
            node[keyword] = {name: upgrade_schema(child) for name, child in dict(value).items()}
    _remove_obsolete_keywords(node)
    _rename_keywords(node)
    return node


def _upgrade_required(node: dict[str, Any]) -> None:
    """Draft 3 has a boolean `required` in each property."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        flagged = [
            name for name, child in properties.items() if isinstance(child, dict) and child.get("required") is True
        ]
        if flagged and all(isinstance(name, str) for name in required):
            node["required"] = list(dict.fromkeys([*required, *flagged]))


def _remove_obsolete_keywords(node: dict[str, Any]) -> None:
    if _STANDARD_DIALECT.match(str(node.get("$schema"))):
        del node["$schema"]
    if str(node.get("$id")).startswith("#"):
        del node["$id"]
    if node.get("type") == "any":
        del node["type"]


def _rename_keywords(node: dict[str, Any]) -> None:
    if isinstance(node.get("items"), list):
        if members := node.pop("items"):
            node["prefixItems"] = members
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for exclusive, inclusive in _EXCLUSIVE_BOUNDS.items():
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if "divisibleBy" in node:
        node["multipleOf"] = node.pop("divisibleBy")
    if isinstance(bases := node.pop("extends", None), dict | list) and isinstance(node.get("allOf", []), list):
        node["allOf"] = [*node.get("allOf", []), *(bases if isinstance(bases, list) else [bases])]
