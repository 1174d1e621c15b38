"""Connections to MCP servers, shared by the threads of one process and kept between tasks."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any

from runtime.security.ssrf import SsrfGuard
from runtime.text.strings import clean_json
from runtime.tools.availability import ALWAYS, Unavailable
from runtime.tools.base import OutcomeUnknown, Tool, ToolContext, ToolError
from runtime.tools.event_loops import get_event_loop
from runtime.tools.mcp.config import ServerConfig, ServerUnavailable, SessionExpired
from runtime.tools.mcp.listing import ListedTool, ToolListing
from runtime.tools.mcp.results import find_wrapper_key, format_tool_result
lazy from runtime.tools.mcp.connection import McpConnection  # The SDK takes most of a second to import.

# Operations enforce their own deadlines. This is the extra time that they get to clean up.
_GRACE_PERIOD_SECONDS = 10
_SCHEMA_CHECK_TIMEOUT_SECONDS = 15


def _run_coroutine[T](coroutine: Coroutine[Any, Any, T], timeout_seconds: float, timeout_error: Exception) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, get_event_loop("mcp"))
    try:
        return future.result(timeout_seconds + _GRACE_PERIOD_SECONDS)
    except TimeoutError:
        future.cancel()
        raise timeout_error from None


class McpPool:
    """A thread-safe connection pool. Its state changes only on the event loop, so it needs no lock.

    Above `max_connections`, idle connections are closed. Only `max_tenant_connections` rejects a new connection.
    """

    def __init__(
        self,
        ssrf_guard: SsrfGuard | None = None,
        *,
        connect_timeout_seconds: float = 30,
        idle_timeout_seconds: float = 600,
        cooldown_seconds: float = 30,
        max_connections: int = 100,
        max_tenant_connections: int = 32,
    ) -> None:
        self._ssrf_guard = ssrf_guard or SsrfGuard()
        self._connect_timeout_seconds = connect_timeout_seconds
        self._idle_timeout_seconds = idle_timeout_seconds
        self._cooldown_seconds = cooldown_seconds
        self._max_connections = max_connections
        self._max_tenant_connections = max_tenant_connections
        self._connections_by_pid: dict[int, list[McpConnection]] = {}

    def connect(self, config: ServerConfig, timeout_seconds: float = 60) -> ToolListing:
        """Connect, even to a server in cooldown, and list its tools. Raises `ServerUnavailable`."""
        coroutine = self._run_with_connection(
            config,
            timeout_seconds,
            lambda connection, remaining_seconds: connection.list_tools(remaining_seconds),
            ignore_cooldown=True,
        )
        entries, partial_reason = _run_coroutine(
            coroutine, timeout_seconds, config.build_unavailable_error("it did not answer in time")
        )
        return ToolListing.from_wire(entries, partial_reason, deadline=time.monotonic() + _SCHEMA_CHECK_TIMEOUT_SECONDS)

    def find_unreachable(self, timeouts: Iterable[tuple[ServerConfig, float]]) -> dict[str, ServerUnavailable]:
        """Connect to each server concurrently, within its timeout, and return the errors by server id.

        It starts no thread. A server that failed within `cooldown_seconds` is reported immediately.
        """
        pending = []
        for config, timeout_seconds in timeouts:
            if (connection := self._find_latest_connection(config)) and connection.is_open:
                connection.last_used_at = time.monotonic()
            else:
                future = asyncio.run_coroutine_threadsafe(
                    self._open_connection(config, timeout_seconds), get_event_loop("mcp")
                )
                pending.append((config, future, time.monotonic() + timeout_seconds + _GRACE_PERIOD_SECONDS))
        errors = {}
        for config, future, deadline in pending:
            try:
                future.result(deadline - time.monotonic())
            except ServerUnavailable as error:
                errors[config.server_id] = error
            except TimeoutError:
                future.cancel()
                errors[config.server_id] = config.build_unavailable_error("it did not answer in time")
        return errors

    def get_changed_servers(self, tenant_id: str) -> list[ServerConfig]:
        """Return the tenant's connected servers whose tools may have changed since `connect` last listed them."""
        changed = (
            connection.config
            for connection in self._connections
            if connection.changes.has_changes and connection.is_open
        )
        return [config for config in changed if config.tenant_id == tenant_id]

    def call_tool(
        self,
        config: ServerConfig,
        name: str,
        arguments: dict[str, Any],
        timeout_seconds: float = 60,
        user: str = "",
    ) -> str:
        """Call the tool with the unprefixed `name`, connecting first if necessary. `user` is sent in `_meta`.

        Raises `OutcomeUnknown` if the call may have run, and another `ToolError` if it failed or was not sent.
        """
        return format_tool_result(self._fetch_result(config, name, arguments, timeout_seconds, user))

    def _fetch_result(
        self, config: ServerConfig, name: str, arguments: dict[str, Any], timeout_seconds: float, user: str
    ) -> Mapping[str, Any]:
        arguments = clean_json(arguments)
        coroutine = self._run_with_connection(
            config,
            timeout_seconds,
            lambda connection, remaining_seconds: connection.call_tool(name, arguments, remaining_seconds, user),
        )
        result = _run_coroutine(
            coroutine, timeout_seconds, OutcomeUnknown(f"The MCP server '{config.name}' did not answer in time.")
        )
        if result.get("isError"):
            raise ToolError(config.redact_text(format_tool_result(result)) or "The tool failed and gave no reason.")
        return result

    def build_tools(self, config: ServerConfig, listing: ToolListing) -> list[Tool]:
        """Build a `Tool` for each entry of `listing`, without contacting the server."""
        return [
            Tool(
                name=config.tool_prefix + listed.name,
                unprefixed_name=listed.name,
                description=listed.description,
                parameters=listed.parameters,
                run=partial(self._run_tool, config, listed),
                effect=listed.effect,
                availability=Unavailable("tool-unusable", listed.problem) if listed.problem else ALWAYS,
                result_schema=listed.result_schema,
            )
            for listed in listing.tools
        ]

    def disconnect(self, config: ServerConfig) -> None:
        """Close this process's connections to the server, whatever their settings, and wait for them to end."""
        self._close_connections(
            [connection for connection in self._connections if connection.config.key[:2] == config.key[:2]]
        )

    def close(self) -> None:
        self._close_connections(self._connections)

    @property
    def _connections(self) -> list[McpConnection]:
        return self._connections_by_pid.get(os.getpid(), [])

    def _find_latest_connection(self, config: ServerConfig) -> McpConnection | None:
        return next(
            (connection for connection in reversed(self._connections) if connection.config.key == config.key), None
        )

    def _run_tool(
        self, config: ServerConfig, listed: ListedTool, arguments: dict[str, Any], context: ToolContext
    ) -> Any:
        result = self._fetch_result(config, listed.name, arguments, context.timeout_seconds, context.user)
        structured = result.get("structuredContent")
        if context.is_script_call and structured is not None and listed.is_result_wrapped is not None:
            # The script relies on the declared type, which describes this value and not the text beside it.
            key = listed.is_result_wrapped and find_wrapper_key(structured)
            return structured[key] if key else structured
        return format_tool_result(result, listed.is_result_wrapped)

    async def _run_with_connection[T](
        self,
        config: ServerConfig,
        timeout_seconds: float,
        operation: Callable[[McpConnection, float], Awaitable[T]],
        ignore_cooldown: bool = False,
    ) -> T:
        deadline = time.monotonic() + timeout_seconds

        async def run_attempt() -> T:
            connection = await self._open_connection(config, deadline - time.monotonic(), ignore_cooldown)
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise config.build_unavailable_error("no time was left to ask it")
            return await operation(connection, remaining_seconds)

        try:
            return await run_attempt()
        except SessionExpired:
            # The server rejected the request without running it, so a retry cannot duplicate it.
            return await run_attempt()

    async def _open_connection(
        self, config: ServerConfig, timeout_seconds: float, ignore_cooldown: bool = False
    ) -> McpConnection:
        connection = self._find_latest_connection(config)
        if connection and self._is_in_cooldown(connection) and not ignore_cooldown:
            raise config.build_unavailable_error(connection.connect_error)
        if connection is None or connection.drain_reason:
            connection = self._create_connection(config)
        connection.last_used_at = time.monotonic()
        await connection.wait_until_open(timeout_seconds)
        return connection

    def _create_connection(self, config: ServerConfig) -> McpConnection:
        retained_connections = [
            connection
            for connection in self._connections
            if not connection.task.done() or self._is_in_cooldown(connection)
        ]
        self._evict_connections(
            config,
            [
                connection
                for connection in retained_connections
                if not connection.drain_reason or connection.active_request_count
            ],
        )
        connection = McpConnection(config, self._ssrf_guard, self._connect_timeout_seconds, self._idle_timeout_seconds)
        self._connections_by_pid[os.getpid()] = [*retained_connections, connection]
        return connection

    def _evict_connections(self, config: ServerConfig, live: list[McpConnection]) -> None:
        """Free capacity for one more connection, never by closing that of a tenant with fewer connections."""
        counts = Counter(connection.config.tenant_id for connection in live)
        unused = [
            connection for connection in live if not connection.active_request_count and not connection.waiter_count
        ]
        if (own_count := counts[config.tenant_id]) >= self._max_tenant_connections:
            own_unused = [connection for connection in unused if connection.config.tenant_id == config.tenant_id]
            if not own_unused:
                raise ServerUnavailable(config.name, f"the organisation has {own_count} MCP connections in use")
            min(own_unused, key=lambda connection: connection.last_used_at).close()
        elif (excess_count := len(live) + 1 - self._max_connections) > 0:
            candidates = [connection for connection in unused if counts[connection.config.tenant_id] >= own_count]
            candidates.sort(key=lambda connection: (-counts[connection.config.tenant_id], connection.last_used_at))
            for connection in candidates[:excess_count]:
                connection.close()

    def _is_in_cooldown(self, connection: McpConnection) -> bool:
        return bool(connection.connect_error) and time.monotonic() - connection.failed_at < self._cooldown_seconds

    def _close_connections(self, connections: list[McpConnection]) -> None:
        async def close_all() -> None:
            for connection in connections:
                connection.close()
            await asyncio.wait([connection.task for connection in connections], timeout=_GRACE_PERIOD_SECONDS)

        if connections:
            _run_coroutine(
                close_all(), _GRACE_PERIOD_SECONDS, TimeoutError("The MCP connections did not close in time.")
            )
