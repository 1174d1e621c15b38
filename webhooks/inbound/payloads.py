"""Reads a body whose signature has been verified."""

import re
from typing import Any
from urllib.parse import unquote_to_bytes

from common.errors import ApiError
from common.json_values import parse_json
from runtime.text.strings import clean_json, clean_text, truncate_text

FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"
_MAX_FORM_FIELDS = 1_000
_DECODED_CHUNK_BYTES = 16_384


def parse_payload(content_type: str, body: bytes) -> Any:
    """Parse `body` as a JSON value. It is read as JSON unless `content_type` is a form or plain text."""
    try:
        if content_type == "text/plain":
            return clean_text(body.decode())
        return _parse_form(body) if content_type == FORM_CONTENT_TYPE else parse_json(body)
    except UnicodeError:
        cause = "it is not UTF-8"
    except ValueError as error:
        cause = truncate_text(str(error), 200)
    message = f"The signature is valid, but the body cannot be read as {_describe_content_type(content_type)}: {cause}."
    raise ApiError(message, code="invalid_body")


def _describe_content_type(content_type: str) -> str:
    return {FORM_CONTENT_TYPE: "a form", "text/plain": "text"}.get(content_type, "JSON")


def _parse_form(body: bytes) -> Any:
    if body.count(b"&") >= _MAX_FORM_FIELDS:
        raise ValueError(f"it has more than {_MAX_FORM_FIELDS:,} fields")
    fields: dict[str, list[str]] = {}
    for field in body.split(b"&") if body else ():
        name, separator, value = field.partition(b"=")
        if not separator:
            raise ValueError("a field has no '='")
        fields.setdefault(_decode_form_text(name), []).append(_decode_form_text(value))
    # GitHub sends its JSON in this one field.
    if fields.keys() == {"payload"}:
        return parse_json(fields["payload"][0])
    return clean_json({name: values[0] if len(values) == 1 else values for name, values in fields.items()})


def _decode_form_text(encoded: bytes) -> str:
    """Decode `encoded` in chunks. `parse_qs` allocates an object per escape, over 10 times the body's size."""
    # A chunk ends directly before a `%`, so no escape is split.
    chunks = re.finditer(rb"(?s).{1,%d}[^%%]*" % _DECODED_CHUNK_BYTES, encoded)
    return b"".join(unquote_to_bytes(chunk[0].replace(b"+", b" ")) for chunk in chunks).decode()
