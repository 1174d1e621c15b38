"""Formats an MCP tool's result as text for a model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runtime.text.strings import clean_text, dump_compact_json, truncate_text

# Structured content used to have to be an object, so servers wrap any other value in one with only one of these keys.
_WRAPPER_KEYS = ("result", "content")


def format_tool_result(result: Mapping[str, Any], is_wrapped: bool | None = None) -> str:
    """`is_wrapped` is whether the tool's `outputSchema` declares a wrapper object, or None if it has no schema."""
    content = result.get("content") or []
    parts = [_format_block(block) for block in (content if isinstance(content, list) else [content])]
    # Servers from before protocol version 2024-11-05 send `toolResult`.
    structured = result.get("structuredContent", result.get("toolResult"))
    if is_wrapped is not False and (key := find_wrapper_key(structured)):
        values = list(map(_parse_json_or_text, parts))
        # The text of a list is one block for each item, which a script could not parse as one value.
        if structured[key] in (parts, values) or (is_wrapped and values in ([], [structured])):
            return clean_text(_format_value(structured[key]))
    if structured is not None and not _is_duplicated_in_text(structured, parts):
        parts.append(dump_compact_json(structured))
    return clean_text("\n".join(parts))


def find_wrapper_key(value: object) -> str | None:
    """Return the only key of `value` if it is a wrapper object."""
    return next((key for key in _WRAPPER_KEYS if isinstance(value, dict) and value.keys() == {key}), None)


def _format_block(block: object) -> str:
    if not isinstance(block, dict) or not isinstance(body := block.get("resource") or block, dict):
        return _format_value(block)
    if body.get("text") is not None:
        return _format_value(body["text"])
    label = truncate_text(" ".join(str(body[key]) for key in ("name", "uri", "mimeType") if body.get(key)), 500)
    if block.get("type") == "resource_link":
        return f"[Link: {label}]"
    if isinstance(data := body.get("blob") or body.get("data"), str):
        return f"[Binary {block.get('type')} left out: {label}, {len(data.rstrip('=')) * 3 // 4:,} bytes]"
    return _format_value(block)


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else dump_compact_json(value)


def _is_duplicated_in_text(structured: Any, parts: list[str]) -> bool:
    """Return whether `parts` already contain `structured`. Servers usually send both, and it should be billed once."""
    values = [_parse_json_or_text(part) for part in parts]
    candidates = [structured]
    if key := find_wrapper_key(structured):
        candidates.append(structured[key])
    return any(
        candidate in parts or candidate in values or (parts and candidate in (parts, values))
        for candidate in candidates
    )


def _parse_json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
