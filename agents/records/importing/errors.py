"""Import errors, collected by line so that one attempt reports many."""

from collections.abc import Iterator
from contextlib import contextmanager

from common.api.errors import MAX_LISTED_CAUSES
from common.errors import ApiError, TooLarge
from runtime.text.strings import clean_text, truncate_text


def quote_value(value: object) -> str:
    return f"“{truncate_text(clean_text(str(value)), 60)}”"


def build_limit_error(unit: str, limit: int) -> TooLarge:
    return TooLarge(f"The file has more than {limit:,} {unit}. Split it, and import each part.")


def build_line_error(line: int, cause: str) -> ApiError:
    return ApiError(f"Line {line}: {cause}", fields={f"line {line}": [cause]})


class RowErrorCollector:
    def __init__(self) -> None:
        self._messages_by_line: dict[int, list[str]] = {}

    @contextmanager
    def capture_errors(self, line: int) -> Iterator[None]:
        """Record an API error that the block raises under `line` and suppress it, up to `MAX_LISTED_CAUSES` lines."""
        try:
            yield
        except ApiError as error:
            self._messages_by_line.setdefault(line, []).append(error.message)
            if len(self._messages_by_line) == MAX_LISTED_CAUSES:
                self.raise_if_any()

    def raise_if_any(self) -> None:
        if line_errors := sorted(self._messages_by_line.items()):
            message = " ".join(f"Line {line}: {' '.join(causes)}" for line, causes in line_errors)
            raise ApiError(message, fields={f"line {line}": causes for line, causes in line_errors}) from None
