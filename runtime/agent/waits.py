"""Recognises a tool call that waited, by its duration and arguments."""

import re
from typing import Any

# A call this long counts as a wait between calls to other tools.
MIN_WAIT_SECONDS = 1
# A call this long counts as a wait even if the model calls no other tool.
MIN_LONG_POLL_SECONDS = 5
# Timers may fire slightly early.
_TOLERANCE = 0.95
_DURATION_PARAMETER = re.compile(
    r"(?:(?:wait|sleep|delay|duration|time|timeout|interval)_?)?(?P<unit>s|secs?|seconds?|ms|millis|milliseconds?)?",
    re.I,
)
_WAIT_TOOL_NAME = re.compile(r"(?:^|[._-])(?:wait|sleep)(?:[._-]?(?:for|seconds|ms|time))?$", re.I)


def is_wait_tool(name: str) -> bool:
    """Whether `name` denotes a wait. The duration alone cannot tell: `open_valve(seconds=2)` does real work."""
    return bool(_WAIT_TOOL_NAME.search(name))


def is_wait(arguments: dict[str, Any], seconds: float) -> bool:
    return seconds >= MIN_WAIT_SECONDS * _TOLERANCE or is_requested_wait(arguments, seconds)


def is_requested_wait(arguments: dict[str, Any], seconds: float) -> bool:
    """Whether the call's only argument is a duration, and the call took at least that long."""
    match list(arguments.items()):
        case [(name, int() | float() as duration)] if name and (parameter := _DURATION_PARAMETER.fullmatch(name)):
            unit = (parameter["unit"] or "").lower()
            # Without a unit, 100 or more is taken as milliseconds.
            is_milliseconds = unit.startswith("m") or (not unit and duration >= 100)
            return 0 < duration <= seconds * (1000 if is_milliseconds else 1) / _TOLERANCE
    return False
