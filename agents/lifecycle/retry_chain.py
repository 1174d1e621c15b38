"""A failed task has at most one retry, so retries form a chain."""

from uuid import UUID

from django.db.models import Exists, OuterRef

from agents.models import Task

IS_RETRIED = Exists(Task.objects.filter(retry_of=OuterRef("pk")))


def list_chain_ids(task: Task) -> list[UUID]:
    """Return the id of `task`, and then those of the tasks that it retries. The original task's is last."""
    task_ids, earlier_id = [task.pk], task.retry_of
    while earlier_id:
        task_ids.append(earlier_id)
        earlier_id = Task.objects.values_list("retry_of", flat=True).get(pk=earlier_id)
    return task_ids


def find_retry(task: Task) -> Task | None:
    return Task.objects.filter(retry_of=task.pk).first()


def get_latest_retry(task: Task) -> Task:
    """Return the last task in the chain of `task`, which may be `task` itself."""
    while task.error_code and (retry := find_retry(task)):
        task = retry
    return task
