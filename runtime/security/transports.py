"""httpx2 transports over a given httpcore2 connection pool. httpx2's own transports accept no network backend."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import httpcore2
import httpx2

# Subclasses come before their base classes.
_ERROR_TYPES: dict[type[Exception], type[httpx2.TransportError]] = {
    httpcore2.ConnectTimeout: httpx2.ConnectTimeout,
    httpcore2.ReadTimeout: httpx2.ReadTimeout,
    httpcore2.WriteTimeout: httpx2.WriteTimeout,
    httpcore2.PoolTimeout: httpx2.PoolTimeout,
    httpcore2.TimeoutException: httpx2.TimeoutException,
    httpcore2.ConnectError: httpx2.ConnectError,
    httpcore2.ReadError: httpx2.ReadError,
    httpcore2.WriteError: httpx2.WriteError,
    httpcore2.NetworkError: httpx2.NetworkError,
    httpcore2.LocalProtocolError: httpx2.LocalProtocolError,
    httpcore2.RemoteProtocolError: httpx2.RemoteProtocolError,
    httpcore2.ProtocolError: httpx2.ProtocolError,
    httpcore2.UnsupportedProtocol: httpx2.UnsupportedProtocol,
}


class PoolTransport(httpx2.BaseTransport):
    def __init__(self, pool: httpcore2.ConnectionPool) -> None:
        self._connection_pool = pool

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with _translate_errors():
            return _convert_response(self._connection_pool.handle_request(_convert_request(request)))

    def close(self) -> None:
        self._connection_pool.close()


class AsyncPoolTransport(httpx2.AsyncBaseTransport):
    def __init__(self, pool: httpcore2.AsyncConnectionPool) -> None:
        self._connection_pool = pool

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with _translate_errors():
            return _convert_response(await self._connection_pool.handle_async_request(_convert_request(request)))

    async def aclose(self) -> None:
        await self._connection_pool.aclose()


class _ResponseStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        with _translate_errors():
            yield from self._response.iter_stream()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _translate_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    def close(self) -> None:
        self._response.close()

    async def aclose(self) -> None:
        await self._response.aclose()


def _convert_request(request: httpx2.Request) -> httpcore2.Request:
    url = request.url
    return httpcore2.Request(
        request.method,
        httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
        headers=request.headers.raw,
        content=request.stream,
        extensions=request.extensions,
    )


def _convert_response(response: httpcore2.Response) -> httpx2.Response:
    stream = _ResponseStream(response)
    return httpx2.Response(response.status, headers=response.headers, stream=stream, extensions=response.extensions)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except tuple(_ERROR_TYPES) as error:
        error_type = next(target for source, target in _ERROR_TYPES.items() if isinstance(error, source))
        raise error_type(str(error)) from error
