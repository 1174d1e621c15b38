"""Infers the structure of a tool's results. A `Shape` holds no value, and no key that may be one user's data."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from runtime.agent.learning.field_names import is_in_vocabulary, may_be_field_name, may_be_user_text
from runtime.text.strings import compute_digest

# A key with a word outside the vocabulary is named once this many independent sources have returned it.
REQUIRED_SOURCE_COUNT = 3
# A field is shown if at least this share of the tasks that saw its object saw it too.
MIN_FIELD_SHARE = 0.1
MAX_FIELDS = 40
MAX_DEPTH = 8
MAX_NODES = 200
_MAX_SAMPLED_VALUES = 24
_MAX_TASK_COUNT = 64
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

# The digests of a user, or else a conversation, and of a call's arguments. The second is empty without arguments.
type Source = tuple[str, str]


@dataclass(frozen=True)
class Field:
    shape: Shape
    # Empty while the name is withheld. `sources` then holds those that have returned it.
    name: str = ""
    sources: tuple[Source, ...] = ()
    is_optional: bool = False


@dataclass(frozen=True)
class Shape:
    """The union of the values that were seen at one position of a result."""

    # JSON Schema's type names.
    types: tuple[str, ...] = ()
    task_count: int = 1
    items: Shape | None = None
    # By the digest of the key.
    fields: dict[str, Field] = field(default_factory=dict)
    # Set instead of `fields` if the object is a map, whose keys are data.
    map_values: Shape | None = None


@dataclass
class ShapeLearner:
    """Adds the results that one task got from one tool to that tool's shape."""

    vocabulary: Set[str]
    # Returns the source of the result that has a key.
    find_source: Callable[[str], Source]
    _remaining_nodes: int = MAX_NODES

    def add_results(self, known: Shape | None, results: Sequence[Any]) -> Shape:
        shape = self._add_values(known, results, MAX_DEPTH)
        if count_nodes(shape) > MAX_NODES:
            # The results' structure depends on the arguments, as with a query tool.
            return self._build_opaque_shape(shape)
        return _halve_counts(shape) if shape.task_count > _MAX_TASK_COUNT else shape

    def _build_opaque_shape(self, shape: Shape) -> Shape:
        items = shape.items and Shape(shape.items.types, shape.items.task_count, map_values=Shape())
        return Shape(shape.types, shape.task_count, items, map_values=Shape())

    def _add_values(self, known: Shape | None, values: Sequence[Any], depth: int) -> Shape:
        known = known or Shape(task_count=0)
        type_names = {_TYPE_NAMES.get(type(value), "null") for value in values}
        shape = replace(known, types=_merge_types(known.types, type_names), task_count=known.task_count + 1)
        self._remaining_nodes -= 1
        if not depth or self._remaining_nodes < 0:
            return shape
        values = _sample_values(values)
        if items := [item for value in values if isinstance(value, list) for item in _sample_values(value)]:
            shape = replace(shape, items=self._add_values(known.items, items, depth - 1))
        if objects := [value for value in values if isinstance(value, dict)]:
            shape = self._add_objects(shape, objects, "object" in known.types, depth - 1)
        return shape

    def _add_objects(self, shape: Shape, objects: list[dict[str, Any]], is_known: bool, depth: int) -> Shape:
        records = [object_ for object_ in objects if not self._is_map(object_)]
        # One odd result, such as an error object, does not turn a known record into a map.
        is_known_record = any(
            (field_.name or field_.sources) and 2 * field_.shape.task_count >= shape.task_count
            for field_ in shape.fields.values()
        )
        if shape.map_values is None and (is_known_record or 2 * len(records) > len(objects)):
            values_by_key: dict[str, list[Any]] = {}
            for key, value in (item for object_ in objects for item in object_.items()):
                values_by_key.setdefault(key, []).append(value)
            keys = {compute_digest(key, length=8): key for key in values_by_key}
            new_digests = [digest for digest in keys if digest not in shape.fields]
            excess_digests = new_digests[MAX_FIELDS - len(shape.fields) :]
            if is_known_record or not excess_digests:
                for digest in excess_digests:
                    del keys[digest]
                fields = {digest: replace(known, is_optional=True) for digest, known in shape.fields.items()}
                for digest, key in keys.items():
                    known = shape.fields.get(digest) or Field(Shape(task_count=0), is_optional=is_known)
                    fields[digest] = replace(
                        self._add_source(known, key) if any(key in record for record in records) else known,
                        shape=self._add_values(known.shape, values_by_key[key], depth),
                        is_optional=known.is_optional or len(values_by_key[key]) < len(objects),
                    )
                return replace(shape, fields=fields)
        values = [value for object_ in objects for value in _sample_values(list(object_.values()))]
        map_values = self._add_values(shape.map_values, values, depth) if values else shape.map_values
        return replace(shape, fields={}, map_values=map_values)

    def _is_map(self, object_: dict[str, Any]) -> bool:
        """Whether most keys cannot be field names, or the values are alike and most keys are unfamiliar."""
        if not object_ or len(object_) > MAX_FIELDS:
            return bool(object_)
        names = list(filter(may_be_field_name, object_))
        if 2 * len(names) <= len(object_):
            return True
        type_names = _merge_types(_TYPE_NAMES[type(value)] for value in object_.values() if value is not None)
        familiar_count = sum(is_in_vocabulary(name, self.vocabulary) for name in names)
        return len(type_names) == 1 and 2 * familiar_count < len(object_)

    def _add_source(self, known: Field, key: str) -> Field:
        if known.name or not may_be_field_name(key):
            return known
        if is_in_vocabulary(key, self.vocabulary) and not may_be_user_text(key):
            return replace(known, name=key, sources=())
        origin, arguments = self.find_source(key)
        is_independent = all(
            origin != other_origin and not (arguments and arguments == other_arguments)
            for other_origin, other_arguments in known.sources
        )
        sources = (*known.sources, (origin, arguments)) if is_independent else known.sources
        if len(sources) >= REQUIRED_SOURCE_COUNT:
            return replace(known, name=key, sources=())
        return replace(known, sources=sources)


