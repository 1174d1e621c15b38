"""A server's tool list, in a form that can be stored as JSON."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from runtime.text.input_errors import validate_input
from runtime.text.strings import clean_json, clean_text, truncate_text
from runtime.tools.base import Effect
from runtime.tools.mcp.results import find_wrapper_key
from runtime.tools.schema import ParameterSchema, UnusableSchema, simplify_result_schema

_MAX_DESCRIPTION_LENGTH = 4000
_NAME = re.compile(r"[!-~]{1,128}")


@dataclass(frozen=True)
class ListedTool:
    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect
    # The reason that the tool cannot be offered to a model; empty if it can.
    problem: str = ""
    # The schema of the text that `format_tool_result` returns.
    result_schema: dict[str, Any] = field(default_factory=dict)
    # Whether `outputSchema` declares a wrapper object around `result_schema`. None without a usable `outputSchema`.
    is_result_wrapped: bool | None = None


@dataclass(frozen=True)
class ToolListing:
    tools: tuple[ListedTool, ...] = ()
    # The reason that `tools` may be incomplete; empty if it is complete.
    partial: str = ""

    @classmethod
    def from_wire(cls, entries: Iterable[Mapping[str, Any]], partial: str, deadline: float) -> Self:
        """Parse `entries` until `deadline`. Tools are sorted by name, so the server's order cannot change a prompt."""
        tools = {}
        for tool in map(_parse_tool, entries):
            tools[tool.name] = tool
            if time.monotonic() > deadline:
                partial = "Its schemas took too long to check."
                break
        return cls(tuple(tools[name] for name in sorted(tools)), partial)

    @classmethod
    def from_json(cls, data: object) -> Self:
        return validate_input(cls, data)

    def to_json(self) -> dict[str, Any]:
        return {
            "tools": [vars(tool) | {"effect": tool.effect.value} for tool in self.tools],
            "partial": self.partial,
        }


def _parse_tool(entry: Mapping[str, Any]) -> ListedTool:
    name = clean_text(truncate_text(entry["name"], 128))
    description = clean_text(truncate_text(str(entry.get("description") or ""), _MAX_DESCRIPTION_LENGTH))
    effect = _parse_effect(entry.get("annotations"))
    parameters = entry.get("inputSchema") or {}
    if not _NAME.fullmatch(name):
        return ListedTool(name, description, {}, effect, "Its name should be 1 to 128 visible ASCII characters.")
    try:
        ParameterSchema(parameters)
    except UnusableSchema as error:
        return ListedTool(name, description, {}, effect, clean_text(f"Its input schema is unusable: {error}"))
    result_schema, is_wrapped = _parse_output_schema(entry.get("outputSchema"))
    return ListedTool(name, description, clean_json(parameters), effect, "", result_schema, is_wrapped)


def _parse_output_schema(output_schema: object) -> tuple[dict[str, Any], bool | None]:
    """Return the `result_schema` and `is_result_wrapped` of a `ListedTool`."""
    schema = simplify_result_schema(output_schema)
    if key := find_wrapper_key(schema.get("properties")):
        return schema["properties"][key], True
    return schema, False if schema else None


def _parse_effect(annotations: object) -> Effect:
    match annotations:
        case {"readOnlyHint": True}:
            return Effect.READ
        case {"destructiveHint": False}:
            return Effect.WRITE
    return Effect.DESTRUCTIVE
