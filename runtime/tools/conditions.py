"""Conditions on a tool call's arguments, in the Common Expression Language (CEL)."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.text.input_errors import InvalidInput
from runtime.tools.limited_process import LIMITS_TEXT, ProcessLimitExceeded, ProcessPool

_pool = ProcessPool("runtime.tools.condition_process")


def validate_conditions(expressions_by_path: Mapping[str, str]) -> None:
    """Raise `InvalidInput` for the first expression with a syntax error or an unknown name."""
    if not expressions_by_path:
        return
    try:
        errors = _pool.send_request(json.dumps([list(expressions_by_path.values()), None]))
    except ProcessLimitExceeded:
        raise InvalidInput("", f"The conditions could not be parsed within {LIMITS_TEXT}") from None
    for path, error in zip(expressions_by_path, errors, strict=True):
        if error:
            raise InvalidInput(path, error)


def evaluate_conditions(expressions: Sequence[str], arguments: Mapping[str, Any]) -> list[bool | None]:
    """Return the value of each expression, or None if it failed, is not a boolean or exceeded a limit."""
    try:
        return _pool.send_request(json.dumps([expressions, arguments])) if expressions else []
    except ProcessLimitExceeded:
        return [None] * len(expressions)
