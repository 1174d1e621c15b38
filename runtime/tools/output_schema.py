"""A task's output schema: its instruction to the model, its strict form for providers, and validation of an answer."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

from runtime.text.strings import clean_json, dump_compact_json, measure_json_depth
from runtime.tools.limited_process import LIMITS_TEXT, ProcessLimitExceeded
from runtime.tools.schema import (
    MAX_DEPTH,
    SchemaNode,
    check_root_keywords,
    format_violations,
    load_schema,
    simplify_result_schema,
)
from runtime.tools.strict_schema import build_strict_schema, remove_placeholder_nulls
from runtime.tools.validation import find_violations

_FENCED_BLOCK = re.compile(r"^```(?:json)?(.*)```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
# Models often omit the offset, and the validator's message does not name the cause.
_TIME_VIOLATION = re.compile(r'is not a "(?:date-)?time"')
_UTC_OFFSET_HINT = " A time needs seconds and a UTC offset (RFC 3339), as in 09:30:00Z or 09:30:00+02:00."


class InvalidOutput(ValueError):
    """An answer does not match the output schema. The message is shown to the model."""


class OutputSchema:
    """Raises `UnusableSchema` if `schema` is not a valid JSON Schema."""

    def __init__(self, schema: object) -> None:
        self._source = load_schema(schema)
        check_root_keywords(self._source)
        self._source_json = json.dumps(self._source)

    @cached_property
    def instruction(self) -> str:
        return f"Your final answer must be only a JSON value of this schema:\n{dump_compact_json(self._source)}"

    @cached_property
    def strict_json(self) -> str:
        """The schema for a provider's own output format, or "" if the providers' common subset cannot express it."""
        return dump_compact_json(strict) if (strict := build_strict_schema(self._portable)) else ""

    @cached_property
    def _portable(self) -> SchemaNode:
        return simplify_result_schema(self._source)

    def parse_answer(self, text: str) -> str:
        """Return the JSON text of the valid value that `text` holds, or raise `InvalidOutput`."""
        json_text, parsed_value = extract_json(text)
        value = remove_placeholder_nulls(clean_json(parsed_value), [self._portable])
        try:
            violations = find_violations("explain", self._source_json, json.dumps(value), validate_formats=True)
        except ProcessLimitExceeded:
            raise InvalidOutput(f"It could not be validated within {LIMITS_TEXT}.") from None
        if violations:
            message = format_violations(violations, "answer")
            raise InvalidOutput(f"{message}.{_UTC_OFFSET_HINT if _TIME_VIOLATION.search(message) else ''}")
        # Redaction finds a secret only in the usual JSON encodings, so text with escapes is serialised again.
        return json_text if value == parsed_value and "\\" not in json_text else dump_compact_json(value)


@lru_cache(maxsize=64)
def load_output_schema(schema_json: str) -> OutputSchema:
    return OutputSchema(json.loads(schema_json))


def extract_json(text: str) -> tuple[str, Any]:
    """Return the JSON text and its value. It is all of `text`, or its only Markdown code block."""
    block = _FENCED_BLOCK.search(text) if text.count("```") == 2 else None
    json_text = block[1].strip() if block else text
    try:
        value = json.loads(json_text)
        if measure_json_depth(value) <= MAX_DEPTH:
            dump_compact_json(value)  # Raises ValueError for NaN and infinity.
            return json_text, value
    except RecursionError:
        pass
    except ValueError as error:
        raise InvalidOutput(f"It is not valid JSON: {error}.") from None
    raise InvalidOutput(f"It nests more than {MAX_DEPTH} levels deep.")
