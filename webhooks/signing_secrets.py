"""Generates and validates secrets in the Standard Webhooks format."""

import secrets
from base64 import b64decode, b64encode
from contextlib import suppress

from django.core.exceptions import ValidationError

MAX_SECRET_CHARACTERS = 1_000
_PREFIX = "whsec_"
_MIN_SECRET_BYTES = 16


def generate_secret() -> str:
    return _PREFIX + b64encode(secrets.token_bytes(32)).decode()


def validate_standard_secret(secret: str) -> None:
    """Raise `ValidationError` unless `secret` is base64 of at least `_MIN_SECRET_BYTES` bytes.

    The signing library ignores other characters, so a passphrase would silently become a different, shorter key.
    """
    encoded = secret.removeprefix(_PREFIX)
    with suppress(ValueError):
        if len(b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _MIN_SECRET_BYTES:
            return
    raise ValidationError(f"Must be {_PREFIX} followed by at least {_MIN_SECRET_BYTES} bytes in base64.")
