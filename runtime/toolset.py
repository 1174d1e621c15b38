"""The tool schemas of a request, and their names in the providers' wire formats."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import orjson

from runtime.messages import FRAMING_TOKENS, Breakpoint
from runtime.text.stored_keys import stored_keys, unstored_field
from runtime.text.strings import compute_digest, dump_compact_json
from runtime.text.tokens import count_tokens

_ILLEGAL_CHARACTERS = re.compile(r"[^a-zA-Z0-9_-]")
_MAX_NAME_LENGTH = 64
# Providers add their own tool-use preamble to the prompt.
_PREAMBLE_TOKENS = 350


@stored_keys("name", "description", "parameters")
@dataclass(frozen=True)
class ToolSchema:
    name: str
    description: str
    # JSON text with sorted keys: the same bytes in every request.
    parameters: str
    # Whether the arguments of a call must match `parameters`.
    strict: bool = unstored_field(False)
    cache_breakpoint: Breakpoint = unstored_field(None)

    @classmethod
    def of(cls, name: str, description: str, parameters: Any) -> Self:
        return cls(name, description, dump_compact_json(parameters, sort_keys=True))


@stored_keys("schemas")
@dataclass(frozen=True)
class ToolSet:
    schemas: tuple[ToolSchema, ...] = ()

    @staticmethod
    def of(schemas: Iterable[ToolSchema]) -> ToolSet:
        return _intern_tool_set(tuple(schemas))

    def __len__(self) -> int:
        return len(self.schemas)

    @cached_property
    def _text(self) -> str:
        return "\n".join(f"{schema.name} {schema.description} {schema.parameters}" for schema in self.schemas)

    @cached_property
    def tokens(self) -> int:
        return _PREAMBLE_TOKENS + count_tokens(self._text) + 2 * FRAMING_TOKENS * len(self) if self else 0

    @cached_property
    def digest(self) -> str:
        return compute_digest(self._text, *(schema.name for schema in self.schemas if schema.strict))

    @cached_property
    def has_strict_tool(self) -> bool:
        return any(schema.strict for schema in self.schemas)

    @cached_property
    def cache_breakpoint(self) -> Breakpoint:
        """The longest lifetime that a tool has."""
        lifetimes = {schema.cache_breakpoint for schema in self.schemas}
        return "long" if "long" in lifetimes else "short" if "short" in lifetimes else None

    def has_tool(self, name: str) -> bool:
        return name in self._wire_names

    def get_wire_name(self, name: str) -> str:
        """Return the name to send for `name`, which may be a tool in the history that is not in this set."""
        return self._wire_names.get(name) or _build_wire_name(name, has_collision=False)

    def get_tool_name(self, wire_name: str) -> str:
        return self._tool_names.get(wire_name, wire_name)

    def render_tools(self, render: Callable[[str, ToolSchema], Any]) -> orjson.Fragment:
        """Return the JSON array of these tools in the wire format of `render`, cached per function."""
        if render not in self._renderings:
            tools = [render(self.get_wire_name(schema.name), schema) for schema in self.schemas]
            self._renderings[render] = orjson.Fragment(orjson.dumps(tools))
        return self._renderings[render]

    @cached_property
    def _renderings(self) -> dict[object, orjson.Fragment]:
        return {}

    @cached_property
    def _wire_names(self) -> dict[str, str]:
        return build_wire_names([schema.name for schema in self.schemas])

    @cached_property
    def _tool_names(self) -> dict[str, str]:
        return {wire: real for real, wire in self._wire_names.items()}


@lru_cache(maxsize=64)
def _intern_tool_set(schemas: tuple[ToolSchema, ...]) -> ToolSet:
    """Return one shared `ToolSet` for equal `schemas`, so that it is counted, hashed and rendered once."""
    return ToolSet(tuple(sorted(schemas, key=lambda schema: schema.name)))


def build_wire_names(names: list[str]) -> dict[str, str]:
    name_counts = Counter(_ILLEGAL_CHARACTERS.sub("_", name) for name in names)
    return {
        name: _build_wire_name(name, has_collision=name_counts[_ILLEGAL_CHARACTERS.sub("_", name)] > 1)
        for name in names
    }


def _build_wire_name(name: str, *, has_collision: bool) -> str:
    """Return `name` in a form that providers accept. A hash is appended if it is too long, or changed and collides."""
    sanitized = _ILLEGAL_CHARACTERS.sub("_", name)
    if 0 < len(sanitized) <= _MAX_NAME_LENGTH and (sanitized == name or not has_collision):
        return sanitized
    return f"{sanitized[: _MAX_NAME_LENGTH - 9]}_{compute_digest(name, length=8)}"
