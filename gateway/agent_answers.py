"""Follows the task of an `agent/NAME` request, as the events of a response."""

import asyncio
import contextvars
import time
from collections.abc import MutableMapping
from contextlib import suppress
from functools import partial
from uuid import UUID

from agents.deltas.bus import get_reader
from agents.deltas.protocol import TextChunk, build_stream_key
from agents.lifecycle.streams import MAX_STREAM_SECONDS
from agents.lifecycle.transitions import cancel_task
from agents.lifecycle.waiting import run_query, subscribe_to_task
from agents.models import Task
from agents.models.tasks import TaskStatus
from analytics.models.ledger import CallStatus, LlmCall
from common.errors import Conflict
from common.threads import call_and_close_connections
from gateway.errors import FinalError
from gateway.exchange import Answer, ClientRequest
from gateway.responding import KEEP_ALIVE_SECONDS, MODEL_HEADER, Events
from runtime.catalogue.pricing import Usage
from runtime.text.tokens import truncate_tokens
from tenants.audit import Actor

# A draft is shown once it is this old. By then most remarks before a tool call have been withdrawn.
_DRAFT_DELAY_SECONDS = 0.3


class _AppendOnlyText:
    """Converts drafts, which replace each other, to text that only grows. A new draft starts a new paragraph."""

    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._sent_text = ""
        self._draft_id = self._draft_seen_at = 0.0

    def limit_text(self, text: str) -> str:
        return truncate_tokens(text, self._max_tokens) if self._max_tokens else text

    def is_draft_due(self, draft: TextChunk) -> bool:
        if draft.started_at != self._draft_id:
            self._draft_id, self._draft_seen_at = draft.started_at, time.monotonic()
        return time.monotonic() - self._draft_seen_at >= _DRAFT_DELAY_SECONDS

    def take_addition(self, text: str) -> str:
        """Return what to append so that the client's text ends with `text`."""
        sent_text, text = self._sent_text, self.limit_text(text)
        if sent_text.startswith(text):
            return ""
        self._sent_text = text
        return text.removeprefix(sent_text) if text.startswith(sent_text) else f"\n\n{text}"


async def follow_task(
    task: Task, client_request: ClientRequest, headers: MutableMapping[str, str], actor: Actor | None
) -> Events:
    """If the client disconnects first, `actor` cancels the task. With None, it goes on."""
    loop, text = asyncio.get_running_loop(), _AppendOnlyText(client_request.max_output_tokens)
    # JSON with a withdrawn draft before it would not parse.
    is_live = client_request.stream and not task.has_output_schema
    try:
        with (
            subscribe_to_task(task.tenant_id, task.pk, MAX_STREAM_SECONDS) as subscription,
            get_reader().watch_stream(
                build_stream_key(task.tenant_id, task.pk), partial(loop.call_soon_threadsafe, subscription.mark_changed)
            ) as feed,
        ):
            last_event_at = time.monotonic()
            while not (subscription.state.is_final or subscription.state.is_blocked or subscription.is_expired):
                draft = feed.draft if is_live else None
                addition = text.take_addition(draft.text) if draft and text.is_draft_due(draft) else ""
                if addition or time.monotonic() - last_event_at >= KEEP_ALIVE_SECONDS:
                    last_event_at = time.monotonic()
                    yield addition
                await subscription.wait_for_change(_DRAFT_DELAY_SECONDS if draft else KEEP_ALIVE_SECONDS)
    except asyncio.CancelledError, GeneratorExit:
        if actor:
            loop.run_in_executor(None, contextvars.copy_context().run, _cancel_task, actor, task)
        raise
    task, model_id = await run_query(task.tenant_id, _read_task_and_model, task.pk)
    _check_completed(task, is_blocked=subscription.state.is_blocked)
    headers[MODEL_HEADER] = model_id
    if client_request.stream and (addition := text.take_addition(task.result)):
        yield addition
    result = text.limit_text(task.result)
    cached_tokens = task.cache_read_tokens + task.cache_write_tokens
    usage = Usage(
        task.input_tokens - cached_tokens, task.cache_read_tokens, task.cache_write_tokens, 0, task.output_tokens
    )
    yield Answer(result, "stop" if result == task.result else "length", usage, task.tree_cost_usd)


def _read_task_and_model(task_id: UUID) -> tuple[Task, str]:
    calls = LlmCall.objects.filter(task=task_id, status=CallStatus.SUCCEEDED).exclude(phase="embedding")
    return Task.objects.get(pk=task_id), calls.values_list("model", flat=True).order_by("pk").last() or ""


def _check_completed(task: Task, *, is_blocked: bool) -> None:
    if task.status == TaskStatus.COMPLETED:
        return
    if task.is_final:
        status = 429 if task.error_code == "budget_exceeded" else 502
        raise FinalError(f"Task {task.pk} {task.status}: {task.error_message}", code=task.error_code, status=status)
    if is_blocked:
        message = f"Task {task.pk} is waiting for a person's approval, and goes on once it is decided."
        raise FinalError(message, code="approval_required", status=409)
    message = f"Task {task.pk} is still running. Read its result from /api/v1/tasks/{task.pk}."
    raise FinalError(message, code="still_running", status=504)


def _cancel_task(actor: Actor, task: Task) -> None:
    with suppress(Conflict):
        call_and_close_connections(cancel_task, actor, task)
