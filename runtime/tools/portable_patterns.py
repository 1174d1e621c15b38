"""The subset of regular expression syntax that every provider accepts in a `pattern`.

OpenAI compiles patterns with Python's `re` and rejects lookaround. xAI rejects Unicode properties, word boundaries
and backreferences, and matches a pattern against the whole string.
"""

import re

_ESCAPED_LITERAL = r"\\(?:[nrtf]|x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|[!-/:-@\[-`{-~])"
_SHORTHAND_CLASS = r"\\[dDwWsS]"
_CLASS_LITERAL = rf"(?:{_ESCAPED_LITERAL}|[^\\\[\]])"
# A hyphen is a range between two literals, or the last character of its class.
_CLASS_ITEM = rf"(?:{_CLASS_LITERAL}-{_CLASS_LITERAL}|(?:{_CLASS_LITERAL}|{_SHORTHAND_CLASS})(?!-[^\]]))"
_ATOM = rf"(?:{_ESCAPED_LITERAL}|{_SHORTHAND_CLASS}|\[\^?+{_CLASS_ITEM}++\]|[^\\\[\](){{}}|^$*+?])"
_QUANTIFIER = r"(?:[*+?]|\{[0-9]{1,4}(?:,[0-9]{0,4})?\})\??"
# The last alternative matches any unsupported syntax.
_TOKEN = re.compile(rf"(?:{_ATOM}|\))(?:{_QUANTIFIER})?|\((?:\?:)?|[|^$]|(?P<unsupported>.)", re.DOTALL)


def build_portable_pattern(pattern: str) -> str | None:
    """Return an equivalent of `pattern` that also holds as a whole-string match, or None if there is none."""
    branches: list[list[str]] = [[]]
    depth = 0
    for match in _TOKEN.finditer(pattern):
        token = match[0]
        depth += token.startswith("(") - token.startswith(")")
        if match["unsupported"] or depth < 0:
            return None
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    if depth or any({"^", "$"} & {*branch[1:-1]} for branch in branches):
        return None
    return "|".join(map(_pad_branch, branches))


def _pad_branch(tokens: list[str]) -> str:
    prefix = "" if tokens[:1] in (["^"], [".*"]) else ".*"
    suffix = "" if tokens[-1:] in (["$"], [".*"]) else ".*"
    return "".join([prefix, *tokens, suffix])
