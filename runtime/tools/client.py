"""Client tools, which the caller of a task runs while the task is paused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from runtime.tools.base import Effect, Tool, ToolContext
from runtime.tools.executor import ToolOutput, build_tool_output


@dataclass(frozen=True)
class ClientCall:
    # Stable across a resume, so the client can use it as an idempotency key.
    id: str
    name: str
    arguments: dict[str, Any]


class ToolClient(Protocol):
    def send_call(self, call: ClientCall) -> None:
        """Store `call` if its id is new, without blocking. Raise `ToolError` to fail the call instead."""

    def get_result(self, call_id: str) -> ToolOutput | None:
        """Return None while the call is pending. Raise `KeyError` if it is not stored."""


class MemoryToolClient:
    def __init__(self) -> None:
        self._calls: dict[str, ClientCall] = {}
        self._results: dict[str, ToolOutput | None] = {}

    @property
    def pending_calls(self) -> list[ClientCall]:
        return [call for call in self._calls.values() if self._results[call.id] is None]

    def submit_result(self, call_id: str, content: Any, *, is_error: bool = False) -> None:
        """`content` is text or a JSON value. Only a call's first result counts. Raises `KeyError` for an unknown id."""
        if self._results[call_id] is None:
            self._results[call_id] = build_tool_output(content, failed=is_error)

    def send_call(self, call: ClientCall) -> None:
        self._calls.setdefault(call.id, call)
        self._results.setdefault(call.id, None)

    def get_result(self, call_id: str) -> ToolOutput | None:
        return self._results[call_id]


def build_client_tool(
    name: str, description: str, parameters: Mapping[str, Any], effect: Effect = Effect.DESTRUCTIVE
) -> Tool:
    return Tool(name, description, parameters, _reject_direct_call, effect, is_client=True)


def _reject_direct_call(arguments: dict[str, Any], context: ToolContext) -> None:
    raise NotImplementedError("A client tool runs in the caller of a task, through `Resources.tool_client`.")
