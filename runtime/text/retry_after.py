"""Parses the HTTP `Retry-After` header."""

import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

MAX_RETRY_AFTER_SECONDS = 86_400
_DECIMAL_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


def parse_retry_after(value: str, unit_seconds: float = 1) -> float | None:
    """Return the delay in seconds, capped at one day, or None if `value` is malformed or in the past.

    `value` is an HTTP date, or a decimal number of units of `unit_seconds`.
    """
    if _DECIMAL_NUMBER.fullmatch(value):
        return min(float(value) * unit_seconds, MAX_RETRY_AFTER_SECONDS)
    with suppress(ValueError, OverflowError):
        if (date := parsedate_tz(value)) and (seconds := mktime_tz(date) - int(time.time())) >= 0:
            return min(seconds, MAX_RETRY_AFTER_SECONDS)
    return None
