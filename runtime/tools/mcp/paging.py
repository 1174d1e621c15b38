"""Reads a server's paginated tool list."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

MAX_PAGES = 200
MAX_TOOLS = 5000
MAX_CHARACTERS = 8_000_000
_ORIGINAL_ENTRY = "kernova/original"


async def read_tool_pages(client: Client, tools: list[dict[str, Any]]) -> str:
    """Append every page's entries to `tools`. Return the reason if the list is incomplete, or an empty string."""
    cursors: list[str | None] = [None]
    character_count = 0
    for _ in range(MAX_PAGES):
        # An empty cursor is valid, but some servers use it to mark the end. They then reject it, or return the first
        # page.
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            if cursors[-1] == "" and not isinstance(error, ConnectionClosedError):
                return ""
            raise
        if cursors[-1] == "" and {tool.name for tool in page.tools} & {tool["name"] for tool in tools}:
            return ""
        for tool in (tool.meta[_ORIGINAL_ENTRY] for tool in page.tools if tool.meta):
            if len(tools) == MAX_TOOLS:
                return f"The server has more than {MAX_TOOLS:,} tools."
            if (character_count := character_count + len(str(tool))) > MAX_CHARACTERS:
                return f"The list is longer than {MAX_CHARACTERS:,} characters."
            tools.append(tool)
        if page.next_cursor is None or (page.next_cursor == "" and "" in cursors):
            return ""
        if page.next_cursor in cursors:
            return "The server repeated a page cursor."
        cursors.append(page.next_cursor)
    return f"The list has more than {MAX_PAGES} pages."


async def preserve_tool_entries(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Replace each tool with a valid placeholder that holds the raw entry in `_meta` (SDK middleware).

    The SDK rejects a whole page if one tool is malformed.
    """
    result = await send(message)
    if message.method != "tools/list":
        return result
    named = [tool for tool in result["tools"] if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    return result | {"tools": [_build_placeholder(tool) for tool in named]}


def _build_placeholder(tool: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object"}
    match tool:
        # The SDK reads the properties to learn which arguments are sent as HTTP headers.
        case {"inputSchema": {"properties": dict(properties)}}:
            schema["properties"] = {name: value for name, value in properties.items() if isinstance(value, dict)}
    return {"name": tool["name"], "inputSchema": schema, "_meta": {_ORIGINAL_ENTRY: tool}}
