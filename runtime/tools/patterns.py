"""The syntax of the glob patterns in tool policies and approval rules."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping

from runtime.text.input_errors import InvalidInput

_NAME_CHARACTER = r"[\w.:/@-]"
_GLOB = re.compile(rf"(?:{_NAME_CHARACTER}|[*?]|\[!?{_NAME_CHARACTER}+\])*")
_CHARACTER_SET = re.compile(r"\[!?([^\]]*)\]")
_CHARACTER_RANGE = re.compile(r"(.)-(.)")


def _extract_valid_prefix(pattern: str) -> str:
    match = _GLOB.match(pattern)
    return match[0] if match else ""


def _find_syntax_error(pattern: str) -> str | None:
    if (index := len(_extract_valid_prefix(pattern))) < len(pattern):
        return (
            f"is not a tool name or a glob: unexpected {pattern[index]!r} at character {index + 1}. "
            "Use letters, digits, _ . - : / @ and the wildcards *, ? and [abc]"
        )
    for members in _CHARACTER_SET.findall(pattern):
        for first, last in _CHARACTER_RANGE.findall(members):
            if first > last:
                return f"has the empty character range {first}-{last}"
    return None


def validate_patterns(pattern_lists: Mapping[str, Iterable[str]]) -> None:
    """Raise `InvalidInput` for the first malformed pattern, with a path such as `deny[2]`."""
    for list_name, patterns in pattern_lists.items():
        for index, pattern in enumerate(patterns):
            if cause := _find_syntax_error(pattern):
                raise InvalidInput(f"{list_name}[{index}]", cause)


def add_valid_prefixes(patterns: Iterable[str]) -> tuple[str, ...]:
    """Make a stored `deny` or `require` list fail closed: `refund(amount>100)` also matches `refund`."""
    expanded = (variant for pattern in patterns for variant in (pattern, _extract_valid_prefix(pattern.strip())))
    return tuple(dict.fromkeys(filter(None, expanded)))


def find_unmatched_patterns(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    return [
        pattern
        for pattern in dict.fromkeys(patterns)
        if pattern not in names and not any(map(re.compile(fnmatch.translate(pattern)).match, names))
    ]
