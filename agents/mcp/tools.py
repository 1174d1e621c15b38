"""Builds tools from stored listings. Tasks share the cached tools, so each schema is compiled once."""

import json
import threading
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import partial

from cachetools import LRUCache, cached

from agents import round_sql
from agents.mcp import connections
from agents.mcp.servers import refresh_changed_listings
from agents.mcp.settings import build_server_config
from agents.models import McpListing
from common.sql import fetch_rows
from runtime.tools.availability import AllOf, Availability, Unavailable, parse_availability
from runtime.tools.base import Tool
from runtime.tools.executor import ToolExecutor
from runtime.tools.mcp import ServerConfig, ToolListing

CONNECT_TIMEOUT_SECONDS = 30
_MAX_CACHED_CHARACTERS = 64_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class ServerTool(Tool):
    server: ServerConfig


def load_server_tools(tenant_id: uuid.UUID) -> list[ServerTool]:
    """Return the tenant's MCP tools, managed servers first, so that a tenant's server cannot shadow their names."""
    listing_versions = fetch_rows(round_sql.select_mcp_listings(tenant_id))
    return [tool for version in listing_versions for tool in _build_listing_tools(*version)[0]]


@cached(LRUCache(_MAX_CACHED_CHARACTERS, getsizeof=lambda built: built[1]), lock=threading.Lock())
def _build_listing_tools(listing_id: uuid.UUID | str, server_version: datetime) -> tuple[list[ServerTool], int]:
    """Return the tools of a listing and their cache size. `server_version` is only part of the cache key."""
    listing = McpListing.objects.select_related("server").filter(pk=listing_id).first()
    if listing is None:
        return [], 1000
    server, config = listing.server, build_server_config(listing.server)
    condition: Availability = parse_availability(server.availability or None)
    if not server.enabled:
        condition = Unavailable("server-disabled", f"The MCP server '{server.name}' is switched off.")
    listed_tools = connections.get_pool().build_tools(config, ToolListing.from_json(json.loads(listing.content)))
    return [_build_server_tool(tool, config, condition) for tool in listed_tools], 1000 + len(listing.content)


def _build_server_tool(tool: Tool, config: ServerConfig, condition: Availability) -> ServerTool:
    values = {field.name: getattr(tool, field.name) for field in fields(tool)}
    values["run"] = partial(connections.call_tool, config, tool.unprefixed_name)
    values["availability"] = AllOf((condition, tool.availability))
    return ServerTool(**values, server=config)


def hide_unreachable_servers(executor: ToolExecutor, timeout_seconds: float = CONNECT_TIMEOUT_SECONDS) -> list[str]:
    """Hide the tools of unreachable servers in `executor`, and return the tenant-facing errors.

    The tools of a server that has announced a change are reloaded. A server with no allowed tool is not contacted, and
    so is never started.
    """
    deadline = time.monotonic() + timeout_seconds
    tools_by_server = _group_by_server(executor)
    needed_servers = [
        tools[0].server
        for tools in tools_by_server.values()
        if any(executor.check_access(tool).allowed for tool in tools)
    ]
    errors = connections.find_unreachable_servers(needed_servers, min(timeout_seconds, CONNECT_TIMEOUT_SECONDS))
    if refresh_changed_listings(executor.context.tenant_id, deadline - time.monotonic()):
        _reload_server_tools(executor)
        tools_by_server = _group_by_server(executor)
    for server_id, error in errors.items():
        unavailable = Unavailable("server-unavailable", error)
        executor.tools.update(
            {tool.name: replace(tool, availability=unavailable) for tool in tools_by_server[server_id]}
        )
    return list(errors.values())


def _group_by_server(executor: ToolExecutor) -> defaultdict[str, list[ServerTool]]:
    by_server = defaultdict(list)
    for tool in executor.tools.values():
        if isinstance(tool, ServerTool):
            by_server[tool.server.server_id].append(tool)
    return by_server


def _reload_server_tools(executor: ToolExecutor) -> None:
    """Reload the MCP tools of `executor`. A removed tool is only hidden: a resumed task's prompt may offer it."""
    removed = Unavailable("tool-removed", "Its MCP server no longer lists it.")
    current_tools = ToolExecutor(load_server_tools(uuid.UUID(executor.context.tenant_id))).tools
    for name, tool in executor.tools.items():
        if isinstance(tool, ServerTool):
            current_tools.setdefault(name, replace(tool, availability=removed))
        else:
            current_tools[name] = tool
    executor.tools.update(current_tools)
