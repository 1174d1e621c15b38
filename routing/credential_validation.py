"""What a stored credential may contain, and where it is sent if it has no address of its own."""

import os
import re
from typing import Any

import httpx2
from django.core.exceptions import ValidationError

from runtime.catalogue import Provider
from runtime.providers.endpoint import get_base_url, is_http_url

MAX_SECRET_CHARACTERS = 8_192
_MAX_HEADER_COUNT = 20
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# These describe the body or the connection, so the HTTP client sets them.
_RESERVED_HEADER = re.compile(r"host|connection|upgrade|transfer-encoding|accept(-encoding)?|content-.*", re.IGNORECASE)


def get_default_base_url(provider: Provider, *, is_tenant_key: bool) -> str:
    """Return the address for a credential without a `base_url`, or an empty string if staff must set one.

    A tenant's key gets no address that works without it: a server that needs no key, one that only the environment
    names, or one whose user information or query may hold the operator's secret.
    """
    base_url = get_base_url(provider, os.environ)
    if not is_http_url(base_url):
        return ""
    url = httpx2.URL(base_url)
    is_shareable = provider.needs_key and provider.base_url and not (url.userinfo or url.query)
    return base_url if is_shareable or not is_tenant_key else ""


def validate_api_key(value: str) -> None:
    if not _HEADER_VALUE.fullmatch(value) or " " in value:
        raise ValidationError("A key has only visible ASCII characters, and no spaces.")


def validate_base_url(value: str) -> None:
    if not is_http_url(value) or re.search(r"[\s#]", value):
        raise ValidationError("Must be an http:// or https:// address.")
    if httpx2.URL(value).userinfo:
        raise ValidationError("The address is not encrypted, so put its user name and password in `headers`.")


def validate_headers(value: Any) -> None:
    """No message quotes a header's value."""
    if not isinstance(value, dict) or len(value) > _MAX_HEADER_COUNT:
        raise ValidationError(f"Must be an object with at most {_MAX_HEADER_COUNT} headers.")
    for name, text in value.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValidationError("A header's name has 1 to 100 letters, digits, '_' or '-'.")
        if _RESERVED_HEADER.fullmatch(name):
            raise ValidationError(f"Kernova sets the header {name} itself.")
        if not (isinstance(text, str) and len(text) <= MAX_SECRET_CHARACTERS and _HEADER_VALUE.fullmatch(text)):
            raise ValidationError(
                f"The value of {name} must be 1 to {MAX_SECRET_CHARACTERS} ASCII characters, with no space around them."
            )
    if len({name.lower() for name in value}) < len(value):
        raise ValidationError("Two header names differ only in case.")
