"""Lets a synchronous view wait without holding a thread."""

from collections.abc import Awaitable, Callable

from django.http import HttpResponse, HttpResponseBase


class DeferredResponse(HttpResponse):
    """A placeholder for the response that `build_response` returns.

    The ASGI handler awaits `build_response` on the event loop after the view's thread is released, and cancels it if
    the client disconnects. It may raise an API error, or return a `StreamingHttpResponse` over an async iterator.
    Under WSGI, as in Django's test client, the placeholder itself is sent.
    """

    # The placeholder's status is below 400, because Django would log it as a failure otherwise.
    status_code = 204

    def __init__(self, build_response: Callable[[], Awaitable[HttpResponseBase]]) -> None:
        super().__init__()
        self.build_response = build_response

    def copy_headers_to(self, response: HttpResponseBase) -> None:
        """Add the headers and cookies that middleware set on this placeholder to `response`."""
        for name, value in self.items():
            if name not in ("Content-Length", "Content-Type"):
                response.setdefault(name, value)
        response.cookies.update(self.cookies)
