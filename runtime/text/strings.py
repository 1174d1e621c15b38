"""String and JSON helpers: sanitising for storage, hashing, truncation, and tagging of untrusted text."""

import hashlib
import json
import re
from typing import Any

_UNSTORABLE_CHARACTERS = re.compile("[\x00\ud800-\udfff]")
# JSON can hold a NUL or a lone surrogate only as an escape, in an encoding other than UTF-8, or after this lead byte.
_MAY_NEED_CLEANING = (b"\\u", b"\x00", b"\xed")
_CONTAINER_TYPES = (dict, list)
_JSON_NUMBER = re.compile(r"\s*-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?\s*")
_COMPACT_ENCODERS = {
    sort: json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False, sort_keys=sort, default=str)
    for sort in (False, True)
}


def clean_text(text: str) -> str:
    """Replace NUL and lone surrogates, which PostgreSQL and UTF-8 reject, with U+FFFD."""
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE_CHARACTERS.sub("\ufffd", text)


def clean_json(value: Any) -> Any:
    """Apply `clean_text` to every key and string of a parsed JSON value."""
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, dict):
        return {clean_json(key): clean_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [clean_json(item) for item in value]
    return value


def clean_parsed_json(value: Any, document: str | bytes) -> Any:
    """Apply `clean_json` to `value` only if its source `document` may need it, since it is slower than parsing."""
    raw = document.encode(errors="surrogatepass") if isinstance(document, str) else document
    return clean_json(value) if any(marker in raw for marker in _MAY_NEED_CLEANING) else value


def measure_json_depth(value: Any) -> int:
    """Return the nesting depth of a parsed JSON value; a scalar has depth 0."""
    depth, level = 0, [value] if isinstance(value, _CONTAINER_TYPES) else []
    while level:
        depth += 1
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, _CONTAINER_TYPES)
        ]
    return depth


def dump_compact_json(value: Any, *, sort_keys: bool = False) -> str:
    """Serialise `value` in the fewest tokens: no spaces and no escapes for non-ASCII text."""
    return _COMPACT_ENCODERS[sort_keys].encode(value)


def is_number_text(text: str) -> bool:
    return _JSON_NUMBER.fullmatch(text) is not None


def compute_digest(*parts: str, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of a stable hash of `parts`."""
    return hashlib.sha256("\x00".join(parts).encode()).hexdigest()[:length]


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def wrap_untrusted(text: str) -> str:
    """Wrap `text` in `<untrusted>` tags, which mark it as data and not instructions.

    `text` is never altered. If it contains the closing tag, the tag gets a hash suffix instead.
    """
    tag = "untrusted"
    if "</untrusted" in text:
        tag = f"untrusted-{compute_digest(text)}"
    return f"<{tag}>\n{text}\n</{tag}>"


def split_untrusted_tags(text: str) -> tuple[str, ...]:
    """Split a wrapped `text` into its opening tag, content and closing tag. Return any other text as one part."""
    content = text.removeprefix("<untrusted>\n").removesuffix("\n</untrusted>")
    parts = ("<untrusted>\n", content, "\n</untrusted>")
    return parts if sum(map(len, parts)) == len(text) else (text,)
