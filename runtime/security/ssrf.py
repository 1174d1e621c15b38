"""The SSRF guard: HTTP clients that reach only public addresses, for URLs that a tenant or a model supplied.

The check runs when a connection opens, on the address that is then connected to. It therefore covers every redirect,
and prevents DNS rebinding between the check and the connection.
"""

import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import anyio
import anyio.to_thread
import httpcore2
import httpx2

from runtime.security.transports import AsyncPoolTransport, PoolTransport
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import truncate_text

MAX_URL_LENGTH = 4096
# Shorter than the 5 seconds after which common servers close an idle connection.
_KEEPALIVE_SECONDS = 4
# The connect timeout for each address but the last, so that an unresponsive one leaves time for the others.
_SECONDS_PER_ADDRESS = 5

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, though `is_global` says so in some or all Python versions. The first is Azure's host agent.
_EXTRA_PRIVATE_NETWORKS = [
    ip_network(n) for n in ("168.63.129.16/32", "192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20")
]

Resolver = Callable[[str], Sequence[str]]


class AddressRefused(httpx2.ConnectError):
    """Nothing was sent. The message names the host, but never the address that it resolved to."""

    def __init__(self, host: str) -> None:
        remedy = "the operator has not listed it in KERNOVA_ALLOW_PRIVATE_HOSTS"
        super().__init__(f"{truncate_text(host, 100)} is not a public address, and {remedy}")


def is_public_address(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64:
            ip = IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _EXTRA_PRIVATE_NETWORKS)


def resolve_host(host: str) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def parse_url(url: str) -> httpx2.URL:
    """Parse an absolute HTTP URL, or raise `InvalidInput`. The error never quotes `url`, which may contain a key."""
    if len(url) > MAX_URL_LENGTH:
        raise InvalidInput("", f"the URL is longer than {MAX_URL_LENGTH} characters")
    with suppress(httpx2.InvalidURL, UnicodeError):
        parsed = httpx2.URL(url)
        # The parser percent-encodes invalid characters in a host instead of rejecting them.
        has_host = parsed.host and b"%" not in parsed.raw_host
        if parsed.scheme in ("http", "https") and has_host and (parsed.port is None or 0 < parsed.port < 65536):
            return parsed
    raise InvalidInput("", "should be an http:// or https:// URL with a valid host and port")


class SsrfGuard:
    """Blocks private addresses, except for `allowed_hosts`. Each is a `host` or `host:port`, as written in URLs."""

    def __init__(self, allowed_hosts: Iterable[str] = (), resolver: Resolver = resolve_host) -> None:
        self._allowed_hosts = frozenset(filter(None, (entry.strip().lower() for entry in allowed_hosts)))
        self._resolver = resolver

    def with_allowed_url(self, url: str) -> SsrfGuard:
        """Return a copy of this guard that also allows the host of `url`."""
        return SsrfGuard([*self._allowed_hosts, parse_url(url).raw_host.decode()], self._resolver)

    def check_url(self, url: str) -> None:
        """Raise `InvalidInput` if `url` is malformed, or names localhost or a private IP address. It makes no DNS
        lookup.
        """
        parsed = parse_url(url)
        host = parsed.raw_host.decode()
        if self._is_allowed_host(host, parsed.port or (443 if parsed.scheme == "https" else 80)):
            return
        literal = _parse_literal_address(host)
        if f".{host.rstrip('.')}".endswith(".localhost") or (literal and not is_public_address(literal)):
            raise InvalidInput("", str(AddressRefused(host)))

    def resolve_addresses(self, host: str, port: int) -> list[str]:
        """Return the addresses of `host`. Raises `AddressRefused` if any is private and the host is not allowed."""
        literal = _parse_literal_address(host)
        try:
            addresses = [literal] if literal else list(dict.fromkeys(self._resolver(host)))
        except OSError, UnicodeError:
            addresses = []
        if not addresses:
            raise httpx2.ConnectError(f"{truncate_text(host, 100)} has no address")
        if not self._is_allowed_host(host, port) and not all(map(is_public_address, addresses)):
            raise AddressRefused(host)
        return addresses

    def create_client(self, total_seconds: float, **options: Any) -> httpx2.Client:
        """Create a client whose requests must all finish within `total_seconds` from now."""
        backend = _GuardedBackend(self, time.monotonic() + total_seconds)
        pool = httpcore2.ConnectionPool(
            _get_tls_context(), keepalive_expiry=_KEEPALIVE_SECONDS, network_backend=backend
        )
        return httpx2.Client(transport=PoolTransport(pool), trust_env=False, timeout=total_seconds, **options)

    def create_async_client(self, **options: Any) -> httpx2.AsyncClient:
        backend = _AsyncGuardedBackend(self)
        pool = httpcore2.AsyncConnectionPool(
            _get_tls_context(),
            max_connections=100,
            keepalive_expiry=_KEEPALIVE_SECONDS,
            network_backend=backend,
        )
        return httpx2.AsyncClient(transport=AsyncPoolTransport(pool), trust_env=False, **options)

    def _is_allowed_host(self, host: str, port: int) -> bool:
        host = host.lower().removesuffix(".")
        url_host = f"[{host}]" if ":" in host else host
        return not self._allowed_hosts.isdisjoint((host, url_host, f"{url_host}:{port}"))


