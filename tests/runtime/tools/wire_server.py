"""An HTTP MCP server on the handshake protocol, written at the wire level so that it can deviate from the SDK."""

import json
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from runtime.tools.mcp import HttpTransport, ServerConfig


def describe_tool(name, **fields):
    return {"name": name, "description": f"Runs {name}.", "inputSchema": {"type": "object"}, **fields}


class WireServer(ThreadingHTTPServer):
    """`pages` maps a cursor to a `tools/list` reply. `call_reply` and `call_status` answer each `tools/call`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/mcp"
        self.config = ServerConfig("acme", "1", "Wire", HttpTransport(self.url), trusted=True)
        self.sessions, self.calls, self.cursors = set(), [], []
        self.unknown_session_status = 400
        self.after_call = lambda: None
        self.pages = {None: {"result": {"tools": [describe_tool("save")]}}}
        self.call_status, self.call_reply = 200, {"result": {"content": [{"type": "text", "text": "Saved."}]}}
        # A request to /hang releases `hanging`, and gets no reply before `stopping` is set.
        self.hanging, self.stopping = threading.Semaphore(0), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(405, {})

    do_DELETE = do_GET

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, params = request.get("method"), request.get("params", {})
        envelope = {"jsonrpc": "2.0", "id": request.get("id")}
        if self.path.startswith("/hang"):
            server.hanging.release()
            server.stopping.wait()
        elif method == "initialize":
            server.sessions.add(session_id := uuid.uuid4().hex)
            info = {"name": "wire", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
            self.send_json(200, envelope | {"result": result}, session_id)
        elif self.headers["Mcp-Session-Id"] not in server.sessions:
            error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
            self.send_json(server.unknown_session_status, envelope | {"id": None, "error": error})
        elif method == "tools/list":
            server.cursors.append(params.get("cursor"))
            self.send_json(200, envelope | server.pages[params.get("cursor")])
        elif method == "tools/call":
            server.calls.append(params["name"])
            server.after_call()
            self.send_json(server.call_status, envelope | server.call_reply)
        else:
            self.send_json(202, {})

    def send_json(self, status, body, session_id=None):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if session_id:
                self.send_header("Mcp-Session-Id", session_id)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
