"""Redacts secrets from displayed text and JSON: by known value, by pattern and by field name."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any
from urllib.parse import quote, quote_plus

from runtime.security.secret_patterns import Span, find_secret_spans, is_secret_field
from runtime.text.strings import dump_compact_json, truncate_text

MASK = "[redacted]"
# A shorter value, such as "true" or "admin", would mask ordinary text.
MIN_SECRET_LENGTH = 8
MAX_DEPTH = 100
# Enough to recognise any secret that begins before the end of a preview.
LOOKAHEAD_CHARACTERS = 4_096
_MAX_SAFE_STRING_LENGTH = 64
_MAX_SAFE_STRINGS = 200


@dataclass
class _CharacterBudget:
    """The characters of a JSON value that may still be shown. It never counts more than the serialised length."""

    remaining: int

    def take_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if self.remaining < 0:
                return
            self.remaining -= 1
            yield item


class Redactor:
    def __init__(self, secret_values: Iterable[str] = ()) -> None:
        # Each secret in every encoding that is masked.
        self.secret_values = {form for value in secret_values for form in _list_encodings(value.strip())}
        self._lookahead = max([LOOKAHEAD_CHARACTERS, *map(len, self.secret_values)])
        # Short strings known to hold no secret. The names of models, tools and fields recur in every event.
        self._safe_strings: set[str] = set()

    def redact_text(self, text: str) -> str:
        return self._mask_text(text, len(text))

    def redact_json(self, value: Any) -> Any:
        """Return a redacted copy of the JSON `value`."""
        return self._redact_value(value, "", MAX_DEPTH, _CharacterBudget(sys.maxsize))

    def preview_json(self, value: Any, max_length: int) -> Any:
        """Return a redacted copy of `value`, or its JSON truncated to `max_length` without reading the rest."""
        redacted = self._redact_value(value, "", MAX_DEPTH, _CharacterBudget(max_length))
        text = dump_compact_json(redacted)
        return redacted if len(text) <= max_length else truncate_text(text, max_length)

    def preview_text(self, text: str, max_length: int) -> str:
        """Return `text` redacted and truncated to `max_length`. Only its beginning is scanned."""
        if len(text) <= min(max_length, _MAX_SAFE_STRING_LENGTH) and text in self._safe_strings:
            return text
        # Masks are mostly shorter than their secrets, so more is read than can be shown.
        end = max_length + LOOKAHEAD_CHARACTERS // 4
        prefix = text[: end + self._lookahead]
        masked = self._mask_text(prefix, end) + ("…" if len(text) > end else "")
        return truncate_text(masked, max_length) if max_length > 0 else ""

    def redact_known_secrets(self, value: Any) -> Any:
        """Mask only `secret_values` in text or JSON. Used for answers, where a false positive would corrupt content."""
        # One search for each secret, however many strings there are.
        joined_strings = "\n".join(_iter_strings(value))
        present_secrets = [secret for secret in self.secret_values if secret in joined_strings]
        return _mask_secret_values(present_secrets, value) if present_secrets else value

    def _mask_text(self, text: str, end: int) -> str:
        """Return `text[:end]` redacted. All spans are found first, so one mask cannot hide another secret's keyword."""
        if text in self._safe_strings:
            return text[:end]
        spans = [*find_value_spans(self.secret_values, text), *find_secret_spans(text)]
        if not spans and len(text) <= _MAX_SAFE_STRING_LENGTH and len(self._safe_strings) < _MAX_SAFE_STRINGS:
            self._safe_strings.add(text)
        return mask_spans(text, spans, end)

    def _redact_value(self, value: Any, name: str, depth: int, budget: _CharacterBudget) -> Any:
        if isinstance(value, str):
            return self._redact_string(value, budget)
        if isinstance(value, Mapping | list | tuple) and not depth:
            return MASK
        if isinstance(value, Mapping):
            return self._redact_object(value, name, depth, budget)
        if isinstance(value, list | tuple):
            return [self._redact_value(item, name, depth - 1, budget) for item in budget.take_items(value)]
        return MASK if isinstance(value, int) and str(value) in self.secret_values else value

    def _redact_string(self, text: str, budget: _CharacterBudget) -> str:
        redacted = (
            self.redact_text(text)
            if len(text) <= budget.remaining
            else self.preview_text(text, max(budget.remaining, 0) + 1)
        )
        budget.remaining -= len(redacted)
        return redacted

    def _redact_object(
        self, fields: Mapping[Any, Any], name: str, depth: int, budget: _CharacterBudget
    ) -> dict[str, Any]:
        redacted: dict[str, Any] = {}
        for key, value in budget.take_items(fields.items()):
            # Headers and variables often come as {"name": ..., "value": ...}.
            label = str(fields.get("name") or fields.get("key") or key) if key == "value" else str(key)
            # In a JSON Schema, properties.password describes a password and holds none.
            is_schema_property = name == "properties" and isinstance(value, Mapping) and "type" in value
            redacted_key = self._redact_string(str(key), budget)
            if redacted_key in redacted:
                redacted_key += f" {len(redacted)}"
            is_secret = not is_schema_property and is_secret_field(label, value)
            redacted[redacted_key] = MASK if is_secret else self._redact_value(value, label, depth - 1, budget)
        return redacted


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in chain(value, value.values()) if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)


def _mask_secret_values(secrets: list[str], value: Any) -> Any:
    if isinstance(value, str):
        return mask_spans(value, list(find_value_spans(secrets, value)), len(value))
    if isinstance(value, Mapping):
        return {_mask_secret_values(secrets, key): _mask_secret_values(secrets, item) for key, item in value.items()}
    return [_mask_secret_values(secrets, item) for item in value] if isinstance(value, list) else value


def find_value_spans(secrets: Iterable[str], text: str) -> Iterator[Span]:
    for secret in secrets:
        end = 0
        while (start := text.find(secret, end)) >= 0:
            yield start, (end := start + len(secret))


def mask_spans(text: str, spans: list[Span], end: int) -> str:
    pieces: list[str] = []
    offset = 0
    for span_start, span_end in sorted(spans):
        if span_start >= end:
            break
        if span_start > offset or not pieces:
            pieces += [text[offset:span_start], MASK]
        offset = max(offset, span_end)
    return "".join([*pieces, text[offset:end]])


def _list_encodings(secret: str) -> set[str]:
    """Return `secret` and its encodings in JSON, nested JSON and URLs."""
    if len(secret) < MIN_SECRET_LENGTH:
        return set()
    if re.fullmatch(r"[\w.-]+", secret, re.ASCII):
        return {secret}
    escaped = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    raw = secret.encode(errors="replace")
    scheme, _, credential = secret.partition(" ")
    return {
        secret,
        *escaped,
        *(form.replace("/", "\\/") for form in escaped),
        *(json.dumps(form, ensure_ascii=False)[1:-1] for form in escaped),
        quote(raw),
        quote(raw, safe=""),
        quote_plus(raw),
        *(_list_encodings(credential) if scheme.lower() in {"bearer", "basic", "token"} else ()),
    }
