"""The transactional outbox, from which a tenant's callbacks are sent."""

import uuid
from collections.abc import Mapping
from typing import Any

from django.utils import timezone

from agents import round_sql
from agents.models.tasks import EventType, Task
from common.sql import execute_statements


def publish_event(tenant_id: uuid.UUID, event_type: EventType, data: Mapping[str, Any]) -> None:
    """Add an event to the outbox. Call it in the transaction of the change that the event reports."""
    execute_statements(round_sql.insert_outbox_event(tenant_id, str(event_type), dict(data), timezone.now()))


def publish_task_event(task: Task, event_type: EventType, data: Mapping[str, Any]) -> None:
    """Publish `data` with the fields by which the caller recognises `task`."""
    identifiers = {"task_id": str(task.pk), "user": task.user or None, "metadata": task.metadata}
    publish_event(task.tenant_id, event_type, identifiers | dict(data))
