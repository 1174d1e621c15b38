"""Reads the state that long polls and event streams wait on, for many tasks in one query."""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from django.db.models import OuterRef, Subquery

from agents.models import Task, TraceEvent
from agents.models.tasks import BLOCKED_STATUSES, FINAL_STATUSES, TaskStatus


@dataclass(frozen=True)
class TaskState:
    is_final: bool = False
    # True if the task, or a descendant that it waits for, waits for an approval or for tool results.
    is_blocked: bool = False
    last_event_id: int = 0


def read_task_states(task_ids: Collection[UUID]) -> dict[UUID, TaskState]:
    """Return the state of each of `task_ids`. A deleted task counts as final."""
    last_event = TraceEvent.objects.filter(task=OuterRef("pk")).order_by("-id").values("id")[:1]
    rows = list(Task.objects.filter(pk__in=task_ids).values_list("pk", "root", "status", Subquery(last_event)))
    root_ids = {root_id or task_id for task_id, root_id, status, _ in rows if status == TaskStatus.WAITING_CHILDREN}
    # Django sends no query for an empty `root_ids`.
    paused_tasks = Task.objects.filter(root__in=root_ids, status__in=BLOCKED_STATUSES)
    ancestor_ids = {task_id for ancestors in paused_tasks.values_list("ancestors", flat=True) for task_id in ancestors}

    states = dict.fromkeys(task_ids, TaskState(is_final=True))
    for task_id, _, status, last_event_id in rows:
        is_blocked_by_descendant = status == TaskStatus.WAITING_CHILDREN and str(task_id) in ancestor_ids
        states[task_id] = TaskState(
            is_final=status in FINAL_STATUSES,
            is_blocked=status in BLOCKED_STATUSES or is_blocked_by_descendant,
            last_event_id=last_event_id or 0,
        )
    return states
