"""Closes connections whose client has not sent a complete request. Uvicorn only times out those between requests."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from common.open_files import get_open_file_limit
from kernova_site.asgi import application
from kernova_site.asgi_handler import Send
from kernova_site.request_body import Receive

# For the complete headers of a request, and for each chunk of its body.
IDLE_TIMEOUT_SECONDS = 120

# By client address and server address, which identify a connection in an ASGI scope.
_connections: dict[tuple[Any, Any], IdleTimeoutProtocol] = {}
# The connections that wait for their client, longest idle first.
_idle_timers: dict[IdleTimeoutProtocol, asyncio.TimerHandle] = {}


class IdleTimeoutProtocol(H11Protocol):
    """Overrides only methods of `asyncio.Protocol`. Unlike httptools, h11 limits the size of a request's headers."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket_transport = cast(asyncio.Transport, transport)
        super().connection_made(self._socket_transport)
        client, server = (transport.get_extra_info(name) or () for name in ("peername", "sockname"))
        self._addresses = (client[:2], server[:2])
        _connections[self._addresses] = self
        self.start_idle_timer()
        # Streams may use half of the open files. This leaves a quarter for other requests and the database.
        if len(_idle_timers) > get_open_file_limit() // 4:
            next(iter(_idle_timers)).abort_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        _connections.pop(self._addresses, None)
        self.cancel_idle_timer()
        super().connection_lost(exc)

    def start_idle_timer(self) -> None:
        self.cancel_idle_timer()
        if not self._socket_transport.is_closing():
            _idle_timers[self] = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self.abort_connection)

    def cancel_idle_timer(self) -> None:
        if timer := _idle_timers.pop(self, None):
            timer.cancel()

    def abort_connection(self) -> None:
        self.cancel_idle_timer()
        self._socket_transport.abort()


async def serve_with_idle_timeout(scope: dict[str, Any], receive: Receive, send: Send) -> None:
    """Call `application`, with the connection's idle timer stopped from the end of the request to the response's."""
    connection = _connections.get((scope["client"], scope["server"]))
    if connection is None:
        # The client has already disconnected.
        return

    async def receive_message() -> Mapping[str, Any]:
        message = await receive()
        if message.get("more_body"):
            connection.start_idle_timer()
        elif message["type"] == "http.request":
            connection.cancel_idle_timer()
        return message

    async def send_message(message: Mapping[str, Any]) -> None:
        await send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            connection.start_idle_timer()

    connection.start_idle_timer()
    await application(scope, receive_message, send_message)
