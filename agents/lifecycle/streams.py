"""A trajectory over HTTP: as a JSON Lines file, and live as server-sent events."""

from collections.abc import AsyncIterator, Iterable
from itertools import chain
from uuid import UUID

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse

from agents.lifecycle.trajectory import EVENT_BATCH_SIZE, format_event_json, iterate_event_batches, read_event_batch
from agents.lifecycle.waiting import run_query, subscribe_to_task
from agents.models import Task, TraceEvent

JSON_LINES = "application/x-ndjson"
EVENT_STREAM = "text/event-stream"
# The client then reconnects, so its API key is checked again.
MAX_STREAM_SECONDS = 3_600
# Keeps an idle stream within the read timeouts of clients and proxies.
HEARTBEAT_SECONDS = 3
HEARTBEAT = ": waiting\n\n"
RETRY_FIELD = "retry: 2000\n\n"


def export_trajectory(task: Task, *, for_staff: bool = False) -> StreamingHttpResponse:
    chunks = (
        "".join(f"{format_event_json(event, for_staff=for_staff)}\n" for event in batch)
        for batch in iterate_event_batches(task.pk)
    )
    headers = {"Content-Disposition": f'attachment; filename="{task.pk}.jsonl"'}
    return StreamingHttpResponse(chunks, content_type=JSON_LINES, headers=headers)


def stream_events(task: Task, last_event_id: int) -> HttpResponseBase:
    """Respond with the events of `task` that follow `last_event_id`, until the task is final."""
    content: Iterable[str] | AsyncIterator[str]
    if not task.is_final:
        content = _follow_task(task.tenant_id, task.pk, last_event_id)
    elif task.trace.filter(id__gt=last_event_id).exists():
        content = chain([RETRY_FIELD], map(_format_events, iterate_event_batches(task.pk, last_event_id)))
    else:
        # An EventSource does not reconnect after status 204.
        return HttpResponse(status=204)
    return build_stream_response(content)


def build_stream_response(content: Iterable[str] | AsyncIterator[str | bytes]) -> StreamingHttpResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(content, content_type=EVENT_STREAM, headers=headers)


async def _follow_task(tenant_id: UUID, task_id: UUID, last_event_id: int) -> AsyncIterator[str]:
    """Yield the task's events as they occur.

    If no stream slot is free, yield the stored events and end, so that the client's reconnects become polling.
    """
    with subscribe_to_task(tenant_id, task_id, MAX_STREAM_SECONDS) as subscription:
        yield RETRY_FIELD
        has_full_batch = True
        while True:
            # Copied before the read: the final status commits together with the last event.
            state = subscription.state
            if has_full_batch or state.last_event_id > last_event_id:
                batch = await run_query(tenant_id, read_event_batch, task_id, last_event_id)
                has_full_batch = len(batch) == EVENT_BATCH_SIZE
                if batch:
                    last_event_id = batch[-1].pk
                    yield _format_events(batch)
                    # An idle stream must not keep its last batch in memory.
                    del batch
                    continue
            if state.is_final or subscription.is_expired:
                return
            if not await subscription.wait_for_change(HEARTBEAT_SECONDS):
                yield HEARTBEAT


def _format_events(events: list[TraceEvent]) -> str:
    return "".join(format_server_sent_event(event.pk, event.type, format_event_json(event)) for event in events)


def format_server_sent_event(event_id: object, event_type: str, data: str) -> str:
    return f"id: {event_id}\nevent: {event_type}\ndata: {data}\n\n"
