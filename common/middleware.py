"""Middleware that prepares each request: its log context, host and URL."""

from collections.abc import Callable
from urllib.parse import urlsplit

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.http import HttpRequest, HttpResponseBase

from common.log_context import add_log_ids, bind_log_ids, get_log_ids
from runtime.text.strings import clean_text

Handler = Callable[[HttpRequest], HttpResponseBase]


def bind_log_context(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        with bind_log_ids():
            response = get_response(request)
            ids = get_log_ids()
        # For the ASGI handler's context, in which a deferred or streaming response continues.
        add_log_ids(**ids)
        return response

    return middleware


def set_public_host(get_response: Handler) -> Handler:
    """Make links, redirects and the CSRF check use KERNOVA_PUBLIC_URL, whichever `Host` the proxy forwards."""
    host = urlsplit(settings.KERNOVA_PUBLIC_URL).netloc
    if not host:
        raise MiddlewareNotUsed

    def middleware(request: HttpRequest) -> HttpResponseBase:
        request.META["HTTP_HOST"] = host
        return get_response(request)

    return middleware


def sanitize_request_url(get_response: Handler) -> Handler:
    """Replace NUL in the path and the query string, which PostgreSQL would refuse in any lookup."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        request.path, request.path_info = clean_text(request.path), clean_text(request.path_info)
        query = request.META.get("QUERY_STRING", "")
        request.META["QUERY_STRING"] = query.replace("\x00", "%00").replace("%00", "%EF%BF%BD")
        # A Content-Type header could name another charset, which encodes NUL and surrogates differently.
        request.encoding = "utf-8"
        return get_response(request)

    return middleware
