"""The SDK's streamable HTTP transport, with the SSRF guard and a message size limit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from runtime.security.ssrf import SsrfGuard
from runtime.tools.mcp.config import MAX_MESSAGE_BYTES, HttpTransport


@dataclass
class HttpOutcome:
    """The HTTP status or transport error of one request.

    The SDK reports a 401 and a 502 alike, but only the 401 proves that the call did not run.
    """

    status: int = 0
    error: str = ""


# The SDK sends each request in the context of the task that made it.
current_http_outcome: ContextVar[HttpOutcome] = ContextVar("current_http_outcome")


def build_http_client(transport: HttpTransport, ssrf_guard: SsrfGuard) -> httpx2.AsyncClient:
    # Each operation has a deadline of its own, so reads need none.
    return ssrf_guard.create_async_client(
        headers={**transport.headers, "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(10, read=None),
        event_hooks={"response": [_inspect_response]},
    )


@asynccontextmanager
async def open_http_streams(transport: HttpTransport, ssrf_guard: SsrfGuard) -> AsyncIterator[tuple[Any, Any]]:
    """Yield the read and write streams, whose types the SDK does not export."""
    client = build_http_client(transport, ssrf_guard)
    # One request's failure must not cut off other tasks' calls on the same connection.
    streams = streamable_http_client(
        transport.url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
    )
    async with client, streams as pair:
        yield pair


async def _inspect_response(response: httpx2.Response) -> None:
    http_outcome = HttpOutcome()
    if response.request.method == "POST":
        http_outcome = current_http_outcome.get(http_outcome)
        # A later POST in the same context, such as a cancellation notification, must not overwrite the status.
        if not http_outcome.status or http_outcome.status >= 300:
            http_outcome.status = response.status_code
    if response.headers.get("content-encoding", "identity") != "identity":
        http_outcome.error = "it compressed its answer unasked"
        raise httpx2.ReadError(http_outcome.error)
    # A GET stream carries many messages, and its parser limits the size of each.
    if response.request.method != "GET" or not response.is_success:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _SizeLimitedStream(response.stream, http_outcome)


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, http_outcome: HttpOutcome) -> None:
        self._stream = stream
        self._http_outcome = http_outcome

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_MESSAGE_BYTES:
                self._http_outcome.error = f"it sent a message of more than {MAX_MESSAGE_BYTES:,} bytes"
                raise httpx2.ReadError(self._http_outcome.error)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
