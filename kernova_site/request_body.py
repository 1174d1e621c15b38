"""Receives a request body on the event loop, so that a slow upload holds no thread."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import RequestAborted

from common.errors import TooLarge, Unavailable
from kernova_site.proxies import get_forwarded_address

type Receive = Callable[[], Awaitable[Mapping[str, Any]]]

# A larger body is spooled to a temporary file.
MAX_MEMORY_BYTES = 64 * 1024
# For the temporary files of all requests together, and of one client address, which is not authenticated yet.
MAX_SPOOLED_BYTES = 2 * 1024**3
MAX_CLIENT_SPOOLED_BYTES = MAX_SPOOLED_BYTES // 2
# Each view has a lower limit of its own, and reports it more precisely. Only a submitted task may be larger.
MAX_BODY_BYTES = 2 * settings.DATA_UPLOAD_MAX_MEMORY_SIZE

_spooled_bytes: Counter[str] = Counter()


@asynccontextmanager
async def receive_body(
    scope: Mapping[str, Any], receive: Receive, find_max_bytes: Callable[[], Awaitable[int]]
) -> AsyncIterator[IO[bytes]]:
    """Yield the complete body as a file, positioned at its end.

    `find_max_bytes` returns the limit of this request, and is called only for a body above `MAX_BODY_BYTES`. Raises
    `TooLarge` above that limit, `Unavailable` above a spool limit, and `RequestAborted` if the client disconnects.
    """
    max_bytes = MAX_BODY_BYTES

    async def check_body_size(byte_count: int) -> None:
        nonlocal max_bytes
        if byte_count > max_bytes and byte_count > (max_bytes := await find_max_bytes()):
            raise TooLarge(f"The body is larger than {max_bytes:,} bytes.")

    await check_body_size(int(dict(scope["headers"]).get(b"content-length", 0)))
    client_address, counted_bytes, has_more = "", 0, True
    try:
        with SpooledTemporaryFile(MAX_MEMORY_BYTES) as body:
            while has_more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise RequestAborted
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                size = body.tell() + len(chunk)
                await check_body_size(size)
                if size > MAX_MEMORY_BYTES:
                    client_address = client_address or _get_client_address(scope)
                    _spooled_bytes[client_address] += size - counted_bytes
                    counted_bytes = size
                    _check_spool_limits(client_address)
                body.write(chunk)
            yield body
    finally:
        _spooled_bytes[client_address] -= counted_bytes
        if not _spooled_bytes[client_address]:
            del _spooled_bytes[client_address]


def _get_client_address(scope: Mapping[str, Any]) -> str:
    peer_address: str = scope["client"][0] if scope.get("client") else ""
    forwarded_for = b",".join(value for name, value in scope["headers"] if name == b"x-forwarded-for")
    return get_forwarded_address(peer_address, forwarded_for.decode("latin-1")) or peer_address


def _check_spool_limits(client_address: str) -> None:
    if _spooled_bytes[client_address] > MAX_CLIENT_SPOOLED_BYTES or _spooled_bytes.total() > MAX_SPOOLED_BYTES:
        raise Unavailable("Too many large request bodies are in progress. Retry later.", retry_after=5)
