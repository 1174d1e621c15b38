"""Parses a request body as one JSON object, within the size limits."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import IO, Any

from rest_framework.exceptions import NotAcceptable, ParseError
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from common.api.large_bodies import LARGE_BODY_BYTES, acquire_large_body_slot
from common.errors import TooLarge
from common.json_values import count_string_characters, parse_json

# An object field of the largest size holds 50,000 values, and a body has at most three such fields.
MAX_BODY_VALUES = 250_000


def _parse_body(body: bytes, max_bytes: int) -> dict[str, Any]:
    if len(body) > max_bytes:
        raise TooLarge(f"The body is larger than {max_bytes:,} bytes.")
    try:
        value = parse_json(body, MAX_BODY_VALUES)
    except ValueError as error:
        raise ParseError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ParseError("The body must be a JSON object.")
    return value


class JsonObjectParser(BaseParser):
    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        assert parser_context is not None
        slot: ExitStack = parser_context["view"].large_body_slot
        request = parser_context["request"]
        body_bytes = int(request.headers["Content-Length"])
        if body_bytes >= LARGE_BODY_BYTES:
            slot.enter_context(acquire_large_body_slot(getattr(request.auth, "tenant_id", None), body_bytes))
        max_bytes: int = parser_context["view"].get_max_body_bytes()
        value = _parse_body(stream.read(max_bytes + 1), max_bytes)
        if body_bytes >= LARGE_BODY_BYTES and count_string_characters(value) < LARGE_BODY_BYTES:
            # A padded body must not keep the slot while its view waits, for example on an MCP server.
            slot.close()
        return value


class LenientNegotiation(DefaultContentNegotiation):
    """Answer in the view's own format when `Accept` names another, so that streams and errors need no renderer."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        try:
            return super().select_renderer(request, renderers, format_suffix)
        except NotAcceptable:
            default_renderer = next(iter(renderers))
            return default_renderer, default_renderer.media_type
