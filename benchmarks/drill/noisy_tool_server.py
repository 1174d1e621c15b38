"""The noisy tenant's MCP server: noisy_tool_server.py PORT"""

import sys
from typing import Annotated

import anyio
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations
from pydantic import Field

_READ = ToolAnnotations(read_only_hint=True)

server = MCPServer("Noise", log_level="ERROR")


@server.tool(annotations=_READ)
async def wait(seconds: float, round_number: int) -> str:
    """Answer after `seconds`."""
    await anyio.sleep(seconds)
    return f"Round {round_number} is over."


@server.tool(annotations=_READ)
def match(text: Annotated[str, Field(json_schema_extra={"pattern": "^((?=a)a+)+$"})]) -> str:
    """Take a text whose pattern needs exponential time in a backtracking engine."""
    return text[:10]


if __name__ == "__main__":
    print("Starting.", file=sys.stderr, flush=True)
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
