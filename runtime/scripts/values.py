"""Converts values between the sandbox and the JSON text of tool calls."""

import datetime
import json
import re
from decimal import Decimal
from typing import Any

from pydantic_monty import MontyClassProxy

from runtime.text.strings import clean_parsed_json, clean_text

MAX_VALUE_CHARACTERS = 1_000_000

# Monty exports these objects as their `repr`, which must not be taken for data.
_COROUTINE_REPR = re.compile(r"<(?:coroutine object \w+|gather\(\d+\))>")
_ITERATOR_REPR = re.compile(
    r'"(?:<(?:map|filter|\w+_iterator) object>"|dict_(?:keys|values|items)\(\[|range\(\d+, \d+\)")'
)


def parse_result(text: str) -> Any:
    """Return the value that `text` encodes if it is JSON, and otherwise `text`."""
    try:
        return clean_parsed_json(json.loads(text, parse_constant=_reject_constant), text)
    except ValueError, RecursionError:
        return text


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


def dump_value(value: Any) -> str:
    """Return `value` as compact JSON. Raise `ValueError` if it has no JSON form within `MAX_VALUE_CHARACTERS`.

    The length is checked while encoding, because shared references let a small value have an exponentially long text.
    """
    chunks, length = [], 0
    try:
        for chunk in _ENCODER.iterencode(value):
            chunks.append(chunk)
            if (length := length + len(chunk)) > MAX_VALUE_CHARACTERS:
                raise ValueError(f"its JSON is over the limit of {MAX_VALUE_CHARACTERS} characters")
    except (TypeError, RecursionError, ArithmeticError) as error:
        raise ValueError(str(error)) from None
    text = "".join(chunks)
    if _COROUTINE_REPR.search(text):
        raise ValueError("it holds a call that lacks await")
    if _ITERATOR_REPR.search(text):
        raise ValueError("it holds an iterator or a dict view; convert that with list()")
    return clean_text(text)


def _convert_to_json_type(value: Any) -> Any:
    match value:
        case set() | frozenset():
            # The iteration order of a set differs between processes, and a replay must produce the same text.
            return sorted(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal() | datetime.timedelta():
            return str(value)
        case BaseException():
            return f"{type(value).__name__}: {value}"
        case MontyClassProxy():
            return value.attributes
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_convert_to_json_type)
