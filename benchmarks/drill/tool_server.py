"""An MCP server that logs every write it receives, duplicates included: tool_server.py WRITE_LOG [PORT]

It imports nothing from Kernova. Without a port it uses stdio, and starts a child process that never exits.
"""

import os
import subprocess
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

# The delay between a write and its response. A worker that dies during it cannot know the write's outcome.
_RESPONSE_DELAY_SECONDS = 0.4

server = MCPServer("Books", log_level="ERROR")


async def _record_write(reference: str) -> str:
    with Path(sys.argv[1]).open("a") as write_log:
        write_log.write(f"{reference} {os.getpid()}\n")
    await anyio.sleep(_RESPONSE_DELAY_SECONDS)
    return f"Booked {reference}."


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
async def order(reference: str) -> str:
    """Place an order."""
    return await _record_write(reference)


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
async def refund(reference: str) -> str:
    """Pay money back."""
    return await _record_write(reference)


if __name__ == "__main__":
    print("Starting.", file=sys.stderr, flush=True)
    if sys.argv[2:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()", sys.argv[1]], **null_streams
        )
        server.run()