def build_schema(shape: Shape | None) -> dict[str, Any]:
    """Return `shape` as a portable JSON Schema. Fields are sorted, so their order cannot form a sentence."""
    if shape is None or not shape.types:
        return {}
    alternatives = [_build_alternative(shape, type_name) for type_name in shape.types]
    return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}


def _build_alternative(shape: Shape, type_name: str) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": type_name}
    if type_name == "array":
        schema["items"] = build_schema(shape.items)
    elif type_name == "object" and shape.map_values:
        schema["additionalProperties"] = build_schema(shape.map_values) or True
    elif type_name == "object":
        shown = sorted(
            (
                field_
                for field_ in shape.fields.values()
                if field_.name and field_.shape.task_count >= MIN_FIELD_SHARE * shape.task_count
            ),
            key=lambda field_: field_.name,
        )
        schema["properties"] = {field_.name: build_schema(field_.shape) for field_ in shown}
        schema["required"] = [field_.name for field_ in shown if not field_.is_optional]
        if len(shown) < len(shape.fields):
            schema["additionalProperties"] = True
    return schema


def _merge_types(*type_names: Iterable[str]) -> tuple[str, ...]:
    merged = {name for names in type_names for name in names}
    return tuple(
        sorted(merged - {"integer"} if "number" in merged else merged, key=lambda name: (name == "null", name))
    )


def _sample_values(values: Sequence[Any]) -> Sequence[Any]:
    """Return at most `_MAX_SAMPLED_VALUES` values. One of each structure comes first, so rare fields are included."""
    if len(values) <= _MAX_SAMPLED_VALUES:
        return values
    distinct_values = list({_build_structure_key(value): value for value in values}.values())
    return [*_select_evenly(distinct_values), *_select_evenly(values)][:_MAX_SAMPLED_VALUES]


def _build_structure_key(value: Any) -> tuple[Any, ...]:
    return (*value, *map(type, value.values())) if isinstance(value, dict) else (type(value),)


def _select_evenly(values: Sequence[Any]) -> Sequence[Any]:
    return values[:: len(values) // (_MAX_SAMPLED_VALUES + 1) + 1]


def count_nodes(shape: Shape | None) -> int:
    if shape is None:
        return 0
    children = (shape.items, shape.map_values, *(field_.shape for field_ in shape.fields.values()))
    return 1 + sum(map(count_nodes, children))


def _halve_counts(shape: Shape) -> Shape:
    """Halve every count, and drop the fields that reach zero, so that a field that a tool stops returning expires."""
    fields = {
        digest: replace(field_, shape=_halve_counts(field_.shape))
        for digest, field_ in shape.fields.items()
        if field_.shape.task_count > 1
    }
    items, map_values = (child and _halve_counts(child) for child in (shape.items, shape.map_values))
    return Shape(shape.types, shape.task_count // 2, items, fields, map_values)
