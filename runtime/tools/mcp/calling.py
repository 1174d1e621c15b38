"""Sends one `tools/call` request and returns the server's result unmodified."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST

_ORIGINAL_RESULT = "kernova/original"
_USER_META_KEY = "kernova/user"
# Before protocol version 2026-07-28 a server asks for input with its own request, and returns the client's rejection as
# the call's error.
_REJECTED_INPUT_REQUEST = re.compile(r"elicit|sampling|\broots\b", re.I)


class InputRequested(Exception):
    """The tool stopped to ask the client for input. The message is the server's question or error."""


async def call_tool(client: Client, name: str, arguments: dict[str, Any], user: str) -> dict[str, Any]:
    meta: Any = {_USER_META_KEY: user} if user else None
    try:
        result = await client.call_tool(name, arguments, meta=meta)
    except MCPError as error:
        if error.code == INVALID_REQUEST and _REJECTED_INPUT_REQUEST.search(error.message):
            raise InputRequested(error.message) from None
        raise
    original: dict[str, Any] = result.model_dump(mode="json", by_alias=True)["_meta"][_ORIGINAL_RESULT]
    return original


async def preserve_call_result(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Keep the raw result in `_meta` (SDK middleware).

    The SDK rejects a result that deviates from its schema, although the tool has run.
    """
    result = await send(message)
    if message.method != "tools/call":
        return result
    if result.get("resultType", "complete") in ("complete", None):
        return {"resultType": "complete", "content": [], "_meta": {_ORIGINAL_RESULT: result}}
    if isinstance(requests := result.get("inputRequests"), dict) and requests:
        raise InputRequested("; ".join(map(_describe_input_request, requests.values())))
    return result


def _describe_input_request(request: object) -> str:
    match request:
        case {"params": {"message": str(description)}} | {"method": str(description)}:
            return description
    return "an unreadable request"
