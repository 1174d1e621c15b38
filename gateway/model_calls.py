"""One model call under an agent's routing policy, as the events of a response."""

import asyncio
import threading
import time
import uuid
from collections import deque
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import replace

from agents.lifecycle.waiting import shutdown_requested
from common.errors import ApiError
from gateway.call_threads import start_call
from gateway.errors import FinalError
from gateway.exchange import Answer, ClientRequest, Finish
from gateway.failures import build_failure_error
from gateway.model_requests import add_cache_settings, build_chain, build_prompt_request
from gateway.reasoning_state import seal_state
from gateway.responding import KEEP_ALIVE_SECONDS, MODEL_HEADER, Events
from gateway.routing_context import RoutingContext
from runtime.billing.attempts import Completion
from runtime.fallback.candidates import Candidate
from runtime.messages import ToolCall
from runtime.providers import has_reasoning_state
from runtime.providers.failures import FailureReason
from runtime.requests import Reply
from runtime.router import Terms

# Less than the web server's shutdown timeout, after which the client would get no error in its protocol.
SHUTDOWN_GRACE_SECONDS = 22


class _TextRelay:
    """A `TextListener` that passes text from the call's thread to the event loop. No client can take text back."""

    def __init__(self, cancellation: threading.Event) -> None:
        self.wakeup = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._cancellation = cancellation
        self._chunks: deque[str] = deque()
        self._is_wakeup_scheduled = False

    def write_text(self, text: str) -> None:
        if self._cancellation.is_set():
            return
        self._chunks.append(text)
        if not self._is_wakeup_scheduled:
            self._is_wakeup_scheduled = True
            self._loop.call_soon_threadsafe(self.wakeup.set)

    def reset_text(self) -> None:
        """The attempt whose text has gone out has failed, so no other model may be tried."""
        self._cancellation.set()

    def take_text(self) -> str:
        self.wakeup.clear()
        self._is_wakeup_scheduled = False
        return "".join([self._chunks.popleft() for _ in range(len(self._chunks))])


class ModelCall:
    """Construct it on a view's thread, since it reads the database. It adds the model's id to `headers`."""

    def __init__(
        self, client_request: ClientRequest, context: RoutingContext, headers: MutableMapping[str, str], body_bytes: int
    ) -> None:
        request = build_prompt_request(client_request, context)
        self._chain = build_chain(request, context)
        self._request = add_cache_settings(request, client_request, context, self._chain)
        self._client_request, self._context = client_request, context
        self._headers, self._body_bytes = headers, body_bytes
        self._cancellation = threading.Event()
        self._model_id = ""

    async def iterate_events(self) -> Events:
        """Closing the generator stops the provider's request. Its thread still settles the attempt."""
        relay = _TextRelay(self._cancellation)
        future = start_call(self._context.scope.tenant_id, self._body_bytes, lambda: self._fetch_answer(relay))
        future.add_done_callback(lambda _: relay.wakeup.set())
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_compute_wait_seconds()):
                        await relay.wakeup.wait()
                is_timeout, is_done = not relay.wakeup.is_set(), future.done()
                if text := relay.take_text():
                    self._headers[MODEL_HEADER] = self._model_id
                if text or is_timeout:
                    yield text
                if is_done:
                    break
        finally:
            self._cancellation.set()
            future.cancel()
        answer = future.result()
        self._headers[MODEL_HEADER] = self._model_id
        yield answer

    def _fetch_answer(self, relay: _TextRelay) -> Answer:
        terms: Terms = self._context.build_terms(self._cancellation)
        listener = relay if self._client_request.stream else None
        terms = replace(terms, text_listener=listener, report_send=self._record_model)
        completion = self._context.router.complete(self._request, self._chain, terms)
        if completion.reply is None:
            return _convert_refusal(completion)
        if self._cancellation.is_set():
            raise FinalError(
                "The model's reply differs from the text that it streamed.", code="provider_error", status=502
            )
        return self._convert_reply(completion.reply, completion)

    def _record_model(self, candidate: Candidate) -> None:
        self._model_id = candidate.model.id

    def _convert_reply(self, reply: Reply, completion: Completion) -> Answer:
        message, attempt = reply.message, completion.attempts[-1]
        finish: Finish = "length" if not reply.complete else "tool_calls" if message.calls else "stop"
        returns_state = (message.calls or self._client_request.expects_reasoning_state) and has_reasoning_state(message)
        return Answer(
            message.text,
            finish,
            attempt.usage,
            completion.cost,
            _assign_call_ids(message.calls),
            seal_state(self._context.scope.tenant_id, message, reply.usage) if returns_state else "",
            reply.stop_sequence,
        )


def _compute_wait_seconds() -> float:
    """Return how long to wait for text. Raises `ApiError` once a shutdown's grace period has ended."""
    if not shutdown_requested.is_set():
        return KEEP_ALIVE_SECONDS
    remaining_seconds = shutdown_requested.set_at + SHUTDOWN_GRACE_SECONDS - time.monotonic()
    if remaining_seconds <= 0:
        raise ApiError("The server is shutting down. Send the request again.", code="shutting_down", status=503)
    return min(remaining_seconds, KEEP_ALIVE_SECONDS)


def _convert_refusal(completion: Completion) -> Answer:
    """Return the ordinary reply that each protocol has for a model's refusal. Raise any other failure."""
    sent_attempts = [
        attempt
        for attempt in completion.attempts
        if isinstance(attempt.reason, FailureReason) and attempt.reason is not FailureReason.CANCELLED
    ]
    if sent_attempts and sent_attempts[-1].reason is FailureReason.CONTENT_FILTER:
        return Answer("", "refusal", sent_attempts[-1].usage, completion.cost)
    raise build_failure_error(completion)


def _assign_call_ids(calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Replace the ids if a server has omitted or repeated one, because clients match results to calls by id."""
    if len({call.id for call in calls} - {""}) == len(calls):
        return calls
    return tuple(replace(call, id=uuid.uuid4().hex[:9]) for call in calls)
