"""Rewrites a JSON tool result in fewer tokens, without changing its value, its key order or its numbers' digits."""

import json
from json.encoder import encode_basestring
from typing import Any

from runtime.policy import ResultEncoding
from runtime.security.secret_patterns import is_secret_field
from runtime.text.tokens import count_tokens

MAX_ENCODED_CHARACTERS = 1_000_000
MAX_ENCODED_DEPTH = 64
# The tokens that a table adds around its column names and rows.
_TABLE_OVERHEAD_TOKENS = 8
_TABLE_KEYS = ("columns", "rows")
_LITERALS = {None: "null", True: "true", False: "false"}

# An object's key-value pairs. Unlike a `dict`, they keep duplicate keys.
type _Pairs = tuple[tuple[str, Any], ...]

# A number is parsed to the bytes of its source text, which preserves its digits and distinguishes it from a string.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str.encode, parse_float=str.encode, parse_constant=str.encode
)


def encode_result(text: str, encoding: ResultEncoding) -> str:
    """Return `text` minified if it is a JSON object or array within the size and depth limits, or else unchanged.

    With the `table` encoding, an array of objects with identical keys becomes `{"columns":[...],"rows":[[...],...]}`
    where that has fewer tokens. The `original` encoding changes nothing.
    """
    if encoding == "original" or len(text) > MAX_ENCODED_CHARACTERS or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        encoded_text = _encode_value(_DECODER.decode(text), encoding == "table", MAX_ENCODED_DEPTH)
    except ValueError, RecursionError:
        return text
    # UTF-8 cannot hold a lone surrogate, so it gets its JSON escape back.
    return encoded_text.encode(errors="backslashreplace").decode()


def _encode_value(value: Any, use_tables: bool, remaining_depth: int) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, (list, tuple)):
        return _LITERALS[value]
    if remaining_depth <= 0:
        raise ValueError(f"The nesting depth exceeds {MAX_ENCODED_DEPTH}.")
    if isinstance(value, tuple):
        return _encode_object(value, use_tables, remaining_depth - 1)
    if use_tables and (columns := _encode_columns(value)):
        rows = [[cell for _, cell in pairs] for pairs in value]
        encoded_rows = ",".join([_encode_array(row, use_tables, remaining_depth - 2) for row in rows])
        return f'{{"columns":{columns},"rows":[{encoded_rows}]}}'
    return _encode_array(value, use_tables, remaining_depth - 1)


def _encode_array(items: list[Any], use_tables: bool, remaining_depth: int) -> str:
    return f"[{','.join([_encode_value(item, use_tables, remaining_depth) for item in items])}]"


def _encode_object(pairs: _Pairs, use_tables: bool, remaining_depth: int) -> str:
    members = [f"{encode_basestring(key)}:{_encode_value(item, use_tables, remaining_depth)}" for key, item in pairs]
    # A space after the brace distinguishes a tool's own columns and rows from an encoded array.
    marker = " " if use_tables and _get_keys(pairs) == _TABLE_KEYS else ""
    return f"{{{marker}{','.join(members)}}}"


def _encode_columns(items: list[Any]) -> str | None:
    """Return the JSON array of the keys that all `items` share, or None if `items` must not become a table."""
    if len(items) < 2 or not all(isinstance(item, tuple) for item in items):
        return None
    keys = _get_keys(items[0])
    # Redaction recognises a secret by the key before it, which a row does not have.
    if any(_get_keys(item) != keys for item in items) or any(is_secret_field(key, "value") for key in keys):
        return None
    columns = f"[{','.join(map(encode_basestring, keys))}]"
    return columns if (len(items) - 1) * (count_tokens(columns) - 1) > _TABLE_OVERHEAD_TOKENS else None


def _get_keys(pairs: _Pairs) -> tuple[str, ...]:
    return tuple(key for key, _ in pairs)
