"""Detects a tool call that the model wrote as text. It is never run, because the text may quote a tool result."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

_NAME = r"[A-Za-z_][\w.-]{0,127}"
_ARGUMENT_KEYS = ("parameters", "arguments", "args", "input")
_USUAL_ARGUMENT_KEY = re.compile(r'"(?:parameters|arguments)"\s*:')
_CALL_KEYS = {"name", "type", "id", *_ARGUMENT_KEYS}
# The markup of chat templates, which reaches the text when a server's parser does not match the model.
_MARKUP = re.compile(
    r"<(?:\w+:)?(?:tool_call|function_call)s?[ >]|<function=|<invoke name=|\[TOOL_CALLS\]|<\|python_tag\|>"
    r"|<[|｜]?tool[_▁]calls?(?:[_▁](?:section_)?begin)?[|｜]?>|<\|channel\|>\w+ to="
)
_MARKUP_WINDOW = 200
_MAX_MARKUP_MATCHES = 20
_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]{1,200}`")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_JSON_LINE = re.compile(r"^[\[{]", re.MULTILINE)
# These match the start of the text, so the rest of the call may be broken.
_JSON_CALL_START = re.compile(rf'\[?\s*\{{\s*"name"\s*:\s*"({_NAME})"\s*,\s*"(?:{"|".join(_ARGUMENT_KEYS)})"\s*:')
_PYTHON_CALL_START = re.compile(rf"\[?(?:print\()?({_NAME})\((?:\w+\s*=|\{{|\))")
_NAMESPACE = re.compile(r"^(?:functions|default_api|tools)\.")
_SNAKE_CASE_NAME = re.compile(r"[a-z][a-z0-9]*(?:[_.][a-z0-9]+)+")


def is_text_call(text: str, is_tool: Callable[[str], bool], prompt: str) -> bool:
    """Return whether `text` contains a call to a name for which `is_tool` is true.

    An unknown name counts only in a reply that is all JSON with `parameters` or `arguments`, and only if `prompt`
    mentions neither that name nor JSON.
    """
    content = _FENCE.sub("", text).strip()
    names = _find_json_call_names(content)
    if (
        names
        and _USUAL_ARGUMENT_KEY.search(content)
        and "json" not in prompt.lower()
        and any(_SNAKE_CASE_NAME.fullmatch(name) and name not in prompt for name in names)
    ):
        return True
    names += _find_markup_names(_INLINE_CODE.sub("", content))
    if json_line := _JSON_LINE.search(content):
        names += _find_json_call_names(content[json_line.start() :])
    if json_start := _JSON_CALL_START.match(content):
        names.append(json_start[1])
    if content.endswith((")", ")]")) and (python_start := _PYTHON_CALL_START.match(content)):
        names.append(python_start[1])
    return any(is_tool(_NAMESPACE.sub("", name)) for name in names)


def _find_markup_names(text: str) -> Iterator[str]:
    for match in islice(_MARKUP.finditer(text), _MAX_MARKUP_MATCHES):
        yield from re.findall(_NAME, text[match.end() : match.end() + _MARKUP_WINDOW])


def _find_json_call_names(text: str) -> list[str]:
    """Return the called names, or an empty list unless all of `text` is JSON in the shape of tool calls."""
    try:
        value = json.loads(f"[{re.sub(r'(?<=})[ ;\n]+(?={)', ',', text)}]")
        return list(_read_call_names(value))
    except ValueError, RecursionError:
        return []


def _read_call_names(value: Any) -> Iterator[str]:
    match value:
        case list():
            for item in value:
                yield from _read_call_names(item)
        case {"tool_calls": nested} | {"function": nested} | {"function_call": nested}:
            yield from _read_call_names(nested)
        case {"name": str(name)} if value.keys() <= _CALL_KEYS and not value.keys().isdisjoint(_ARGUMENT_KEYS):
            yield name
        case _:
            raise ValueError("The value is not a tool call.")
