import logging
import socket
import threading
import traceback
from dataclasses import replace

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import JSONResponse, Response

from runtime.security.ssrf import SsrfGuard
from runtime.text.input_errors import InvalidInput
from runtime.tools.base import OutcomeUnknown, ToolError
from runtime.tools.mcp import HttpTransport, ServerConfig, ServerUnavailable, parse_transport
from tests.runtime.tools.connections import ensure_connected

SECRET = "sk-planted-secret"


class Server:
    """The SDK's server on loopback. Each response in `overrides` answers one POST instead of the server."""

    def __init__(self, handshake):
        self.handshake = handshake
        self.notes, self.headers, self.overrides = [], [], []
        tools = MCPServer("Notes", log_level="WARNING")

        @tools.tool()
        def add_note(text: str) -> int:
            self.notes.append(text)
            return len(self.notes)

        self.app = tools.streamable_http_app(
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)
        )
        self.socket = socket.create_server(("127.0.0.1", 0))
        url = f"http://notes.test:{self.socket.getsockname()[1]}/mcp?key={SECRET}-url"
        self.config = ServerConfig("acme", "1", "Notes", HttpTransport(url, {"Authorization": f"Bearer {SECRET}"}))
        self.web = uvicorn.Server(uvicorn.Config(self, log_config=None, access_log=False, timeout_graceful_shutdown=0))
        self.thread = threading.Thread(target=self.web.run, args=([self.socket],), daemon=True)
        self.thread.start()

    async def __call__(self, scope, receive, send):
        app = self.app
        if scope.get("method") == "POST":
            self.headers.append(headers := dict(scope["headers"]))
            if self.overrides:
                app = self.overrides.pop(0)
            elif self.handshake and headers.get(b"mcp-method") == b"server/discover":
                app = Response(status_code=400)
        await app(scope, receive, send)

    def stop(self):
        self.web.should_exit = True
        self.thread.join()


@pytest.fixture(params=["stateless", "handshake"])
def server(request):
    server = Server(request.param == "handshake")
    yield server
    server.stop()


def resolve_to_loopback(host):
    return ["127.0.0.1"]


@pytest.fixture
def pool(server, make_pool):
    return make_pool(SsrfGuard(["notes.test"], resolve_to_loopback))


def add_note(pool, server):
    return pool.call_tool(server.config, "add_note", {"text": "hi"})


def test_tools_are_listed_and_called_with_the_headers_over_one_connection(pool, server):
    assert [tool.name for tool in pool.connect(server.config).tools] == ["add_note"]
    initial_request_count = len(server.headers)
    ensure_connected(pool, server.config)
    assert [add_note(pool, server), add_note(pool, server)] == ["1", "2"]
    assert len(server.headers) == initial_request_count + 2
    assert {headers[b"authorization"].decode() for headers in server.headers} == {f"Bearer {SECRET}"}
    assert (b"mcp-session-id" in server.headers[-1]) is server.handshake


def test_a_private_address_is_allowed_only_for_a_trusted_server(server, make_pool):
    pool = make_pool(SsrfGuard(resolver=resolve_to_loopback))
    with pytest.raises(ServerUnavailable, match="not a public address"):
        pool.connect(server.config)
    assert server.headers == []
    assert pool.connect(replace(server.config, trusted=True)).tools


def test_a_rejected_key_is_reported_without_the_key(pool, server, caplog):
    # The server shares this process, and its own access log is not under test.
    caplog.set_level(logging.WARNING, "uvicorn.access")
    caplog.set_level(logging.INFO)
    error = {"code": -32001, "message": f"Unknown key {SECRET} at {server.config.transport.url}"}
    server.overrides += [JSONResponse({"jsonrpc": "2.0", "id": 1, "error": error}, 401)] * 2
    with pytest.raises(ServerUnavailable, match="HTTP 401, Unknown key") as caught:
        pool.connect(server.config)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(server.config)


def test_only_a_rejected_call_counts_as_not_run_and_nothing_is_sent_twice(pool, server):
    pool.connect(server.config)
    for response, outcome, cause in [
        (Response(status_code=429), ToolError, "HTTP 429"),
        (Response(status_code=502), OutcomeUnknown, "HTTP 502"),
        (Response(status_code=202), OutcomeUnknown, "202"),
        (Response("{", media_type="application/json"), OutcomeUnknown, "parse"),
        (Response("", media_type="text/event-stream"), OutcomeUnknown, "closed"),
        (Response(" " * 33_000_000, media_type="application/json"), OutcomeUnknown, "more than 32,000,000 bytes"),
        (Response("", headers={"Content-Encoding": "gzip"}), OutcomeUnknown, "compressed"),
    ]:
        server.overrides.append(response)
        with pytest.raises(ToolError, match=cause) as caught:
            add_note(pool, server)
        assert type(caught.value) is outcome
    assert add_note(pool, server) == "1"


def test_a_call_to_a_stopped_server_is_known_not_to_have_run(pool, server):
    pool.connect(server.config)
    server.stop()
    with pytest.raises(ServerUnavailable, match="no connection could be made"):
        add_note(pool, server)
    with pytest.raises(ServerUnavailable):
        ensure_connected(pool, server.config)


@pytest.mark.parametrize("server", ["handshake"], indirect=True)
def test_a_server_that_stops_after_accepting_the_call_leaves_the_outcome_unknown(pool, server):
    pool.connect(server.config)

    async def accept_call_and_stop(scope, receive, send):
        server.web.servers[0].close()
        resumable = Response("id: 1\nretry: 1\ndata:\n\n", 200, {"Connection": "close"}, "text/event-stream")
        await resumable(scope, receive, send)

    server.overrides.append(accept_call_and_stop)
    with pytest.raises(OutcomeUnknown):
        add_note(pool, server)


@pytest.mark.parametrize("server", ["handshake"], indirect=True)
def test_an_expired_session_is_replaced_and_the_call_runs_once(pool, server):
    pool.connect(server.config)
    server.overrides.append(Response(status_code=404))
    assert add_note(pool, server) == "1"
    assert len({headers.get(b"mcp-session-id") for headers in server.headers} - {None}) == 2


@pytest.mark.parametrize(
    ("transport", "path"),
    [
        ({"type": "socket"}, "type"),
        ({"type": "stdio"}, "command"),
        ({"type": "stdio", "command": "a", "args": "b"}, "args"),
        ({"type": "stdio", "command": "a", "env": {"A=B": SECRET}}, "env.A=B"),
        ({"type": "stdio", "command": "a", "env": {"A": SECRET + "\x00"}}, "env.A"),
        ({"type": "http", "url": f"ftp://a.test/{SECRET}"}, "url"),
        ({"type": "http", "url": "http://a.test", "command": "a"}, "command"),
        ({"type": "http", "url": "http://a.test", "headers": {"Key": SECRET + "\r\nA: b"}}, "headers.Key"),
        ({"type": "http", "url": "http://a.test", "headers": {"Host": "b.test"}}, "headers.Host"),
    ],
)
def test_a_malformed_transport_is_rejected_with_its_path_but_not_its_values(transport, path):
    with pytest.raises(InvalidInput) as caught:
        parse_transport(transport)
    assert caught.value.path == path
    assert SECRET not in str(caught.value)
