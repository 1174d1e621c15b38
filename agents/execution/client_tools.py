"""A task's client tools, and the store through which the runtime exchanges their calls with the caller."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.utils import timezone

from agents.models import ClientToolCall, Task, TaskInput
from agents.models.client_tools import ClientCallStatus
from runtime.security.redaction import Redactor
from runtime.text.strings import dump_compact_json
from runtime.tools.base import Effect, Tool, ToolError
from runtime.tools.client import ClientCall, build_client_tool
from runtime.tools.executor import ToolOutput


def build_client_tools(definitions: Iterable[Mapping[str, Any]]) -> list[Tool]:
    return [
        build_client_tool(tool["name"], tool["description"], tool["parameters"], Effect(tool["effect"]))
        for tool in definitions
    ]


def load_client_tools(task: Task) -> list[Tool]:
    if not task.has_client_tools:
        return []
    return build_client_tools(json.loads(TaskInput.objects.values_list("tools", flat=True).get(task=task)))


@dataclass(frozen=True)
class StoredToolClient:
    """Implements `runtime.tools.client.ToolClient` on the table `agents_clienttoolcall`."""

    task: Task
    lifetime_seconds: float
    redactor: Redactor

    def send_call(self, call: ClientCall) -> None:
        # Masking it instead would make the client act on the mask.
        if self.redactor.redact_known_secrets(call.arguments) != call.arguments:
            raise ToolError("Not run: the arguments contain a stored secret, which is never sent to a client tool.")
        row = ClientToolCall(
            task=self.task,
            call_id=call.id,
            name=call.name,
            arguments=dump_compact_json(call.arguments),
            expires_at=timezone.now() + timedelta(seconds=self.lifetime_seconds),
        )
        ClientToolCall.objects.bulk_create([row], ignore_conflicts=True)

    def get_result(self, call_id: str) -> ToolOutput | None:
        if (call := ClientToolCall.objects.filter(task=self.task, call_id=call_id).defer("arguments").first()) is None:
            raise KeyError(call_id)
        if call.status == ClientCallStatus.EXPIRED:
            return ToolOutput("The client sent no result in time.", failed=True, outcome_unknown=True)
        return ToolOutput(call.content, call.is_error) if call.status == ClientCallStatus.ANSWERED else None
