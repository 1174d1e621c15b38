"""Stores the `warnings` of a running task."""

from agents.execution.leases import filter_leased_task
from agents.models import Task
from common.outages import retry_on_transient_error
from runtime.security.redaction import Redactor

# The codes of the `warning` trace events that a task also lists in `warnings`.
LISTED_WARNING_CODES = ("mcp_server_unavailable", "pages_not_read")
_MAX_WARNINGS = 50
_MAX_WARNING_CHARACTERS = 500


def add_task_warning(task: Task, code: str, message: str, redactor: Redactor) -> None:
    """Store a warning on `task` immediately, so that it survives a crash of this worker."""
    warning = {"code": code, "message": redactor.preview_text(message, _MAX_WARNING_CHARACTERS)}
    if warning not in task.warnings and len(task.warnings) < _MAX_WARNINGS:
        task.warnings.append(warning)
        retry_on_transient_error(lambda: filter_leased_task(task).update(warnings=task.warnings))
