"""A tool's parameters: a portable schema to offer to models, and the original schema to validate arguments."""

import json
import re
import threading
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from cachetools import LRUCache, cached

from runtime.text.input_errors import InvalidInput, format_path
from runtime.text.strings import clean_json, dump_compact_json, measure_json_depth, truncate_text
from runtime.tools.drafts import upgrade_schema
from runtime.tools.limited_process import LIMITS_TEXT, ProcessLimitExceeded
from runtime.tools.portable_patterns import build_portable_pattern
from runtime.tools.validation import find_violations
from runtime.tools.validator_process import Violation

MAX_DEPTH = 64
MAX_SOURCE_CHARACTERS = 500_000
MAX_PORTABLE_CHARACTERS = 50_000
# Keywords and their members that inlining may read, whether or not they reach its output.
_MAX_INLINING_STEPS = 100_000
_SCHEMA_CACHE_SIZE = 64

# Maximum `$ref` nesting depths. A schema that exceeds the size limit is retried with the next one.
_REFERENCE_DEPTHS = (8, 4, 2, 1)
# Anthropic rejects the whole request if a parameter name does not match.
_PARAMETER_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_ANNOTATIONS = ("description", "default")
_ROOT_ANNOTATIONS = ("$schema", "title", "description")
_STRUCTURE_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_NUMERIC_CONSTRAINTS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CONSTRAINTS = {
    "string": ("minLength", "maxLength", "format"),
    "integer": _NUMERIC_CONSTRAINTS,
    "number": _NUMERIC_CONSTRAINTS,
    "array": ("minItems", "maxItems"),
}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

SchemaNode = dict[str, Any]


def build_object_schema(properties: SchemaNode, *required: str) -> SchemaNode:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


class UnusableSchema(InvalidInput):
    """The parameters are not a JSON Schema that a model could be offered."""


