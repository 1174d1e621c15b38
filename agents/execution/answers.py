"""Reads a task's unredacted answer, for another task's model."""

from agents.execution.journal import read_entries
from agents.models import Task
from agents.models.tasks import TaskStatus
from runtime.agent.final_answer import select_model_answer
from runtime.agent.history import History
from runtime.security.redaction import MASK


def read_unredacted_answer(task: Task) -> str:
    """Return the unredacted answer. Given `task.result`, a model would copy its redaction masks into records.

    A partial answer stays redacted. It reaches a parent in a tool error, which may be truncated inside a secret, and
    redaction would not recognise the remainder.
    """
    if task.status != TaskStatus.COMPLETED or MASK not in task.result or not (entries := read_entries(task)):
        return task.result
    history = History(entries)
    # Journals of state version 1 have no final answer.
    return history.final_answer.text if history.final_answer else select_model_answer(history)
