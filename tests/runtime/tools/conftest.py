import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runtime.tools.mcp import McpPool


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Block DNS lookups and connections to anything but 127.0.0.x, even if the SSRF guard is broken."""
    lookup, connect = socket.getaddrinfo, socket.socket.connect

    def resolve_numeric_host(host, port, family=0, type=0, proto=0, flags=0):
        return lookup(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    def connect_to_loopback(self, address):
        assert address[0].startswith("127.0.0."), f"a test connected to {address}"
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_numeric_host)
    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)


class Site(ThreadingHTTPServer):
    """A web server on loopback. A page's body is bytes, or an iterator of them for a slow or endless one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), SiteHandler)
        self.pages = {"/": (200, {}, b"hello")}
        self.requests = []

    def build_url(self, path="/", host="site.test", scheme="http"):
        return f"{scheme}://{host}:{self.server_port}{path}"


class SiteHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        status, headers, body = self.server.pages[self.path]
        with suppress(OSError):
            if status:
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def make_pool():
    pools = []

    def create_pool(*arguments, **options):
        pools.append(McpPool(*arguments, **options))
        return pools[-1]

    yield create_pool
    for pool in pools:
        pool.close()


@pytest.fixture
def pool(make_pool):
    return make_pool()