class ParameterSchema:
    """A tool's compiled parameters. `portable` may accept more than the original, which `find_argument_error` uses."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        source = load_schema(parameters)
        self._source_json = json.dumps(source)
        self.portable: dict[str, Any] = json.loads(dump_compact_json(_build_portable_schema(source), sort_keys=True))

    def find_argument_error(self, arguments: object) -> str | None:
        """Return a short message for the model if `arguments` are invalid, or None."""
        if not isinstance(arguments, dict):
            return "The arguments should be a JSON object."
        if measure_json_depth(arguments) > MAX_DEPTH:
            return f"The arguments nest more than {MAX_DEPTH} levels deep."
        try:
            arguments_json = json.dumps(arguments, allow_nan=False)
        except TypeError, ValueError:
            return "The arguments are not valid JSON."
        try:
            if not find_violations("validate", self._source_json, arguments_json):
                return None
        except ProcessLimitExceeded:
            return f"The arguments could not be validated within {LIMITS_TEXT}."
        return self._explain_violations(arguments_json) or "The arguments do not match the tool's schema."

    def _explain_violations(self, arguments_json: str) -> str:
        """Describe the violations. This visits every path through the references, so it can exceed a limit that
        validation met.
        """
        for schema_json in (self._source_json, json.dumps(self.portable)):
            with suppress(ProcessLimitExceeded):
                return format_violations(find_violations("explain", schema_json, arguments_json), "arguments")
        return ""


def load_schema(schema: object) -> SchemaNode:
    """Return a copy of `schema` that compiles, upgraded from an older draft if necessary. Raises `UnusableSchema`."""
    source = _normalize_parameters(schema)
    if _compile_schema(source):
        source = upgrade_schema(source)
        for path, message in _compile_schema(source):
            raise UnusableSchema(format_path(path), truncate_text(message, 300))
    return source


def check_root_keywords(schema: Mapping[str, Any]) -> None:
    """Raise `UnusableSchema` for a wrapper around a schema, or a map of field names. Either would accept any value."""
    names = [name for name in schema if name not in _ROOT_ANNOTATIONS]
    if names and not schema.keys() & _STRUCTURE_KEYWORDS:
        raise UnusableSchema("", f"its root has '{truncate_text(names[0], 100)}', but no 'type' or 'properties'")


def format_violations(violations: list[Violation], root_name: str) -> str:
    return "; ".join(
        f"{truncate_text(format_path(path), 150) or root_name}: {truncate_text(message, 250)}"
        for path, message in violations
    )


def _compile_schema(source: SchemaNode) -> list[Violation]:
    try:
        return find_violations("compile", json.dumps(source))
    except ProcessLimitExceeded:
        raise UnusableSchema("", f"could not be compiled within {LIMITS_TEXT}") from None


def _resolve_reference(root: SchemaNode, reference: str) -> SchemaNode:
    if reference != "#" and not reference.startswith("#/"):
        raise UnusableSchema("$ref", f"'{truncate_text(reference, 100)}' should point into the schema, as '#/...'")
    target: Any = root
    for segment in unquote(reference).split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target if isinstance(target, dict) else {}


def _serialize_parameters(parameters: object) -> str:
    if not isinstance(parameters, Mapping):
        raise UnusableSchema("", "should be a JSON Schema object")
    try:
        text = json.dumps(dict(parameters), allow_nan=False)
    except TypeError, ValueError, RecursionError:
        raise UnusableSchema("", "cannot be written as JSON") from None
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise UnusableSchema("", f"is longer than {MAX_SOURCE_CHARACTERS:,} characters")
    return text


def get_cached_schema(parameters: Mapping[str, Any]) -> ParameterSchema:
    """Return the schema for `parameters`, or raise `UnusableSchema`.

    It is cached because some tools are rebuilt for every task, with the same parameters.
    """
    if isinstance(schema := _build_schema(parameters), UnusableSchema):
        raise schema.with_traceback(None)
    return schema


@cached(LRUCache(_SCHEMA_CACHE_SIZE), key=_serialize_parameters, lock=threading.Lock())
def _build_schema(parameters: Mapping[str, Any]) -> ParameterSchema | UnusableSchema:
    """Return the schema or the error, so that both are cached: an unusable schema may take the whole CPU limit."""
    try:
        return ParameterSchema(parameters)
    except UnusableSchema as error:
        return error


def _normalize_parameters(parameters: object) -> SchemaNode:
    source: SchemaNode = json.loads(_serialize_parameters(parameters))
    if measure_json_depth(source) > MAX_DEPTH:
        raise UnusableSchema("", f"nests more than {MAX_DEPTH} levels deep")
    cleaned: SchemaNode = clean_json(source)
    return cleaned


def _build_portable_schema(source: SchemaNode) -> SchemaNode:
    for depth in _REFERENCE_DEPTHS:
        try:
            return _merge_root_alternatives(_SchemaSimplifier(source, depth).convert(source, ("#",), is_root=True))
        except _SchemaTooLarge:
            continue
        except LookupError, TypeError, AttributeError, RecursionError:
            # The validator ignores keywords that the schema's draft does not define, whatever their values.
            raise UnusableSchema("", "has a keyword or reference that cannot be read") from None
    raise UnusableSchema("", f"is longer than {MAX_PORTABLE_CHARACTERS:,} characters with its references inlined")


def simplify_result_schema(schema: object) -> SchemaNode:
    """Return the portable form of a result's JSON Schema, or `{}` if it is malformed or too large.

    The schema is only shown and never used to validate, so a defect in it does not make the tool unusable.
    """
    with suppress(UnusableSchema, LookupError, TypeError, ValueError, AttributeError, RecursionError):
        source = _normalize_parameters(schema)
        for depth in _REFERENCE_DEPTHS:
            with suppress(_SchemaTooLarge):
                simplified = _SchemaSimplifier(source, depth).convert(source, ("#",))
                return simplified if measure_json_depth(simplified) <= MAX_DEPTH else {}
    return {}


def _merge_root_alternatives(root: SchemaNode) -> SchemaNode:
    """Merge the alternatives of `root` into one object with all their properties, as providers require."""
    objects = [node for node in _flatten_alternatives(root) if node.get("type", "object") == "object"]
    if not objects:
        raise UnusableSchema("type", "should be 'object'")
    properties: SchemaNode = {}
    for name in {name for node in objects for name in node.get("properties", {})}:
        if not _PARAMETER_NAME.fullmatch(name):
            raise UnusableSchema(format_path(["properties", name]), "should be 1 to 64 letters, digits, _, . or -")
        properties[name] = _build_any_of(
            [node["properties"][name] for node in objects if name in node.get("properties", {})]
        )
    required = [
        name for name in objects[0].get("required", ()) if all(name in node.get("required", ()) for node in objects)
    ]
    result: SchemaNode = objects[0] if len(objects) == 1 else {"required": required} if required else {}
    if len(objects) > 1 and any("additionalProperties" in node for node in objects):
        result["additionalProperties"] = True
    return {**result, "type": "object", "properties": properties}


def _flatten_alternatives(node: SchemaNode) -> list[SchemaNode]:
    return (
        [alternative for branch in node["anyOf"] for alternative in _flatten_alternatives(branch)]
        if "anyOf" in node
        else [node]
    )


def _build_any_of(nodes: list[SchemaNode]) -> SchemaNode:
    if len(nodes) == 1:
        return nodes[0]
    flat = [member for node in nodes for member in (node["anyOf"] if node.keys() == {"anyOf"} else [node])]
    members = list({dump_compact_json(member, sort_keys=True): member for member in flat}.values())
    if not members or {} in members:
        return {}
    return members[0] if len(members) == 1 else {"anyOf": members}


def _merge_schemas(base: SchemaNode, override: SchemaNode) -> SchemaNode:
    """Return one schema for a value that satisfies both. Where they conflict, `override` wins."""
    merged = base | override
    if "properties" in base and "properties" in override:
        base_properties, override_properties = base["properties"], override["properties"]
        merged["properties"] = (
            base_properties
            | override_properties
            | {
                key: {"allOf": [base_properties[key], override_properties[key]]}
                for key in base_properties.keys() & override_properties
            }
        )
    if "required" in base and "required" in override:
        merged["required"] = list(dict.fromkeys([*base["required"], *override["required"]]))
    return merged


def _infer_types(node: SchemaNode) -> list[str]:
    """Return the declared types, or else the implied ones: some providers reject an enum without a type."""
    if declared := node.get("type"):
        return [declared] if isinstance(declared, str) else list(declared)
    if "enum" in node:
        return list(dict.fromkeys(_TYPE_NAMES.get(type(value), "null") for value in node["enum"]))
    if node.keys() & {"properties", "additionalProperties", "patternProperties"}:
        return ["object"]
    return ["array"] if node.keys() & {"items", "prefixItems"} else []


def _filter_enum(values: list[Any], type_name: str) -> list[Any]:
    return [value for value in values if type_name in _get_type_names(value)]


def _get_type_names(value: object) -> tuple[str, ...]:
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return ("integer", "number")
    return (_TYPE_NAMES.get(type(value), "null"),)


def _expects_undeclared_properties(node: SchemaNode, *, is_root: bool) -> bool:
    """Return whether arguments need keys outside `properties`. At the root, empty `properties` means none."""
    if node.get("patternProperties"):
        return True
    additional = node.get("additionalProperties", node.get("unevaluatedProperties"))
    if additional is not None:
        return additional is not False
    properties = node.get("properties", {})
    is_free_form = "properties" not in node if is_root else not properties
    return is_free_form or any(name not in properties for name in node.get("required", ()))


class _SchemaTooLarge(Exception):
    pass


class _SchemaSimplifier:
    """Rewrites a schema with only the keywords that every provider accepts, within `MAX_PORTABLE_CHARACTERS`."""

    def __init__(self, root: SchemaNode, reference_depth: int) -> None:
        self._root = root
        self._reference_depth = reference_depth
        self._remaining_characters = MAX_PORTABLE_CHARACTERS
        self._remaining_steps = _MAX_INLINING_STEPS

    def convert(self, source: object, references: tuple[str, ...], *, is_root: bool = False) -> SchemaNode:
        """Return the portable form of `source`. `references` holds the `$ref` values followed to reach it."""
        node, references = self._flatten_schema(source, references)
        annotations = {key: node.pop(key) for key in _ANNOTATIONS if node.get(key) not in (None, "")}
        self._count_characters(annotations)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if branches := node.pop("anyOf", None) or node.pop("oneOf", None):
            # Kimi rejects `type` beside `anyOf`, so the shared keywords are copied into each branch.
            shared = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
            merged = [{"allOf": [shared, branch]} for branch in branches if branch is not False]
            return _build_any_of([self.convert(branch, references, is_root=is_root) for branch in merged]) | annotations
        type_names = [
            type_name for type_name in _infer_types(node) if "enum" not in node or _filter_enum(node["enum"], type_name)
        ]
        if "number" in type_names and "integer" in type_names:
            type_names.remove("integer")
        return (
            _build_any_of(
                [
                    self._convert_type(node, type_name, references, is_root)
                    for type_name in type_names or _infer_types(node)
                ]
            )
            | annotations
        )

    def _flatten_schema(self, source: object, references: tuple[str, ...]) -> tuple[SchemaNode, tuple[str, ...]]:
        """Return `source` with its `$ref` and `allOf` merged in, and the references followed."""
        self._count_characters(None)
        node = dict(source) if isinstance(source, dict) else {}
        self._count_steps(node)
        parts = [(part, references) for part in node.pop("allOf", ())]
        if reference := node.pop("$ref", None):
            target = _resolve_reference(self._root, reference)
            if reference in references or len(references) > self._reference_depth:
                target = {key: target[key] for key in ("type", "description") if key in target}
            parts.insert(0, (target, (*references, reference)))
        merged: SchemaNode = {}
        for part, part_references in parts:
            flat, followed = self._flatten_schema(part, part_references)
            merged, references = _merge_schemas(merged, flat), max(references, followed, key=len)
            self._count_steps(merged)
        return _merge_schemas(merged, node), references

    def _convert_type(self, node: SchemaNode, type_name: str, references: tuple[str, ...], is_root: bool) -> SchemaNode:
        result: SchemaNode = {"type": type_name}
        # Draft 4 writes an exclusive bound as a boolean, which later drafts reject.
        result |= {
            key: node[key] for key in _CONSTRAINTS.get(type_name, ()) if not isinstance(node.get(key, True), bool)
        }
        if type_name == "string" and "pattern" in node and (pattern := build_portable_pattern(node["pattern"])):
            result["pattern"] = pattern
        # Kimi accepts only scalar enum values of the declared type.
        if type_name not in ("null", "object", "array") and (values := _filter_enum(node.get("enum", []), type_name)):
            result["enum"] = values
        self._count_characters(result)
        if type_name == "object":
            result |= self._convert_properties(node, references, is_root)
        elif type_name == "array":
            # OpenAI rejects an array without `items`. A tuple becomes a list of any of its members.
            items = node.get("items")
            members = [*node.get("prefixItems", ()), *(items if isinstance(items, list) else [items] if items else ())]
            result["items"] = _build_any_of([self.convert(member, references) for member in members])
        return result

    def _convert_properties(self, node: SchemaNode, references: tuple[str, ...], is_root: bool) -> SchemaNode:
        declared = {key: value for key, value in node.get("properties", {}).items() if value is not False}
        self._count_characters(list(declared))
        result: SchemaNode = {"properties": {key: self.convert(value, references) for key, value in declared.items()}}
        # Gemini rejects a required name that is not among the properties.
        if required := [key for key in node.get("required", ()) if key in declared]:
            result["required"] = required
        # On xAI an object is closed unless `additionalProperties` is stated.
        if _expects_undeclared_properties(node, is_root=is_root):
            additional = None if node.get("patternProperties") else node.get("additionalProperties")
            result["additionalProperties"] = self.convert(additional, references) or True
        return result

    def _count_characters(self, value: object) -> None:
        self._remaining_characters -= len(dump_compact_json(value))
        if self._remaining_characters < 0:
            raise _SchemaTooLarge

    def _count_steps(self, node: SchemaNode) -> None:
        sized = (
            node.get(key) for key in ("$ref", "allOf", "anyOf", "oneOf", "enum", "pattern", "properties", "required")
        )
        self._remaining_steps -= len(node) + sum(len(value) for value in sized if isinstance(value, Sized))
        if self._remaining_steps < 0:
            raise _SchemaTooLarge
