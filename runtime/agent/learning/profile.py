"""An agent's profile: the structure of its past work, as plain data that holds no value from any task."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from runtime.agent.learning.shapes import Shape, build_schema
from runtime.text.tool_signature import MAX_RESULT_TYPE_CHARACTERS, format_result_type
from runtime.tools.base import Effect, Tool
from runtime.tools.families import get_family_key

# A script seldom needs more of a write's result than an id or a status.
_MAX_WRITE_TYPE_CHARACTERS = 160


@dataclass(frozen=True)
class ToolRecord:
    # Tasks that called the tool successfully.
    use_count: float = 0
    # Threads whose first task ranked the tool among its best, and those whose first task used it although it did not.
    ranked_count: float = 0
    missed_count: float = 0
    result_shape: Shape | None = None


@dataclass(frozen=True)
class PrefixPlan:
    """What the profile adds to the cached prefix. It changes only at a review."""

    # The result type that each tool had at the review, or "", by the tool's name.
    tools: dict[str, str] = field(default_factory=dict)
    # None until the agent's tasks show whether scripts pay.
    offers_scripts: bool | None = None


@dataclass(frozen=True)
class AgentProfile:
    """Counts are halved now and then, so that recent tasks weigh more. A thread is a conversation or a single task."""

    task_count: int = 0
    thread_count: float = 0
    # Threads that began after the provider's cache had probably expired.
    cold_thread_count: float = 0
    request_count: float = 0
    # Tasks that ran a script, or did work on which one would have saved tokens.
    bulk_task_count: float = 0
    tools: dict[str, ToolRecord] = field(default_factory=dict)
    # The result type that the observed tools of a family share, by `get_family_key`.
    family_types: dict[str, str] = field(default_factory=dict)
    plan: PrefixPlan = field(default_factory=PrefixPlan)
    # In seconds since the epoch.
    updated_at: float = 0

    def compute_use_shares(self) -> dict[str, float]:
        """Return the share of tasks that used each tool."""
        return {name: record.use_count / self.task_count for name, record in self.tools.items() if record.use_count}

    def get_result_type(self, tool: Tool) -> str:
        """Return the declared type of the result, unless the observed one contradicts it or none is declared.

        A tool with neither has the type of its family.
        """
        shape = self.tools[tool.name].result_shape if tool.name in self.tools else None
        observed, declared_type = build_schema(shape), get_declared_type(tool)
        if declared_type and not _is_contradicted(tool.portable_result_schema, observed):
            return declared_type
        if shape is None and self.family_types:
            return self.family_types.get(get_family_key(tool), "")
        return _format_tool_result_type(tool, observed)


def get_declared_type(tool: Tool) -> str:
    """Return the declared type of the result, or "". A declared string is ignored, because it may hold JSON."""
    schema = tool.portable_result_schema
    return _format_tool_result_type(tool, schema) if schema and schema.get("type") != "string" else ""


def _format_tool_result_type(tool: Tool, schema: dict[str, Any]) -> str:
    is_read = tool.effect is Effect.READ
    return format_result_type(schema, MAX_RESULT_TYPE_CHARACTERS if is_read else _MAX_WRITE_TYPE_CHARACTERS)


def _is_contradicted(declared: dict[str, Any], observed: dict[str, Any]) -> bool:
    """Whether no result so far had a declared JSON type, as when an MCP server's text content is prose."""
    return bool(observed) and _get_type_names(declared).isdisjoint(_get_type_names(observed))


def _get_type_names(schema: dict[str, Any]) -> set[str]:
    names = {node.get("type", "") for node in schema.get("anyOf", [schema])}
    return {"number" if name == "integer" else name for name in names}


_PROFILE_ADAPTER = TypeAdapter(AgentProfile)


def dump_profile(profile: AgentProfile) -> str:
    return _PROFILE_ADAPTER.dump_json(profile, exclude_defaults=True).decode()


def load_profile(text: str) -> AgentProfile:
    return _PROFILE_ADAPTER.validate_json(text)
