"""Announces, answers and expires the tool calls that a task's caller runs."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from agents.lifecycle import trajectory, transitions
from agents.lifecycle.outbox import publish_task_event
from agents.models import ClientToolCall, Task
from agents.models.client_tools import ClientCallStatus
from agents.models.tasks import EventType, TaskStatus
from common.errors import Conflict, InvalidField
from runtime.security.redaction import Redactor


@dataclass(frozen=True)
class PostedResult:
    id: str
    content: str
    is_error: bool = False


def list_pending_calls(task: Task) -> list[dict[str, Any]]:
    """Return the calls that `task` waits for, in the order in which the model made them."""
    if task.status != TaskStatus.WAITING_TOOL_RESULTS:
        return []
    return [
        {
            "id": call.call_id,
            "name": call.name,
            "arguments": json.loads(call.arguments),
            "expires_at": call.expires_at.isoformat(),
        }
        for call in _filter_pending_calls(task).order_by("pk")
    ]


def wait_for_results(task: Task, awaited_ids: Collection[str], redactor: Redactor) -> None:
    """Pause `task` and announce its calls, or requeue it if they are answered. The caller must lock its lineage."""
    # A pending read is authorized again on resume, and may have been refused.
    _filter_pending_calls(task).exclude(call_id__in=awaited_ids).delete()
    transitions.pause_deadline(task)
    if not _filter_pending_calls(task).exists():
        transitions.requeue_task(task)
        return
    transitions.update_task(task, status=TaskStatus.WAITING_TOOL_RESULTS)
    calls = list_pending_calls(task)
    # The trajectory redacts and truncates values, so a client takes the arguments from the task.
    trajectory.record_event(task, "tool_results_needed", {"tools": [call["name"] for call in calls]}, redactor)
    publish_task_event(task, EventType.TOOL_RESULTS_NEEDED, {"pending_tool_calls": calls})


@transaction.atomic
def submit_results(task: Task, results: Sequence[PostedResult]) -> Task:
    """Store all of `results` or none, and requeue the task if no call is left. An identical result is ignored."""
    task = transitions.lock_lineage(task)
    rows = ClientToolCall.objects.filter(task=task, call_id__in=[result.id for result in results]).defer("arguments")
    calls_by_id = {call.call_id: call for call in rows}
    for index, result in enumerate(results):
        if (call := calls_by_id.get(result.id)) is None:
            raise InvalidField(f"results[{index}].id", f"This task has no tool call with the id '{result.id}'.")
        _store_result(task, call, result)
    _resume_if_answered(task)
    return task


def _store_result(task: Task, call: ClientToolCall, result: PostedResult) -> None:
    if call.status == ClientCallStatus.ANSWERED:
        if (call.content, call.is_error) != (result.content, result.is_error):
            raise Conflict(f"The call '{result.id}' already has a different result.", code="tool_result_conflict")
    elif call.status == ClientCallStatus.EXPIRED:
        raise Conflict(f"The call '{result.id}' has expired.", code="tool_call_expired")
    elif task.is_final:
        raise Conflict(f"The task is already {task.status}.", code="task_ended")
    else:
        call.status, call.content, call.is_error = ClientCallStatus.ANSWERED, result.content, result.is_error
        call.save(update_fields=["status", "content", "is_error"])


def expire_client_calls() -> None:
    expired_calls = ClientToolCall.objects.filter(status=ClientCallStatus.PENDING, expires_at__lte=timezone.now())
    waiting_tasks = Task.objects.filter(status=TaskStatus.WAITING_TOOL_RESULTS)
    expired_task_ids = expired_calls.filter(task__in=waiting_tasks).values("task")
    for waiting_task in Task.objects.filter(pk__in=expired_task_ids).only("ancestors")[:500]:
        with transaction.atomic():
            task = transitions.lock_lineage(waiting_task)
            expired_calls.filter(task=task).update(status=ClientCallStatus.EXPIRED)
            _resume_if_answered(task)


def _resume_if_answered(task: Task) -> None:
    if task.status == TaskStatus.WAITING_TOOL_RESULTS and not _filter_pending_calls(task).exists():
        transitions.requeue_task(task)


def _filter_pending_calls(task: Task) -> QuerySet[ClientToolCall]:
    return ClientToolCall.objects.filter(task=task, status=ClientCallStatus.PENDING)
