"""The serializers of client tools: their definitions, their pending calls and their results."""

import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from agents.execution.client_tools import build_client_tools
from agents.execution.tool_registry import list_registered_tools
from agents.models import Agent
from common.api.serializers import JsonObjectField, LargeTextField, StrictSerializer
from common.errors import InvalidField
from runtime.agent.tool_invoker import MAX_CALLS_PER_ROUND
from runtime.text.strings import dump_compact_json
from runtime.tools.base import Effect
from runtime.tools.schema import UnusableSchema, build_object_schema, check_root_keywords

MAX_CLIENT_TOOLS = 128
MAX_DESCRIPTION_CHARACTERS = 10_000
MAX_CONTENT_CHARACTERS = 5_000_000
# For all of a task's schemas. Each one is limited too, and normally takes a few milliseconds.
_MAX_COMPILATION_SECONDS = 10


class ClientToolSerializer(StrictSerializer):
    name = serializers.RegexField(
        r"^[a-zA-Z_][a-zA-Z0-9_.-]*$",
        max_length=64,
        error_messages={"invalid": "Must start with a letter or _, and have only letters, digits, _, . and -."},
    )
    description = serializers.CharField(default="", allow_blank=True, max_length=MAX_DESCRIPTION_CHARACTERS)
    parameters = JsonObjectField(default=lambda: build_object_schema({}), help_text="The JSON Schema of its arguments.")
    effect = serializers.ChoiceField([effect.value for effect in Effect], default=Effect.DESTRUCTIVE.value)


def check_client_tools(definitions: Sequence[Mapping[str, Any]], agent: Agent) -> None:
    """Raise `InvalidField` for the first tool whose name clashes with another's, or whose schema is unusable."""
    names_by_key = {_build_name_key(tool.name): tool.name for tool in list_registered_tools(agent)}
    deadline = monotonic() + _MAX_COMPILATION_SECONDS
    for index, tool in enumerate(build_client_tools(definitions)):
        key = _build_name_key(tool.name)
        if key.startswith("kernel_") or key == "final_answer":
            raise InvalidField(f"tools[{index}].name", f"The name '{tool.name}' is reserved.")
        if key in names_by_key:
            raise InvalidField(f"tools[{index}].name", f"'{tool.name}' clashes with the tool '{names_by_key[key]}'.")
        names_by_key[key] = tool.name
        try:
            check_root_keywords(tool.parameters)
            _ = tool.schema
        except UnusableSchema as error:
            raise InvalidField(f"tools[{index}].parameters", f"Not a usable JSON Schema: {error}.") from None
        if monotonic() > deadline:
            raise InvalidField("tools", f"The schemas took more than {_MAX_COMPILATION_SECONDS} seconds to compile.")


def _build_name_key(name: str) -> str:
    """Return the name that a script would call, under which different names can collide."""
    return re.sub(r"[^a-zA-Z0-9]", "_", name)


class PendingToolCallSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(help_text="Unique and stable, so it can be an idempotency key.")
    name = serializers.CharField()
    arguments = JsonObjectField()
    expires_at = serializers.DateTimeField()


@extend_schema_field(OpenApiTypes.ANY)
class ContentField(LargeTextField):
    def __init__(self) -> None:
        help_text = "Text, or any other JSON value."
        super().__init__(
            max_length=MAX_CONTENT_CHARACTERS, allow_blank=True, trim_whitespace=False, help_text=help_text
        )


class ToolResultSerializer(StrictSerializer):
    id = serializers.CharField(max_length=100)
    content = ContentField()
    is_error = serializers.BooleanField(default=False)

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict) and not isinstance(data.get("content", ""), str):
            data = data | {"content": dump_compact_json(data["content"])}
        return super().to_internal_value(data)


class ToolResultsSerializer(StrictSerializer):
    results = serializers.ListField(child=ToolResultSerializer(), min_length=1, max_length=MAX_CALLS_PER_ROUND)
