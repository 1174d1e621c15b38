"""The HTTP+SSE transport of protocol version 2024-11-05: one GET stream for replies, and a POST for each message.

The SDK's transport logs URLs, and leaves a request unanswered when its POST fails.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from anyio.abc import ObjectSendStream
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage
from mcp_types import CONNECTION_CLOSED, INTERNAL_ERROR, JSONRPCRequest, jsonrpc_message_adapter

from runtime.security.ssrf import SsrfGuard
from runtime.tools.mcp.config import MAX_MESSAGE_BYTES, HttpTransport
from runtime.tools.mcp.streamable_http import HttpOutcome, build_http_client, current_http_outcome
from runtime.tools.mcp.streams import MessageStreams

_ENDPOINT_TIMEOUT_SECONDS = 10
_MAX_REDIRECT_COUNT = 3

_Events = AsyncGenerator[httpx2.ServerSentEvent]


class NotAnSseServer(Exception):
    """The URL did not answer a GET with an `endpoint` event."""


@asynccontextmanager
async def open_sse_streams(
    transport: HttpTransport, ssrf_guard: SsrfGuard, on_end: Callable[[str], None]
) -> AsyncIterator[MessageStreams]:
    """`on_end` receives the cause when the event stream ends."""
    async with build_http_client(transport, ssrf_guard) as client:
        response = await _send_request(client, "GET", transport.url, headers={"Accept": "text/event-stream"})
        events = cast(_Events, aiter(httpx2.EventSource(response, MAX_MESSAGE_BYTES)))
        async with aclosing(response), aclosing(events):
            writer = _SseMessageWriter(client, await _read_endpoint(response, events))
            to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
            async with to_client, incoming, anyio.create_task_group() as tasks:
                tasks.start_soon(_forward_messages, events, to_client, on_end)
                yield incoming, writer
                tasks.cancel_scope.cancel()


def _is_same_origin(first: httpx2.URL, second: httpx2.URL) -> bool:
    return (first.scheme, first.netloc) == (second.scheme, second.netloc)


async def _send_request(
    client: httpx2.AsyncClient, method: str, url: httpx2.URL | str, **options: Any
) -> httpx2.Response:
    """Follow only redirects that keep the method and the origin, because the headers hold credentials."""
    request = client.build_request(method, url, **options)
    response = await client.send(request, stream=True)
    for _ in range(_MAX_REDIRECT_COUNT):
        redirect = response.next_request
        if not (redirect and redirect.method == method and _is_same_origin(redirect.url, request.url)):
            break
        await response.aclose()
        response = await client.send(redirect, stream=True)
    return response


async def _read_endpoint(response: httpx2.Response, events: _Events) -> httpx2.URL:
    if response.is_success:
        with anyio.move_on_after(_ENDPOINT_TIMEOUT_SECONDS), suppress(httpx2.SSEError):
            async for event in events:
                if event.event == "endpoint":
                    if not _is_same_origin(endpoint := response.url.join(event.data), response.url):
                        raise MCPError(INTERNAL_ERROR, "its SSE endpoint is at another origin")
                    return endpoint
    raise NotAnSseServer


async def _forward_messages(
    events: _Events, messages: ObjectSendStream[SessionMessage | Exception], on_end: Callable[[str], None]
) -> None:
    cause = "its event stream ended"
    async with messages:
        try:
            async for event in events:
                # Keep-alive events hold no JSON-RPC message.
                with suppress(ValueError):
                    await messages.send(
                        SessionMessage(jsonrpc_message_adapter.validate_json(event.data, by_name=False))
                    )
        except httpx2.SSEError:
            cause = f"it sent a message of more than {MAX_MESSAGE_BYTES:,} bytes"
        except httpx2.HTTPError, anyio.BrokenResourceError:
            pass
        on_end(cause)


class _SseMessageWriter(ObjectSendStream[SessionMessage]):
    """Posts from the caller's task, so an HTTP failure is raised by the request that caused it."""

    def __init__(self, client: httpx2.AsyncClient, endpoint: httpx2.URL) -> None:
        self._client = client
        self._endpoint = endpoint

    async def send(self, item: SessionMessage) -> None:
        if isinstance(item.message, JSONRPCRequest):
            await self._post_message(item)
            return
        # Nothing waits for a notification or a response, and its status says nothing about the current request.
        with suppress(MCPError), current_http_outcome.set(HttpOutcome()):
            await self._post_message(item)

    async def _post_message(self, item: SessionMessage) -> None:
        body = item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
        try:
            response = await _send_request(self._client, "POST", self._endpoint, json=body)
            await response.aread()
        except httpx2.HTTPError as error:
            raise ConnectionClosedError(CONNECTION_CLOSED, "The HTTP request failed") from error
        if not response.is_success:
            raise MCPError(INTERNAL_ERROR, response.reason_phrase)

    async def aclose(self) -> None:
        """`open_sse_streams` closes the HTTP client."""
