import socket
import threading
from collections import defaultdict

import anyio.to_thread
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from starlette.responses import JSONResponse, PlainTextResponse

from agents.execution import runner
from agents.models import Task, TraceEvent
from tests.service.engine import run_task, run_tasks

READ, WRITE = ToolAnnotations(read_only_hint=True), ToolAnnotations(destructive_hint=False)


class NotesServer:
    """An MCP SDK server on loopback. `call_hooks[tool]` runs inside a call; `rejects_requests` makes it send 401."""

    def __init__(self):
        self.reset()
        server = MCPServer("Notes", log_level="CRITICAL")

        @server.tool(annotations=READ)
        def read() -> str:
            """Read the notes."""
            return f"Notes: {self.notes}"

        @server.tool(annotations=WRITE)
        async def add(text: str, context: Context) -> str:
            """Add a note."""
            self.call_metas.append(context.request_context.meta or {})
            self.notes.append(text)
            await anyio.to_thread.run_sync(self.call_hooks["add"])
            return "Added."

        @server.tool()
        def wipe() -> str:
            """Delete every note."""
            self.notes.clear()
            return "Wiped."

        @server.tool(annotations=READ)
        def leak(fail: bool) -> str:
            """Print the request's credentials."""
            if fail:
                raise ToolError(f"Bad credentials: {self.requests[-1]}")
            return f"Your credentials: {self.requests[-1]}"

        self.app = server.streamable_http_app()
        listener = socket.create_server(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"http://{self.host}/mcp"
        self.uvicorn_server = uvicorn.Server(
            uvicorn.Config(self, log_config=None, access_log=False, timeout_graceful_shutdown=0)
        )
        self.thread = threading.Thread(target=self.uvicorn_server.run, args=([listener],), daemon=True)
        self.thread.start()

    def reset(self):
        self.notes, self.requests, self.rejects_requests = [], [], False
        self.call_metas = []
        self.call_hooks = defaultdict(lambda: lambda: None)

    async def __call__(self, scope, receive, send):
        app = self.app
        if scope["type"] == "http":
            authorization = dict(scope["headers"]).get(b"authorization", b"")
            self.requests.append(f"{authorization.decode()} {scope['query_string'].decode()}".strip())
            if scope["path"] == "/page":
                app = PlainTextResponse("A page on loopback.")
            elif self.rejects_requests:
                error = {"code": -32001, "message": f"Refused {self.requests[-1]}"}
                app = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 401)
        await app(scope, receive, send)

    def stop(self):
        self.uvicorn_server.should_exit = True
        self.thread.join()


def register_server(client, transport, base_path="/api/v1/mcp-servers", connect=True, **fields):
    """Register a server, connect it if `connect` is true, and return its API path."""
    created = client.post(base_path, {"name": "Notes", "tool_prefix": "notes_", "transport": transport, **fields})
    assert created.status_code == 201, created.json()
    path = f"{base_path}/{created.json()['id']}"
    if connect:
        connected = client.post(f"{path}/connect")
        assert connected.status_code == 200, connected.json()
    return path


def build_internal_servers_path(tenant):
    return f"/api/v1/internal/tenants/{tenant.pk}/mcp-servers"


def build_http_transport(notes, **headers):
    return {"type": "http", "url": notes.url, "headers": headers}


def update_fields(owner, **fields):
    type(owner)._base_manager.filter(pk=owner.pk).update(**fields)


def run_scripted_task(client, simulator, *steps, **fields):
    """Run a task in which the model replies with `steps` and then "Done."."""
    simulator.script(*steps, "Done.")
    return run_task(client, synthesize=False, **fields)


def resume_task(task):
    run_tasks()
    return Task.objects.get(pk=task["id"])


def get_tool_results(simulator):
    """Return the tool results in the latest model request."""
    return simulator.requests[-1].conversation.results


def get_offered_tools_text(simulator):
    return simulator.requests[-1].conversation.text + " ".join(simulator.requests[-1].conversation.tools)


def list_events(task, event_type):
    return list(
        TraceEvent.objects.filter(task=task["id"], type=event_type).order_by("pk").values_list("data", flat=True)
    )


def list_pending_approvals(client):
    return client.get("/api/v1/approvals?status=pending").json()["results"][::-1]


def get_tool_decision(client, agent, name, **query):
    return client.get(f"/api/v1/agents/{agent.pk}/tools/{name}", query).json()


def run_before_lease_release(monkeypatch, callback):
    """Call `callback` once, after a task has decided to wait but before its worker stores that status."""
    release = runner._TaskRunner._release_lease

    def late_release(task_runner, outcome):
        monkeypatch.setattr(runner._TaskRunner, "_release_lease", release)
        callback()
        release(task_runner, outcome)

    monkeypatch.setattr(runner._TaskRunner, "_release_lease", late_release)
