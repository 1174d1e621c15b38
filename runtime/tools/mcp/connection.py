"""One live connection to an MCP server. Everything here runs on the pool's event loop."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client, InputRequiredRoundsExceededError
from mcp.client import Transport
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types import CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR, Implementation

from runtime.security.ssrf import SsrfGuard, describe_failure
from runtime.tools.base import OutcomeUnknown, ToolError
from runtime.tools.mcp.calling import InputRequested, call_tool, preserve_call_result
from runtime.tools.mcp.changes import ToolChangeTracker
from runtime.tools.mcp.config import HttpTransport, ServerConfig, SessionExpired, StdioTransport
from runtime.tools.mcp.paging import preserve_tool_entries, read_tool_pages
from runtime.tools.mcp.sse import NotAnSseServer, open_sse_streams
from runtime.tools.mcp.stdio import open_stdio_streams
from runtime.tools.mcp.streamable_http import HttpOutcome, current_http_outcome, open_http_streams

_CLOSE_TIMEOUT_SECONDS = 3
_SESSION_PROBE_TIMEOUT_SECONDS = 5
# These say nothing about the session or the transport.
_TRANSIENT_STATUSES = (408, 429)
# After this many consecutive call timeouts the server is considered hung, and the connection is replaced.
_MAX_CONSECUTIVE_TIMEOUTS = 3
# The SDK synthesises errors with these codes when a response is missing or unreadable.
_NO_RESPONSE_CODES = (CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR)


class McpConnection:
    """Starts connecting on construction. After `drain` it accepts no request, and closes when the active ones end."""

    def __init__(
        self, config: ServerConfig, ssrf_guard: SsrfGuard, connect_timeout_seconds: float, idle_timeout_seconds: float
    ) -> None:
        self.config = config
        self.last_used_at = time.monotonic()
        self.active_request_count = 0
        # Callers that wait for the handshake.
        self.waiter_count = 0
        self.changes = ToolChangeTracker()
        self.drain_reason = ""
        # Set when the server could not be reached at all.
        self.connect_error = ""
        self.failed_at = 0.0
        self._client: Client | None = None
        self._consecutive_timeout_count = 0
        self._handshake_finished = asyncio.Event()
        self._closing = asyncio.Event()
        self._cancel_scope = anyio.CancelScope(deadline=anyio.current_time() + connect_timeout_seconds)
        self.task = asyncio.create_task(self._run_client(ssrf_guard, idle_timeout_seconds))

    @property
    def is_open(self) -> bool:
        return self._client is not None and not self.drain_reason

    async def wait_until_open(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the handshake. Raise `ServerUnavailable` unless the connection is open."""
        self.waiter_count += 1
        try:
            with anyio.move_on_after(timeout_seconds):
                await self._handshake_finished.wait()
        finally:
            self.waiter_count -= 1
        if not self.is_open:
            raise self.config.build_unavailable_error(self.connect_error or self.drain_reason or "it is still starting")

    def drain(self, cause: str) -> None:
        """Stop accepting requests because of `cause`, and close once no request is active."""
        self.drain_reason = self.drain_reason or cause
        if not self.active_request_count:
            self._closing.set()

    def close(self) -> None:
        """Close immediately, even during a call or the handshake."""
        self.drain("it was disconnected")
        self._closing.set()
        if self._client is None:
            self._cancel_scope.cancel()

    async def list_tools(self, timeout_seconds: float) -> tuple[list[dict[str, Any]], str]:
        """Return the server's raw tool entries, and the reason if the list may be incomplete."""
        tools: list[dict[str, Any]] = []
        with self._track_request() as (client, http_outcome):
            # Cleared first, so that a notification during the listing is kept.
            had_changes, self.changes.has_changes = self.changes.has_changes, False
            try:
                with anyio.fail_after(timeout_seconds):
                    return tools, await read_tool_pages(client, tools)
            except Exception as error:
                self.changes.has_changes |= had_changes
                await self._handle_request_error(client, error, http_outcome)
                if not tools:
                    raise self.config.build_unavailable_error(
                        f"listing its tools failed: {self._describe_error(error, http_outcome)}"
                    ) from None
                return tools, self.config.redact_text(
                    f"A later page failed: {self._describe_error(error, http_outcome)}.", 500
                )

    async def call_tool(
        self, name: str, arguments: dict[str, Any], timeout_seconds: float, user: str
    ) -> dict[str, Any]:
        with self._track_request() as (client, http_outcome):
            try:
                with anyio.fail_after(timeout_seconds):
                    result = await call_tool(client, name, arguments, user)
            except Exception as error:
                await self._handle_request_error(client, error, http_outcome)
                raise self._build_call_error(error, http_outcome) from None
        self._consecutive_timeout_count = 0
        return result

    @contextmanager
    def _track_request(self) -> Iterator[tuple[Client, HttpOutcome]]:
        if self._client is None or self.drain_reason:
            raise self.config.build_unavailable_error(self.drain_reason)
        self.active_request_count += 1
        current_http_outcome.set(http_outcome := HttpOutcome())
        try:
            yield self._client, http_outcome
        finally:
            self.active_request_count -= 1
            self.last_used_at = time.monotonic()
            if self.drain_reason:
                self.drain(self.drain_reason)

    async def _run_client(self, ssrf_guard: SsrfGuard, idle_timeout_seconds: float) -> None:
        """Open the client and keep it open until closed. One task must both enter and exit the SDK's contexts."""
        current_http_outcome.set(http_outcome := HttpOutcome())
        try:
            with self._cancel_scope:
                async with self._open_client(ssrf_guard, http_outcome) as client, anyio.create_task_group() as tasks:
                    await self.changes.start_tracking(client, tasks)
                    self._client, self._cancel_scope.deadline = client, float("inf")
                    self._handshake_finished.set()
                    await self._wait_until_closing(idle_timeout_seconds)
                    self._cancel_scope.deadline = anyio.current_time() + _CLOSE_TIMEOUT_SECONDS
                    tasks.cancel_scope.cancel()
            if not self.drain_reason:
                self._record_connect_error("it did not complete the handshake in time")
        except Exception as error:
            if self._client is None:
                self._record_connect_error(self._describe_error(error, http_outcome))
        finally:
            self.drain("the connection was lost")
            self._handshake_finished.set()

    @asynccontextmanager
    async def _open_client(self, ssrf_guard: SsrfGuard, http_outcome: HttpOutcome) -> AsyncIterator[Client]:
        transport = self.config.transport
        async with AsyncExitStack() as stack:
            if isinstance(transport, StdioTransport):
                streams = open_stdio_streams(self.config, transport, self.drain)
                client = await stack.enter_async_context(self._build_client(streams))
            else:
                ssrf_guard = ssrf_guard.with_allowed_url(transport.url) if self.config.trusted else ssrf_guard
                client = await self._enter_http_client(stack, transport, ssrf_guard, http_outcome)
            yield client

    async def _enter_http_client(
        self, stack: AsyncExitStack, transport: HttpTransport, ssrf_guard: SsrfGuard, http_outcome: HttpOutcome
    ) -> Client:
        """Connect over streamable HTTP, or over SSE if the server rejects the handshake's POST, as the specification
        says.
        """
        try:
            return await stack.enter_async_context(self._build_client(open_http_streams(transport, ssrf_guard)))
        except Exception:
            if not 400 <= http_outcome.status < 500 or http_outcome.status in (401, *_TRANSIENT_STATUSES):
                raise
            rejection_status, http_outcome.status = http_outcome.status, 0
            with suppress(NotAnSseServer):
                streams = open_sse_streams(transport, ssrf_guard, self.drain)
                return await stack.enter_async_context(self._build_client(streams, mode="legacy"))
            http_outcome.status = rejection_status
            raise

    def _build_client(self, streams: Transport, mode: str = "auto") -> Client:
        # A result that violates its declared schema is still the result of a call that has run.
        return Client(
            streams,
            cache=None,
            mode=mode,
            middleware=[preserve_tool_entries, preserve_call_result],
            message_handler=self.changes.handle_message,
            validate_tool_results=False,
            client_info=Implementation(name="kernova", version="1"),
        )

    async def _wait_until_closing(self, idle_timeout_seconds: float) -> None:
        self.last_used_at = time.monotonic()
        while not self._closing.is_set():
            remaining_seconds = (
                idle_timeout_seconds
                if self.active_request_count
                else self.last_used_at + idle_timeout_seconds - time.monotonic()
            )
            if remaining_seconds <= 0:
                self.drain("it was idle")
            with anyio.move_on_after(remaining_seconds):
                await self._closing.wait()

    def _record_connect_error(self, cause: str) -> None:
        self.connect_error, self.failed_at = cause, time.monotonic()
        self.drain(cause)

    async def _handle_request_error(self, client: Client, error: Exception, http_outcome: HttpOutcome) -> None:
        """Update the connection's state after `error`. Raise `SessionExpired` if the request can safely be resent."""
        is_session_unknown = isinstance(error, SessionNotFoundError)
        if is_session_unknown or (probe_error := await self._probe_session(client, http_outcome.status)):
            self.drain(f"it rejected the session with HTTP {http_outcome.status}")
            # Unless the call itself was rejected for its session, it may have run, so only later calls use a new
            # session.
            if http_outcome.status < 500 and (
                is_session_unknown or http_outcome.status == 404 or _is_same_session_error(error, probe_error)
            ):
                raise SessionExpired(self.config.name, self.drain_reason) from None
        if _was_never_sent(error, http_outcome):
            self._record_connect_error(self._describe_error(error, http_outcome))
        elif isinstance(error, TimeoutError):
            self._consecutive_timeout_count += 1
            if self._consecutive_timeout_count >= _MAX_CONSECUTIVE_TIMEOUTS:
                self.drain("it stopped answering")

    async def _probe_session(self, client: Client, status: int) -> Exception | None:
        """Return the error of a `tools/list` request if it also gets `status`, or None.

        Many servers answer an unknown session with 400, not 404.
        """
        if status < 400 or status in _TRANSIENT_STATUSES:
            return None
        with current_http_outcome.set(probe := HttpOutcome()), anyio.move_on_after(_SESSION_PROBE_TIMEOUT_SECONDS):
            try:
                await client.list_tools()
            except Exception as error:
                return error if probe.status == status else None
        return None

    def _build_call_error(self, error: Exception, http_outcome: HttpOutcome) -> ToolError:
        if isinstance(error, InputRequested):
            cause = self.config.redact_text(str(error), 1000)
            return ToolError(f"The MCP server '{self.config.name}' asked for input that Kernova cannot give: {cause}")
        cause = self.config.redact_text(self._describe_error(error, http_outcome), 1000)
        if _was_never_sent(error, http_outcome):
            return self.config.build_unavailable_error(cause)
        has_response = (
            isinstance(error, MCPError) and error.code not in _NO_RESPONSE_CODES and http_outcome.status < 300
        )
        if has_response or (400 <= http_outcome.status < 500 and http_outcome.status != 408):
            return ToolError(f"The MCP server '{self.config.name}' refused the call: {cause}.")
        return OutcomeUnknown(f"The call to the MCP server '{self.config.name}' may or may not have run: {cause}.")

    def _describe_error(self, error: BaseException, http_outcome: HttpOutcome) -> str:
        """Describe `error` from selected fields, because a library's message may quote the URL or a header."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if http_outcome.error:
            return http_outcome.error
        if isinstance(error, TimeoutError):
            return "it did not answer in time"
        if isinstance(network_error := error.__cause__ or error, httpx2.HTTPError):
            return describe_failure(network_error)
        if isinstance(error, ConnectionClosedError):
            return self.drain_reason or "the connection closed"
        if isinstance(error, MCPError):
            return f"HTTP {http_outcome.status}, {error.message}" if http_outcome.status >= 300 else error.message
        if isinstance(error, InputRequiredRoundsExceededError):
            return f"it was still incomplete after {error.max_rounds} retries"
        if isinstance(error, OSError):
            return f"it could not be started ({error.strerror})"
        return f"it does not follow the protocol ({type(error).__name__})"


def _is_same_session_error(error: Exception, probe_error: Exception | None) -> bool:
    return str(error) == str(probe_error) and bool(re.search("session|not initiali[sz]ed", str(error), re.IGNORECASE))


def _was_never_sent(error: Exception, http_outcome: HttpOutcome) -> bool:
    # A status means that the request arrived, and that the failure was in resuming its response stream.
    connect_errors = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout
    return not http_outcome.status and isinstance(error.__cause__, connect_errors)
