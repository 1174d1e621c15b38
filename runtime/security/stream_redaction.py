"""Masks known secrets in text that arrives in pieces."""

import re

from runtime.security.redaction import Redactor, find_value_spans, mask_spans

# A client can observe which text is held back. If that depended on every character of a secret, it could have a model
# write guesses and recover the secret one character at a time. So only this many characters are compared exactly.
_COMPARED_CHARACTERS = 3
_INVISIBLE_OR_NON_ASCII = re.compile(r"[^ -~]")
_VISIBLE_TO_X = b" " * 33 + b"x" * 223


class StreamRedactor:
    """The joined output is always a prefix of `Redactor.redact_known_secrets` applied to the whole text."""

    def __init__(self, redactor: Redactor) -> None:
        self._secrets = redactor.secret_values
        self._held_text = ""

    def redact_delta(self, delta: str) -> str:
        """Return the text that is safe to show after `delta`. A suffix that may begin a secret is held back."""
        text = self._held_text + delta
        end = min((_find_partial_match(secret, text) for secret in self._secrets), default=len(text))
        spans = sorted(find_value_spans(self._secrets, text), reverse=True)
        for span_start, span_end in spans:
            # Adjacent and overlapping secrets share one mask.
            if span_start < end <= span_end:
                end = span_start
        self._held_text = text[end:]
        return mask_spans(text, spans, end)


def _find_partial_match(secret: str, text: str) -> int:
    """Return the start of the longest suffix of `text` that may be an incomplete `secret`, or else `len(text)`.

    Such a suffix begins as `secret` does, and has its ASCII words at the same offsets.
    """
    tail, prefix = text[1 - len(secret) :], secret[:_COMPARED_CHARACTERS]
    if (start := tail.find(prefix)) >= 0:
        secret_layout, tail_layout = _build_word_layout(secret), _build_word_layout(tail)
        while start >= 0:
            if secret_layout.startswith(tail_layout[start:]):
                return len(text) - len(tail) + start
            start = tail.find(prefix, start + 1)
    return len(text) - max(length for length in range(len(prefix)) if tail.endswith(prefix[:length]))


def _build_word_layout(text: str) -> bytes:
    """Return one byte for each character of `text`: "x" for a visible ASCII character, and otherwise a space."""
    return _INVISIBLE_OR_NON_ASCII.sub(" ", text).encode().translate(_VISIBLE_TO_X)
