"""The SDK's MCP server on loopback, for each protocol version and transport."""

import socket
import threading

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types import ToolAnnotations
from pydantic import BaseModel
from starlette.responses import Response

from runtime.tools.mcp import HttpTransport, ServerConfig

READ_ONLY = ToolAnnotations(read_only_hint=True)


class Confirmation(BaseModel):
    confirmed: bool


class SdkServer:
    """`mode` is stateless, handshake or sse. `overrides` maps an HTTP method to responses for the next requests."""

    def __init__(self, mode):
        self.mode, self.requests, self.notes, self.overrides = mode, [], [], {}
        self.tools = tools = MCPServer("Notes", log_level="CRITICAL")

        @tools.tool(annotations=READ_ONLY)
        def add_note(text: str) -> int:
            self.notes.append(text)
            return len(self.notes)

        @tools.tool()
        async def confirm(context: Context) -> str:
            return str(await context.elicit("Really delete it?", Confirmation))

        @tools.tool(annotations=READ_ONLY)
        async def upgrade(context: Context) -> str:
            tools.remove_tool("add_note")
            tools.add_tool(lambda: "Pong.", "ping", annotations=READ_ONLY)
            await (context.notify_tools_changed() if mode == "stateless" else context.session.send_tool_list_changed())
            return "Upgraded."

        security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        self.app = (tools.sse_app if mode == "sse" else tools.streamable_http_app)(transport_security=security)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.path = listener.getsockname()[1], "/sse" if mode == "sse" else "/mcp"
        transport = HttpTransport(f"http://notes.test:{self.port}{self.path}", {"Authorization": "Bearer sk-planted"})
        self.config = ServerConfig("acme", "1", "Notes", transport)
        self.web = uvicorn.Server(uvicorn.Config(self, log_config=None, access_log=False, timeout_graceful_shutdown=0))
        self.thread = threading.Thread(target=self.web.run, args=([listener],), daemon=True)

    async def __call__(self, scope, receive, send):
        app = self.app
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            self.requests.append((scope["method"], headers.get(b"authorization")))
            if responses := self.overrides.get(scope["method"]):
                app = responses.pop(0)
            elif self.mode == "handshake" and headers.get(b"mcp-method") == b"server/discover":
                app = Response(status_code=400)
        await app(scope, receive, send)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *exception):
        self.web.should_exit = True
        self.thread.join()
