"""The exception for invalid structured input, with the path and the cause of the error."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self, overload

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from runtime.text.strings import clean_text, truncate_text

_CAUSE_BY_ERROR_TYPE = {
    "missing": "is required",
    "missing_argument": "is required",
    "extra_forbidden": "unknown key",
    "unexpected_keyword_argument": "unknown key",
    "model_type": "should be an object",
    "dataclass_type": "should be an object",
    "dict_type": "should be an object",
    "list_type": "should be a list",
    "tuple_type": "should be a list",
    "frozen_set_type": "should be a list",
    "date_from_datetime_parsing": "should be a valid date, written like 2027-01-31",
}
# Pydantic's messages start with a Python type, as in "Tuple should have at most 10 items after validation, not 11".
_PYDANTIC_BOILERPLATE = re.compile(r"^\w+ (input )?(?=should )| after validation")


class InvalidInput(ValueError):
    """`path` has the form `allOf[1].kind`, and is empty if the error concerns the whole input."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}" if self.path else self.cause

    def prepend_path(self, parent: str) -> Self:
        """Return the same error with `parent` prepended to its `path`."""
        separator = "." if parent and self.path and not self.path.startswith("[") else ""
        return type(self)(parent + separator + self.path, self.cause)


def format_path(segments: Iterable[str | int]) -> str:
    parts = (
        f"[{segment}]" if isinstance(segment, int) else f".{truncate_text(clean_text(segment), 100)}"
        for segment in segments
    )
    return "".join(parts).removeprefix(".")


@overload
def validate_input[T](schema: TypeAdapter[T], data: object) -> T: ...
@overload
def validate_input[T](schema: type[T], data: object) -> T: ...
def validate_input(schema: Any, data: object) -> Any:
    """Validate `data` against `schema` with pydantic, and raise the first error as `InvalidInput`."""
    adapter = schema if isinstance(schema, TypeAdapter) else _get_type_adapter(schema)
    try:
        return adapter.validate_python(data)
    except ValidationError as error:
        # A misspelt key is also a missing one; naming the misspelling helps more.
        first_error = min(
            error.errors(include_url=False),
            key=lambda details: _CAUSE_BY_ERROR_TYPE.get(details["type"]) != "unknown key",
        )
        # pydantic's own error quotes the input, which may hold a secret.
        raise _convert_error(first_error).prepend_path(format_path(_iter_path_segments(first_error, data))) from None


@cache
def _get_type_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _convert_error(details: ErrorDetails) -> InvalidInput:
    error = details.get("ctx", {}).get("error")
    if isinstance(error, InvalidInput):
        return error
    if isinstance(error, ValueError):
        return InvalidInput("", str(error))
    return InvalidInput("", _CAUSE_BY_ERROR_TYPE.get(details["type"]) or _PYDANTIC_BOILERPLATE.sub("", details["msg"]))


def _iter_path_segments(details: ErrorDetails, data: object) -> Iterator[str | int]:
    """Yield the segments of the error's location, without the labels that pydantic adds for the members of a union."""
    location = details["loc"]
    for depth, segment in enumerate(location, 1):
        if isinstance(data, Mapping) and segment in data:  # noqa: SIM114 (separate, so that the index type narrows)
            data = data[segment]
        elif isinstance(data, Sequence) and isinstance(segment, int) and segment < len(data):
            data = data[segment]
        elif depth < len(location) or not details["type"].startswith("missing"):
            continue
        yield segment
