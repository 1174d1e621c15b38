"""This process's connections to MCP servers. No database connection is held while one is used."""

import atexit
import threading
import time
from collections.abc import Collection
from typing import Any

from cachetools import cached
from django.db import Error as DatabaseFailure
from django.db.models import QuerySet

from agents.mcp.settings import build_server_config, build_ssrf_guard
from agents.models import McpServer
from common.database import release_connection
from common.outages import retry_on_transient_error
from runtime.tools.base import ToolContext, ToolError
from runtime.tools.mcp import McpPool, ServerConfig, ServerUnavailable, ToolListing

# The connect timeout for a server whose last attempt failed, so that it does not delay every task. The connection
# attempt continues in the background.
_RECONNECT_TIMEOUT_SECONDS = 5

# The servers that tasks and direct calls have used in this process, by id.
_used_servers: dict[str, ServerConfig] = {}


@cached({}, lock=threading.Lock())
def get_pool() -> McpPool:
    mcp_pool = McpPool(build_ssrf_guard())
    atexit.register(mcp_pool.close)
    return mcp_pool


def _get_pool_for_io() -> McpPool:
    """Return the MCP pool for an operation that waits for a server, which must hold no database connection."""
    release_connection()
    return get_pool()


def _filter_active_servers() -> QuerySet[McpServer]:
    return McpServer.objects.filter(enabled=True, listing__isnull=False)


def call_tool(config: ServerConfig, name: str, arguments: dict[str, Any], context: ToolContext) -> str:
    """Call the tool `name` unless its server or its task is no longer active.

    A running task keeps its tool snapshot, so both are checked before each call.
    """
    deadline = time.monotonic() + context.timeout_seconds
    try:
        server = retry_on_transient_error(_filter_active_servers().filter(pk=config.server_id).first)
        is_task_running = retry_on_transient_error(context.still_wanted)
    except DatabaseFailure:
        raise ToolError("The call was not sent, because Kernova's database did not answer.") from None
    if server is None or build_server_config(server).key != config.key:
        raise ServerUnavailable(config.name, "it has been disconnected, switched off or changed")
    # After a wait for the database, the task may have reported the call as timed out or lost its lease.
    if not is_task_running or (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise ToolError("The call was not sent, because its task no longer waits for it.")
    return _get_pool_for_io().call_tool(config, name, arguments, remaining_seconds, context.user)


def fetch_listing(config: ServerConfig, timeout_seconds: float = 60) -> ToolListing:
    """Connect to the server and list its tools. Raises `ServerUnavailable`."""
    return _get_pool_for_io().connect(config, timeout_seconds)


def find_unreachable_servers(configs: Collection[ServerConfig], timeout_seconds: float) -> dict[str, str]:
    """Connect to `configs` concurrently, and return a tenant-facing error for each unreachable server, by id."""
    if not configs:
        return {}
    _used_servers.update({config.server_id: config for config in configs})
    failed_servers = McpServer.objects.filter(pk__in=[config.server_id for config in configs]).exclude(last_error="")
    previous_errors = {str(pk): error for pk, error in failed_servers.values_list("pk", "last_error")}
    retry_seconds = min(timeout_seconds, _RECONNECT_TIMEOUT_SECONDS)
    errors = _get_pool_for_io().find_unreachable(
        (config, retry_seconds if config.server_id in previous_errors else timeout_seconds) for config in configs
    )
    messages = {}
    for config in configs:
        if (error := str(errors.get(config.server_id, ""))) != previous_errors.get(config.server_id, ""):
            McpServer.objects.filter(pk=config.server_id).update(last_error=error)
        if error:
            messages[config.server_id] = format_managed_server_error(config.name) if config.trusted else error
    return messages


def format_managed_server_error(name: str) -> str:
    """Return a generic error. The cause may reveal the operator's hosts or accounts, so only staff see it."""
    return str(ServerUnavailable(name, "staff can see the cause"))


def close_connection(config: ServerConfig) -> None:
    _used_servers.pop(config.server_id, None)
    _get_pool_for_io().disconnect(config)


def close_inactive_connections() -> None:
    """Close the connections to servers that another process has disconnected, disabled or deleted."""
    if used_servers := _used_servers.copy():
        active_ids = set(map(str, _filter_active_servers().filter(pk__in=used_servers).values_list("pk", flat=True)))
        for server_id in used_servers.keys() - active_ids:
            close_connection(used_servers[server_id])
