"""Detects undeclared secrets by their pattern and by the name to which they are assigned.

One pass finds which keywords a text contains, and only their patterns run. Each pattern consumes what it scans, or has
a bounded lookahead, so the time is linear in any input.
"""

import re
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from ahocorasick_rs import BytesAhoCorasick, Implementation

from runtime.search.tokenizer import lowercase_preserving_offsets
from runtime.security.credential_formats import INFIXED_TOKENS, PREFIXED_TOKENS
from runtime.security.prose import is_prose

type Span = tuple[int, int]


def _compile_token_pattern(prefix: str, body_pattern: str) -> tuple[str, re.Pattern[str]]:
    """Return the keyword and pattern of a token that starts a word, or follows an escape such as `%20`."""
    literal = re.escape(prefix)
    starts_word = rf"(?:(?<![A-Za-z0-9]{literal})|(?<=\\[nrt]{literal})|(?<=%..{literal})|(?<=\\u....{literal}))"
    return prefix.lower(), re.compile(rf"{literal}{starts_word}{body_pattern}", re.ASCII)


# Pairs of a lower-case keyword and its pattern. Group 1, if there is one, is the secret part.
_PATTERNS = (
    *(
        _compile_token_pattern(prefix, body_pattern)
        for prefixes, body_pattern in PREFIXED_TOKENS.items()
        for prefix in prefixes.split("|")
    ),
    *((infix.lower(), re.compile(pattern, re.ASCII)) for infix, pattern in INFIXED_TOKENS.items()),
    # An upper-case letter after a lower-case letter or a digit distinguishes base64 from a word.
    _compile_token_pattern(
        "Basic ", r"(?=[\w+/]{0,64}?[a-z0-9][A-Z])([A-Za-z0-9+/]{6,}+=+|(?:[A-Za-z0-9+/]{4}){3,}+(?![\w+/]))"
    ),
    ("eyj", re.compile(r"(eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*|eyJ[\w-]{8,}+\.eyJ[\w-]*)|eyJ[\w-]*", re.ASCII)),  # JWT
    ("-----begin", re.compile(r"-----BEGIN[A-Z ]{1,20}PRIVATE KEY[A-Z ]{0,6}-----(?s:.*?)(?:-----END[A-Z ]*-*|\Z)")),
    # A password in a URL. A port that a query parameter follows is not one.
    ("@", re.compile(r":\\?/\\?/[^\s/:\"'\\]{0,256}+:(?!\d{1,5}\?\w{1,64}=)([^\s/\"\\]{1,2048})@")),
)
_PATTERNS_BY_KEYWORD = {
    keyword: [pattern for pattern_keyword, pattern in _PATTERNS if pattern_keyword == keyword]
    for keyword, _ in _PATTERNS
}

# The patterns from here on read lower-case text.
_BEARER = re.compile(r"bearer(?: +|%20)((?![a-z/-]{1,19}\.?(?![\w.~+/=-]))[\w.~+/=-]{8,})", re.ASCII)

_NAME_SUFFIXES = ("key", "token", "secret", "pass", "pwd", "auth", "cookie", "credential", "signature")
_ASSIGNMENT_TAIL = (
    r"(?P<name>(?:word|wd|phrase|orization)?+s?+)(?:(?P<close>\\{0,7}[\"'])|\*\*)?[ \t]{0,8}"
    # Markdown's bold marker closes before or after the sign.
    r"(?P<sign>=>|[:=](?![:=]))(?:\*\*(?= ))?[ \t]*+"
)
_ASSIGNMENTS = tuple((ending, re.compile(ending + _ASSIGNMENT_TAIL)) for ending in _NAME_SUFFIXES)
_SECRET_NAME = re.compile(
    r"""(?: pass(?:word|wd|phrase)s? | (?:^|_)(?:db|smtp|user|admin)_pass | (?:^|_)pwd | secrets? | token
          | (?:api|access|secret|private|signing|encryption|master|account|subscription|auth)_?keys?
          | (?:access|refresh|auth|api)_?tokens | authorization | (?:^|_)auth | (?:^|_)cookie | credentials?
          | (?:amz|goog)_signature )$""",
    re.VERBOSE,
)
_NON_SECRET_NAME = re.compile(
    r"(?:page|paging|pagination|next|continuation|cursor|sync|idempotency|(?:^|_)(?:per|max|first|last|eos|bos|pad))"
    r"_?token$|^(?:is|has|use|requires?)_"
)
_NAME_CHARACTERS = string.ascii_lowercase + string.digits + "_-"
_QUOTE = re.compile(r"(?:b(?=['\"]))?(\\{0,7}[\"'])")
_BARE_VALUE = re.compile(
    r"""\[\s{0,64}\\{0,7}["'][^\]]*\]?          # a list of strings
      | (?![{\[])(?:[,;})\]]*+[^\s"'&\\,;})\]])++  # anything else, less the punctuation after it""",
    re.VERBOSE,
)
_HEADER_VALUE = re.compile(r"[^\r\n\"'\\{\[][^\r\n\"'\\]*")
_NO_VALUE = re.compile(r"(?:null|none|true|false)\b")
_COUNT = re.compile(r"\d{1,7}\b(?![-:/])")

