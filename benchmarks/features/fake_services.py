"""The scripted model and the MCP server. Each runs in a process of its own, so that its CPU is not counted."""

import json
import re
import socket
import sys
from functools import cache

import mcp_types as types
import uvicorn
from mcp.server.lowlevel import Server

from benchmarks.features.inputs import generate_orders, generate_phrases
from runtime.simulator import Call, Say

ANSWER = "Done."
_scripts = {}


def _build_script(script, size):
    match script:
        case "rounds":
            return [Call("shop_report", {"bytes": 1_500 + number}) for number in range(size)]
        case "result":
            return [Call("shop_report", {"bytes": size})]
        case "paging":
            pages = [{"offset": number * size // 100} for number in range(15)]
            searches = [{"search": words} for words in ("AB-7007", "unpaid orders", *generate_phrases(3, seed=1))]
            reads = [Call("kernel_read_task_evidence", {"id": "e1"} | arguments) for arguments in pages + searches]
            return [Call("shop_report", {"bytes": size}), *reads]
        case "arguments":
            return [Call("shop_report", {"bytes": 100} | generate_orders(size // 5))]
        case "finding":
            return [Call("kernel_find_task_tools", {"query": words}) for words in generate_phrases(size)]
    return []


def build_reply(conversation):
    """Return the next step of the script that the goal names."""
    script, size, run_id = re.search(r"\[(\w+) (\d+) (\w+)\]", conversation.text).groups()
    if run_id not in _scripts:
        _scripts[run_id] = iter(_build_script(script, int(size)))
    call = next(_scripts[run_id], None)
    return Say(calls=[call]) if call else Say(ANSWER)


@cache
def _build_report(size):
    return json.dumps(generate_orders(size), ensure_ascii=False)


def _generate_tools(count):
    texts, read_only = iter(generate_phrases(6 * count, seed=2)), types.ToolAnnotations(read_only_hint=True)
    yield types.Tool(
        name="report", description="Read the orders.", input_schema={"type": "object"}, annotations=read_only
    )
    for number in range(count - 1):
        fields = {name: {"type": "string", "description": next(texts)} for name in ("account", "filter", "cursor")}
        yield types.Tool(
            name=f"tool_{number}",
            description=". ".join(next(texts) for _ in range(3)),
            input_schema={"type": "object", "properties": fields},
            annotations=read_only,
        )


def serve_tools(count):
    listing = types.ListToolsResult(tools=list(_generate_tools(count)))

    async def list_tools(context, parameters):
        return listing

    async def call_tool(context, parameters):
        return types.CallToolResult(content=[types.TextContent(text=_build_report(parameters.arguments["bytes"]))])

    # Without a way to look up a schema, the SDK lists every tool again for each call.
    schemas = {tool.name: tool.input_schema for tool in listing.tools}
    server = Server("Shop", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=schemas.get)
    app = server.streamable_http_app()
    listener = socket.create_server(("127.0.0.1", 0))
    # asyncio does not set this on a socket that it is handed, and each answer would wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])


if __name__ == "__main__":
    serve_tools(int(sys.argv[1]))