def describe_failure(error: httpx2.HTTPError) -> str:
    """Describe `error` without revealing the request's path, query or headers."""
    if isinstance(error, httpx2.TimeoutException):
        return "the server did not answer in time"
    if isinstance(error, AddressRefused | httpx2.TooManyRedirects):
        return str(error)
    if isinstance(error, httpx2.ConnectError):
        return f"no connection could be made ({truncate_text(str(error), 200)})"
    return f"the exchange broke off ({type(error).__name__})"


def _parse_literal_address(host: str) -> str | None:
    with suppress(ValueError):
        return str(ip_address(host))
    # The system resolver also accepts forms such as 2130706433, 0x7f.1 and 127.1.
    with suppress(OSError, ValueError):
        return socket.inet_ntoa(socket.inet_aton(host.removesuffix(".")))
    return None


@cache
def _get_tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


@contextmanager
def _translate_timeout_error() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise httpcore2.ConnectTimeout from None


def _get_remaining_seconds(deadline: float, error_type: type[Exception]) -> float:
    if (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise error_type
    return remaining_seconds


class _GuardedBackend(httpcore2.NetworkBackend):
    def __init__(self, guard: SsrfGuard, deadline: float) -> None:
        self._guard = guard
        self._deadline = deadline

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.NetworkStream:
        # A DNS lookup has no timeout, so it runs on a thread that can be abandoned.
        executor = ThreadPoolExecutor(1, "resolver")
        lookup = executor.submit(self._guard.resolve_addresses, host, port)
        executor.shutdown(wait=False)
        with _translate_timeout_error():
            *earlier_addresses, last_address = lookup.result(self._deadline - time.monotonic())
        for address in earlier_addresses:
            with suppress(httpcore2.ConnectError, httpcore2.ConnectTimeout):
                return self._connect_to_address(
                    address, port, min(self._deadline, time.monotonic() + _SECONDS_PER_ADDRESS)
                )
        return self._connect_to_address(last_address, port, self._deadline)

    def _connect_to_address(self, address: str, port: int, deadline: float) -> httpcore2.NetworkStream:
        stream = httpcore2.SyncBackend().connect_tcp(
            address, port, _get_remaining_seconds(deadline, httpcore2.ConnectTimeout)
        )
        return _DeadlineStream(stream, self._deadline)


class _DeadlineStream(httpcore2.NetworkStream):
    """Enforces `deadline` across reads and writes. A per-read timeout never expires for a peer that sends slowly."""

    def __init__(self, stream: httpcore2.NetworkStream, deadline: float) -> None:
        self._stream = stream
        self._deadline = deadline

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, _get_remaining_seconds(self._deadline, httpcore2.ReadTimeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, _get_remaining_seconds(self._deadline, httpcore2.WriteTimeout))

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.NetworkStream:
        remaining_seconds = _get_remaining_seconds(self._deadline, httpcore2.ConnectTimeout)
        return _DeadlineStream(self._stream.start_tls(ssl_context, server_hostname, remaining_seconds), self._deadline)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class _AsyncGuardedBackend(httpcore2.AsyncNetworkBackend):
    def __init__(self, guard: SsrfGuard) -> None:
        self._guard = guard
        # anyio's default limiter is shared, so one client's hanging lookups would delay those of every other.
        self._lookup_limiter = anyio.CapacityLimiter(2)

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore2.AsyncNetworkStream:
        connect = httpcore2.AnyIOBackend().connect_tcp
        with _translate_timeout_error(), anyio.fail_after(timeout):
            *earlier_addresses, last_address = await anyio.to_thread.run_sync(
                self._guard.resolve_addresses, host, port, abandon_on_cancel=True, limiter=self._lookup_limiter
            )
            for address in earlier_addresses:
                with suppress(httpcore2.ConnectError, httpcore2.ConnectTimeout):
                    return await connect(address, port, _SECONDS_PER_ADDRESS)
            return await connect(last_address, port)


def _redact_logged_urls(record: logging.LogRecord) -> bool:
    """Reduce URLs in `record` to their origin: httpx2 logs each full URL, and a tenant's may contain a key."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            f"{arg.scheme}://{arg.netloc.decode()}" if isinstance(arg, httpx2.URL) else arg for arg in record.args
        )
    return True


logging.getLogger("httpx2").addFilter(_redact_logged_urls)
