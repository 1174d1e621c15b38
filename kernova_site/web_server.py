"""Serves the ASGI application with uvicorn, on a thread of its own."""

import socket
import threading

import uvicorn
from django.conf import settings
from django.core.management.base import CommandError

from agents.lifecycle.waiting import shutdown_requested
from common.open_files import raise_open_file_limit
lazy from kernova_site import idle_connections  # Loads the application, which `--help` does not need.

_WILDCARD_ADDRESSES = ("0.0.0.0", "::")
_SHUTDOWN_TIMEOUT_SECONDS = 25
# A keep-alive connection may have a request in transit, so it is still served for this long, with `Connection: close`.
_LAME_DUCK_SECONDS = 1
_SEND_TIMEOUT_MS = 120_000


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn would accept connections until its lame duck period ends, and drop those that it accepted last.
        # `servers` is undocumented, so pyproject.toml bounds uvicorn's version.
        for listener in self.servers:
            listener.close()
        shutdown_requested.set()
        await super().shutdown(sockets)


class WebServer:
    """Binds its port when constructed, and serves requests from `start` until `stop`."""

    def __init__(self, host: str, port: int) -> None:
        if host not in _WILDCARD_ADDRESSES:
            settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, host]
        try:
            listeners = _bind_listeners(host, port)
        except (OSError, OverflowError, ValueError) as error:
            raise CommandError(f"Cannot listen on {host}:{port}: {error}. Choose another with --port.") from None
        url_host = "127.0.0.1" if host in _WILDCARD_ADDRESSES else f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{listeners[0].getsockname()[1]}"
        self._server = _Server(_build_config())
        self._thread = threading.Thread(target=self._server.run, args=(listeners,), name="web", daemon=True)

    def start(self) -> None:
        raise_open_file_limit()
        shutdown_requested.clear()
        self._thread.start()

    def stop(self) -> None:
        """Refuse new connections, end long polls and event streams, and wait for the other requests to finish."""
        self._server.should_exit = True
        self._thread.join(_LAME_DUCK_SECONDS + _SHUTDOWN_TIMEOUT_SECONDS)
        if not self._thread.is_alive():
            shutdown_requested.clear()


def _build_config() -> uvicorn.Config:
    return uvicorn.Config(
        idle_connections.serve_with_idle_timeout,
        http=idle_connections.IdleTimeoutProtocol,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        # Its warnings are about malformed requests, which any client can send.
        log_level="error",
        access_log=False,
        # `kernova_site.proxies` applies the forwarded headers.
        proxy_headers=False,
        headers=[("server", "kernova")],
        h11_max_incomplete_event_size=64 * 1024,
        timeout_keep_alive=idle_connections.IDLE_TIMEOUT_SECONDS,
        timeout_lame_duck=_LAME_DUCK_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        reset_contextvars=True,
    )


def _bind_listeners(host: str, port: int) -> list[socket.socket]:
    """Listen on every address of `host`. With `port` 0, all of them use the port that the first one gets."""
    listeners = []
    resolved = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    for family, address in dict.fromkeys((family, address[0]) for family, *_, address in resolved):
        listener = socket.create_server((address, port), family=family)
        port = listener.getsockname()[1]
        # Accepted sockets inherit these options.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Disconnects a client that has stopped reading its response.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SEND_TIMEOUT_MS)
        listeners.append(listener)
    return listeners
