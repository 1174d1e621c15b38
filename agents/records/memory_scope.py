"""The scope of the memories that a task reads and writes."""

from dataclasses import dataclass
from typing import Any, Self

from django.db.models import Q

from agents.lifecycle.access import get_root_key
from agents.models import Memory, Task
from agents.models.records import ORGANISATION_WIDE
from tenants.key_access import build_key_filter
from tenants.models import ApiKey

# The prefix of the `conversation_id` that `agent.spawn` assigns to a sub-agent whose history is kept.
SUBAGENT_CONVERSATION_PREFIX = "sub-agent:"


@dataclass(frozen=True)
class MemoryScope:
    """A task reads the organisation-wide memories and those of its scope, and writes only in its scope.

    The default value is the organisation-wide scope.
    """

    conversation_id: str = ""
    # If `key` has a tool policy, the scope only includes memories that were written under the same policy.
    key: ApiKey | None = None
    user: str = ""

    @classmethod
    def from_task(cls, task: Task) -> Self:
        """Return the scope of `task.user`, or else of the outermost conversation in `task.lineage`.

        Sub-agent histories do not count as conversations.
        """
        if task.user:
            return cls(key=get_root_key(task), user=task.user)
        ancestors = Task.objects.only("source", "conversation_id").in_bulk(task.lineage[:-1])
        for lineage_task in (*(ancestors[task_id] for task_id in task.lineage[:-1]), task):
            is_subagent_history = lineage_task.source == "agent" and lineage_task.conversation_id.startswith(
                SUBAGENT_CONVERSATION_PREFIX
            )
            if lineage_task.conversation_id and not is_subagent_history:
                return cls(lineage_task.conversation_id, get_root_key(task))
        return cls()

    def get_field_values(self) -> dict[str, Any]:
        """Return the values of the `Memory` fields that store this scope."""
        return {"conversation_id": self.conversation_id, "user": self.user, "key": self.key}

    def build_partitions(self) -> list[Q]:
        """Return disjoint filters that together select the readable memories."""
        if not (self.conversation_id or self.user):
            return [ORGANISATION_WIDE]
        return [ORGANISATION_WIDE, Q(conversation_id=self.conversation_id, user=self.user) & build_key_filter(self.key)]

    def can_change(self, memory: Memory) -> bool:
        return (memory.conversation_id, memory.user) == (self.conversation_id, self.user)


def build_memory_filter(key: ApiKey) -> Q:
    """Return a filter for the memories that `key` may access through the API."""
    key_filter = build_key_filter(key)
    return ORGANISATION_WIDE | key_filter if key_filter else Q()
