"""End users: the people on whose behalf a tenant submits tasks."""

import re

from django.core.exceptions import ValidationError
from django.db import models

MAX_USER_CHARACTERS = 256
# Parsing turns a NUL or a lone surrogate into U+FFFD, which would make different ids equal.
_FORBIDDEN_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ufffd]")


def validate_user(user: str) -> None:
    """Reject a `user` that a URL path cannot address."""
    if _FORBIDDEN_CHARACTER.search(user):
        raise ValidationError("Must not contain control characters or invalid Unicode.")
    if user in (".", ".."):
        raise ValidationError('Must not be "." or "..", which HTTP clients remove from a path.')


def build_user_field() -> models.CharField[str, str]:
    """Return a `user` model field, in which "" means no user. Its column differs, because SQL reserves `user`."""
    return models.CharField(
        max_length=MAX_USER_CHARACTERS,
        blank=True,
        default="",
        db_default="",
        db_column="end_user",
        validators=[validate_user],
    )


def build_user_filter(user: str) -> models.Q:
    """Return a filter for the rows of `user`. The exclusion lets SQLite see that a partial index applies."""
    return models.Q(user=user) & ~models.Q(user="")
