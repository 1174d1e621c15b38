"""The definition of a tool, whether it is built in or comes from a plugin or an MCP server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from runtime.search.embeddings import Embedder
from runtime.tools.availability import ALWAYS, Availability
from runtime.tools.schema import ParameterSchema, get_cached_schema, simplify_result_schema
from runtime.toolset import build_wire_names


class Effect(StrEnum):
    READ = "read"
    WRITE = "write"
    DESTRUCTIVE = "destructive"


class ToolError(Exception):
    """A tool failure whose message is shown to the model. For other exceptions the model sees only the type."""


class OutcomeUnknown(ToolError):
    """The request may have reached the external system, but no response arrived."""


class Deferred(Exception):
    """The result depends on sub-agents that are still running; the call is repeated when they finish."""


@dataclass(frozen=True)
class ToolContext:
    """The tenant, agent and task that a tool call belongs to, and the resources that it may use."""

    tenant_id: str = ""
    agent_id: str = ""
    task_id: str = ""
    # Stable across a resume, so an external system can use it as an idempotency key.
    call_key: str = ""
    timeout_seconds: float = 60
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    embedder: Embedder | None = None
    # Returns False once the task is cancelled or its lease is lost. Call it just before sending a write.
    still_wanted: Callable[[], bool] = field(default=lambda: True, repr=False)
    # The result goes to a script and not to the model.
    is_script_call: bool = False
    # The tenant's id for the end user on whose behalf the task runs, or "".
    user: str = ""


@dataclass(frozen=True, eq=False)
class Tool:
    """`run` returns text or any JSON value, and raises `ToolError` to report a failure."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any], ToolContext], Any]
    effect: Effect = Effect.DESTRUCTIVE
    # The name before a server's or plugin's prefix. Policies match both.
    unprefixed_name: str = ""
    availability: Availability = ALWAYS
    # Hidden unless the agent's allow list names it.
    opt_in: bool = False
    # The tool is fast and uses only the journal's database: it runs on the task's thread, and a write commits together
    # with its journal entry.
    local: bool = False
    # A read of reference data, whose result may be cached briefly within one task.
    reusable: bool = False
    # An identical write is not a duplicate, such as a second sub-agent with the same goal.
    repeatable: bool = False
    timeout_seconds: float = 60
    # Its write becomes trusted text in system prompts, so by default it needs approval.
    changes_instructions: bool = False
    # A JSON Schema of the result. It is shown to a model that may write scripts, and never enforced.
    result_schema: Mapping[str, Any] = field(default_factory=dict)
    # The task's caller runs it, and `run` is never called.
    is_client: bool = False
    # Its write is visible to other end users, so in a task that has a user it needs approval by default.
    changes_shared_data: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.unprefixed_name) if self.unprefixed_name else (self.name,)

    @cached_property
    def default_wire_name(self) -> str:
        """The name that a model sees, unless it collides with another tool's."""
        return build_wire_names([self.name])[self.name]

    @cached_property
    def fingerprint(self) -> int:
        """A hash of the name, description and parameters. It is stable only within this process."""
        return hash((self.name, self.description, repr(self.parameters)))

    @cached_property
    def schema(self) -> ParameterSchema:
        """The compiled parameters. Raises `UnusableSchema` if no provider would accept them."""
        return get_cached_schema(self.parameters)

    @cached_property
    def portable_result_schema(self) -> dict[str, Any]:
        return simplify_result_schema(self.result_schema) if self.result_schema else {}
