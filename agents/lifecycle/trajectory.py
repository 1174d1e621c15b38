"""Writes and reads a task's trajectory. Values are redacted before they are truncated."""

import json
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from agents.models import Task, TraceEvent
from runtime.fallback.tenant_errors import get_tenant_error, get_tenant_reason
from runtime.scripts.tool import MAX_CODE_CHARACTERS
from runtime.security.redaction import Redactor
from tenants.redaction import build_tenant_redactor

MAX_VALUE_CHARACTERS = 4_000
MAX_REQUEST_CHARACTERS = 1_000_000
_MAX_CHARACTERS_BY_FIELD = {"request": MAX_REQUEST_CHARACTERS, "code": MAX_CODE_CHARACTERS}
EVENT_BATCH_SIZE = 100

_encode_line = json.JSONEncoder(separators=(",", ":")).encode


def build_trace_event(task: Task, event_type: str, data: Mapping[str, Any], redactor: Redactor) -> TraceEvent:
    """Return an unsaved event. Save it with the task's row locked, so that events commit in the order of their ids."""
    redacted_data = {name: _redact_and_truncate(value, name, redactor) for name, value in data.items()}
    return TraceEvent(task_id=task.pk, type=event_type, data=redacted_data)


def record_event(task: Task, event_type: str, data: Mapping[str, Any], redactor: Redactor | None = None) -> None:
    build_trace_event(task, event_type, data, redactor or build_tenant_redactor(task.tenant_id)).save()


def _redact_and_truncate(value: Any, name: str, redactor: Redactor) -> Any:
    limit = _MAX_CHARACTERS_BY_FIELD.get(name, MAX_VALUE_CHARACTERS)
    if isinstance(value, str):
        return redactor.preview_text(value, limit)
    return redactor.preview_json(value, limit) if isinstance(value, dict | list) else value


def read_event_batch(task_id: uuid.UUID, after_id: int) -> list[TraceEvent]:
    return list(TraceEvent.objects.filter(task=task_id, id__gt=after_id).order_by("id")[:EVENT_BATCH_SIZE])


def iterate_event_batches(task_id: uuid.UUID, after_id: int = 0) -> Iterator[list[TraceEvent]]:
    """Yield the events whose id is greater than `after_id`, with one query for each batch."""
    while batch := read_event_batch(task_id, after_id):
        yield batch
        if len(batch) < EVENT_BATCH_SIZE:
            return
        after_id = batch[-1].pk


def format_event_json(event: TraceEvent, *, for_staff: bool = False) -> str:
    data = event.data
    if event.type in ("model_request", "model_skipped") and "reason" in data and not for_staff:
        is_tenant_key = "provider_key" in data
        data = data | {"reason": get_tenant_reason(data["reason"], is_tenant_key=is_tenant_key)}
        if not get_tenant_error(event.data["reason"], data.get("error", ""), is_tenant_key=is_tenant_key):
            data.pop("error", None)
    line = {"id": event.pk, "task_id": str(event.task_id), "at": event.at.isoformat(), "type": event.type, "data": data}
    # ASCII only, because some parsers treat U+2028 and similar characters as line breaks.
    return _encode_line(line)