_KEYWORDS = (*_PATTERNS_BY_KEYWORD, "bearer", *_NAME_SUFFIXES)
_KEYWORD_MATCHER = BytesAhoCorasick([keyword.encode() for keyword in _KEYWORDS], implementation=Implementation.DFA)


def find_secret_spans(text: str) -> Iterator[Span]:
    lowered = lowercase_preserving_offsets(text)
    if keywords := _find_keywords(lowered):
        yield from _find_pattern_spans(text, lowered, keywords)
        yield from _find_assignment_spans(text, lowered, keywords)


def _find_keywords(lowered: str) -> set[str]:
    # A list of every occurrence in a huge text could take far more memory than the text.
    if len(lowered) > 100_000:
        return {keyword for keyword in _KEYWORDS if keyword in lowered}
    matches = _KEYWORD_MATCHER.find_matches_as_indexes(lowered.encode(errors="replace"), overlapping=True)
    return {_KEYWORDS[index] for index, _, _ in matches}


def _find_pattern_spans(text: str, lowered: str, keywords: set[str]) -> Iterator[Span]:
    searches = [pattern.finditer(text) for keyword in keywords for pattern in _PATTERNS_BY_KEYWORD.get(keyword, ())]
    if "bearer" in keywords:
        searches.append(_BEARER.finditer(lowered))
    for match in chain.from_iterable(searches):
        if match[match.re.groups]:
            yield match.span(match.re.groups)


@lru_cache(maxsize=1_024)
def _is_secret_name(name: str) -> bool:
    name = name.lower().replace("-", "_").replace(" ", "_").replace(".", "_")
    return bool(_SECRET_NAME.search(name)) and not _NON_SECRET_NAME.search(name)


def is_secret_field(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or value in ("", [], {}) or not _is_secret_name(name[-64:]):
        return False
    return not (isinstance(value, int | float) and name.lower().endswith("token") and value < 10**7)


def _find_assignment_spans(text: str, lowered: str, keywords: set[str]) -> Iterator[Span]:
    """Yield the spans of secret values in `name=value`, `name: value` and JSON embedded in `text`."""
    for ending, assignment in _ASSIGNMENTS:
        offset = 0
        while ending in keywords and (match := assignment.search(lowered, offset)):
            offset = match.end()
            if span := _find_assigned_secret(text, lowered, match):
                yield span
                offset = span[1]


def _find_assigned_secret(original: str, text: str, assignment: re.Match[str]) -> Span | None:
    label = text[max(assignment.start() - 32, 0) : assignment.end("name")]
    name = label[len(label.rstrip(_NAME_CHARACTERS)) :]
    # A bare "key" is judged with the words before it, as in "API key: ...".
    if not _is_secret_name(label if name == "key" else name):
        return None
    start = assignment.end()
    if opening := _QUOTE.match(text, start):
        return _find_quoted_span(text, opening)
    is_label = assignment["sign"] == ":" and not assignment["close"]
    in_prose = is_label and is_prose(original, name, assignment.end("name") - len(name), start)
    if in_prose or _NO_VALUE.match(text, start) or (name.endswith("token") and _COUNT.match(text, start)):
        return None
    spans_line = (name.endswith(("authorization", "cookie")) and not assignment["close"]) or (
        is_label and name.endswith("passphrase")
    )
    value = (_HEADER_VALUE if spans_line else _BARE_VALUE).match(text, start)
    return value.span() if value else None


def _find_quoted_span(text: str, opening: re.Match[str]) -> Span | None:
    """Return the span up to the closing quote or, in truncated text, up to the end of the line."""
    # Each level of nesting doubles the backslashes: n before a closing quote, 2n + 1 before an escaped one.
    depth, quote_mark = len(opening[1]) - 1, opening[1][-1]
    closing = re.compile(rf"(?<!\\)(?:\\{{{2 * depth + 2}}})*+(\\{{{depth}}}{quote_mark})|(\n|\Z)")
    match = closing.search(text, opening.end())
    end = match.start(match.lastindex or 0) if match else len(text)
    return (opening.end(), end) if end > opening.end() else None
