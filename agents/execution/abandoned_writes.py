"""The writes of sub-agents that neither completed nor were continued by a retry.

The model of the retry may have their work done again, by a new sub-agent or by itself, without having seen their calls.
"""

from dataclasses import dataclass
from functools import cached_property
from uuid import UUID

from agents.execution.journal import read_entries
from agents.lifecycle.retry_chain import list_chain_ids
from agents.models import Task
from agents.models.tasks import TaskStatus
from runtime.agent.history import History

# Stands for every tool, if retention has deleted a sub-agent's journal.
_ANY_TOOL = "*"


@dataclass
class AbandonedWrites:
    """Loads lazily, so that a task without writes, or a root that is not a retry, runs no query."""

    task: Task

    def find_warning(self, tool_name: str) -> str:
        """Return why a write by `tool_name` in the tree of `task` may be a repeat, or an empty string."""
        writer_id = self._writer_ids_by_tool.get(tool_name) or self._writer_ids_by_tool.get(_ANY_TOOL)
        if not writer_id:
            return ""
        return f"This task is part of a retry, and the earlier sub-agent {writer_id} may already have made this write."

    @cached_property
    def _writer_ids_by_tool(self) -> dict[str, UUID]:
        root = Task.objects.only("retry_of").get(pk=self.task.root_id) if self.task.root_id else self.task
        if not root.retry_of:
            return {}
        return {name: child.pk for child in _list_abandoned_sub_agents(root) for name in _list_written_tools(child)}


def _list_abandoned_sub_agents(root: Task) -> list[Task]:
    """Return the abandoned sub-agents of the tasks that `root` retries, with all of their descendants."""
    children = Task.objects.filter(root__in=list_chain_ids(root)).defer("context", "result").order_by("created_at")
    retried_ids = {child.retry_of for child in children}
    earlier_children = [child for child in children if child.root_id != root.pk]
    abandoned_ids = {
        task_id
        for child in earlier_children
        if child.status != TaskStatus.COMPLETED and child.pk not in retried_ids
        for task_id in list_chain_ids(child)
    }
    return [child for child in earlier_children if abandoned_ids.intersection(child.lineage)]


def _list_written_tools(task: Task) -> list[str]:
    if not task.state_version:
        return []
    if not (entries := read_entries(task)):
        return [_ANY_TOOL]
    calls = list(History(entries).calls)
    written_tools = [call.result.tool for call in calls if call.result and call.is_successful_write]
    return written_tools + [call.intent_tool_name for call in calls if call.has_unknown_outcome]
