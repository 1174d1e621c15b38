"""A stdio MCP server, on the handshake protocol, with configurable faults. Its first argument is JSON settings."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

settings = json.loads(sys.argv[1])


def record_event(event):
    with Path(settings["log"]).open("a") as log:
        print(event, file=log)


def list_tools(cursor):
    tools, start = settings.get("tools", []), int(cursor or 0)
    if cursor and settings.get("paging") == "failing":
        return {"error": {"code": -32603, "message": "the index is offline"}}
    next_cursor = {"repeating": 2, "endless": start + 2}.get(
        settings.get("paging"), start + 2 < len(tools) and start + 2
    )
    return {"result": {"tools": tools[start : start + 2]} | ({"nextCursor": str(next_cursor)} if next_cursor else {})}


def call_tool(name, arguments):
    record_event(name)
    text = str(os.getpid())
    if name == "exit":
        sys.exit(1)
    elif name == "ignore":
        return None
    elif name == "reply":
        return arguments
    elif name == "environment":
        text = json.dumps(dict(os.environ))
    elif name == "large":
        text = 'я"' * 3_400_000
    elif name == "flood":
        text = "x" * 33_000_000
    elif name == "daemon":
        text = str(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    return {"result": {"content": [{"type": "text", "text": text}]}}


def handle_request(method, params):
    if method == "initialize":
        info = {"name": "faulty", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        return list_tools(params.get("cursor"))
    if method == "tools/call":
        return call_tool(params["name"], params.get("arguments"))
    return {"error": {"code": -32601, "message": "Method not found"}}


record_event("start")
print("A banner that is not a message", flush=True)
if settings.get("ignores_shutdown"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    request = json.loads(line)
    if settings.get("handshake") == "exit":
        sys.exit(f"bad token {os.environ.get('TOKEN')}")
    if (
        "id" in request
        and not settings.get("handshake")
        and (reply := handle_request(request["method"], request.get("params", {})))
    ):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
if settings.get("ignores_shutdown"):
    time.sleep(60)
