"""A task's server-sent events with `text_delta` and `text_reset`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from functools import partial
from uuid import UUID

from django.http import HttpResponse, HttpResponseBase

from agents.deltas.bus import get_reader
from agents.deltas.encoder import DeltaEncoder, StreamCursor
from agents.deltas.protocol import build_stream_key
from agents.lifecycle import streams
from agents.lifecycle.trajectory import EVENT_BATCH_SIZE, iterate_event_batches, read_event_batch
from agents.lifecycle.waiting import run_query, subscribe_to_task
from agents.models import Task, TraceEvent
from common.errors import InvalidField


def stream_events_with_deltas(task: Task, last_event_id: str) -> HttpResponseBase:
    """Respond with the events and text of `task` that follow `last_event_id`, until the task is final."""
    if (cursor := StreamCursor.parse(last_event_id)) is None:
        raise InvalidField("Last-Event-ID", "Must be the id of an event.")
    if not task.is_final:
        return streams.build_stream_response(_follow_task(task.tenant_id, task.pk, DeltaEncoder(cursor)))
    has_result = cursor == StreamCursor(cursor.event_id).add_text(task.result)
    if has_result and not task.trace.filter(id__gt=cursor.event_id).exists():
        return HttpResponse(status=204)
    return streams.build_stream_response(_replay_task(task.pk, DeltaEncoder(cursor, task.result)))


def _replay_task(task_id: UUID, encoder: DeltaEncoder) -> Iterator[str]:
    yield streams.RETRY_FIELD
    for batch in iterate_event_batches(task_id, encoder.cursor.event_id):
        yield "".join(encoder.encode_events(batch))
    # Retention may have deleted the `finished` event.
    yield from encoder.encode_result()


async def _follow_task(tenant_id: UUID, task_id: UUID, encoder: DeltaEncoder) -> AsyncIterator[str]:
    call_on_loop = asyncio.get_running_loop().call_soon_threadsafe
    with (
        subscribe_to_task(tenant_id, task_id, streams.MAX_STREAM_SECONDS) as subscription,
        get_reader().watch_stream(
            build_stream_key(tenant_id, task_id), partial(call_on_loop, subscription.mark_changed)
        ) as feed,
    ):
        yield streams.RETRY_FIELD
        has_full_batch, last_feed_version = True, None
        while True:
            state, draft = subscription.state, feed.draft
            # A new draft must follow the events that were stored before it, and a claim ends with new events.
            feed_version = feed.close_count, draft and draft.started_at
            has_new_events = has_full_batch or state.is_final or state.last_event_id > encoder.cursor.event_id
            if has_new_events or feed_version != last_feed_version:
                batch, encoder.result = await run_query(
                    tenant_id, _read_events_and_result, task_id, encoder.cursor.event_id, state.is_final
                )
                has_full_batch, last_feed_version = len(batch) == EVENT_BATCH_SIZE, feed_version
                if batch:
                    yield "".join(encoder.encode_events(batch, draft))
                # An idle stream must not keep its last batch in memory.
                del batch
            if has_full_batch and (state.is_final or encoder.result is None):
                continue
            is_final = encoder.result is not None
            if text_events := "".join(encoder.encode_result() if is_final else encoder.encode_draft(draft)):
                yield text_events
            if is_final or subscription.is_expired:
                return
            if not await subscription.wait_for_change(streams.HEARTBEAT_SECONDS):
                yield streams.HEARTBEAT


def _read_events_and_result(task_id: UUID, after_id: int, is_final: bool) -> tuple[list[TraceEvent], str | None]:
    """Return the next batch of events, and the task's result if `is_final` or if the batch shows that it is."""
    batch = read_event_batch(task_id, after_id)
    if not (is_final or any(event.type == "finished" for event in batch)):
        return batch, None
    return batch, Task.objects.filter(pk=task_id).values_list("result", flat=True).first() or ""
