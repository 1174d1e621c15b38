"""Untrusted JSON: parsed within limits, sanitised once, and stored as a known type."""

import json
import math
import re
from itertools import islice
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models

from runtime.text.strings import clean_parsed_json, dump_compact_json, measure_json_depth

MAX_DEPTH = 32
MAX_FIELD_CHARACTERS = 100_000
FIELD_LIMIT_MESSAGE = f"Must be at most {MAX_FIELD_CHARACTERS:,} characters of JSON."
# For a text field of the API or the admin that declares no `max_length`.
DEFAULT_MAX_CHARACTERS = 2_000
# A parsed value takes up to about 200 bytes of memory, however short its JSON is.
MAX_VALUES = 1_000_000

# Matches up to the next `[`, `{` or `,` outside a string, or to the end. It never fails or backtracks, so it is linear.
_VALUE_SEPARATOR = re.compile(r"""(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+"?)*+(?:[\[{,]|\Z)""", re.DOTALL)


def _parse_finite_float(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError("numbers must be finite")
    return number


def _has_too_many_values(text: str, max_values: int) -> bool:
    """Return whether the arrays and objects in `text` have over `max_values` members, without parsing it.

    An empty container counts as one.
    """
    if sum(map(text.count, "[{,")) <= max_values:
        return False
    excess = next(islice(_VALUE_SEPARATOR.finditer(text), max_values, None), None)
    return excess is not None and excess.end() < len(text)


def parse_json(document: str | bytes, max_values: int = MAX_VALUES) -> Any:
    """Parse and sanitise `document`. Raise `ValueError` if it is invalid, or exceeds `max_values` or `MAX_DEPTH`."""
    text = document if isinstance(document, str) else document.decode(json.detect_encoding(document), "surrogatepass")
    if _has_too_many_values(text, max_values):
        raise ValueError(f"it holds more than {max_values:,} values")
    try:
        value = json.loads(text, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)
        # Freed before cleaning copies the strings. It can take four bytes for each byte of `document`.
        del text
        if measure_json_depth(value) <= MAX_DEPTH:
            return clean_parsed_json(value, document)
    except RecursionError:
        pass
    raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")


def count_string_characters(value: Any) -> int:
    """Return the total length of the keys and strings in the parsed JSON `value`."""
    pending, character_count = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, str):
            character_count += len(item)
    return character_count


def exceeds_field_limit(value: Any) -> bool:
    """Return whether the compact JSON of `value` is too long. Counting first avoids serialising a huge string."""
    return count_string_characters(value) > MAX_FIELD_CHARACTERS or len(dump_compact_json(value)) > MAX_FIELD_CHARACTERS


def validate_json_size(value: Any) -> None:
    if exceeds_field_limit(value):
        raise ValidationError(FIELD_LIMIT_MESSAGE)


class JsonFormField(forms.JSONField):
    def __init__(self, *, json_type: type, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.json_type = json_type
        self.widget.attrs["rows"] = 4

    def to_python(self, value: Any) -> Any:
        if not isinstance(value, str):
            return self.json_type() if value is None else value
        try:
            return parse_json(value, MAX_FIELD_CHARACTERS) if value.strip() else self.json_type()
        except ValueError as error:
            raise ValidationError(f"This is not valid JSON: {error}.") from None

    def validate(self, value: Any) -> None:
        # Django skips the model's validators for null, "" and [].
        _check_json_type(value, self.json_type)
        validate_json_size(value)

    def bound_data(self, data: Any, initial: Any) -> Any:
        """Redisplay an invalid form's text exactly as it was typed."""
        return initial if self.disabled else forms.fields.InvalidJSONInput(data or "")


def _check_json_type(value: Any, json_type: type) -> None:
    if not isinstance(value, json_type):
        raise ValidationError("Must be an object." if json_type is dict else "Must be a list.")


class JsonField(models.JSONField):
    """JSON that people edit: an object when `default=dict`, a list when `default=list`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.default_validators = [self._check_value]

    def _check_value(self, value: Any) -> None:
        _check_json_type(value, self.default)
        validate_json_size(value)

    def formfield(self, *_: Any, **kwargs: Any) -> Any:
        return super().formfield(**{"form_class": JsonFormField, "json_type": self.default} | kwargs)
