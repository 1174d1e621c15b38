"""Takes the client's address and scheme from the forwarded headers, if a trusted proxy sent them."""

import logging
import re
from ipaddress import IPv4Address, IPv6Address, ip_address

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase

from common.middleware import Handler

logger = logging.getLogger(__name__)

# Some load balancers append the client's port.
_ADDRESS_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([\d.]+):\d+")


def apply_forwarded_headers(get_response: Handler) -> Handler:
    has_warned = False

    def middleware(request: HttpRequest) -> HttpResponseBase:
        nonlocal has_warned
        forwarded_for = request.META.pop("HTTP_X_FORWARDED_FOR", "")
        scheme = request.META.pop("HTTP_X_FORWARDED_PROTO", "").lower()
        if not (forwarded_for or scheme):
            return get_response(request)
        peer = request.META.get("REMOTE_ADDR", "")
        if client_address := get_forwarded_address(peer, forwarded_for):
            request.META["REMOTE_ADDR"] = client_address
            if scheme in ("http", "https"):
                # Django reads it through SECURE_PROXY_SSL_HEADER. Any other sender's value was removed above.
                request.META["HTTP_X_FORWARDED_PROTO"] = scheme
        elif settings.KERNOVA_BEHIND_TLS and not has_warned:
            has_warned = True
            logger.warning("Ignored the forwarded headers of %s, which is not in KERNOVA_TRUSTED_PROXIES.", peer)
        return get_response(request)

    return middleware


def get_forwarded_address(peer_address: str, forwarded_for: str) -> str | None:
    """Return the client's address from the `X-Forwarded-For` header, or None unless the peer is a trusted proxy."""
    peer = _parse_address(peer_address)
    if not (peer and any(peer in network for network in settings.KERNOVA_TRUSTED_PROXIES)):
        return None
    # Entries before those of the operator's own proxies were written by the client.
    client = _parse_address(forwarded_for.split(",")[-settings.KERNOVA_PROXY_COUNT :][0].strip())
    return str(client or peer)


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    if match := _ADDRESS_WITH_PORT.fullmatch(text):
        text = match[1] or match[2] or ""
    try:
        address = ip_address(text)
    except ValueError:
        return None
    # A dual-stack socket reports an IPv4 peer as ::ffff:a.b.c.d.
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
