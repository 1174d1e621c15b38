"""JSON Schema validation, in this process or as a limited process."""

from itertools import islice
from typing import Any

import jsonschema_rs

from runtime.tools.limited_process import serve_requests

_MAX_ERROR_COUNT = 3
_MAX_MESSAGE_LENGTH = 1000

# The path of the invalid value, and the message.
Violation = tuple[list[str | int], str]


def run_operation(operation: str, schema: Any, instance: Any, validate_formats: bool | None) -> list[Violation]:
    """`compile` checks `schema`. `validate` only detects an invalid `instance`; `explain` also describes why."""
    try:
        validator = jsonschema_rs.validator_for(
            schema, offline=True, mask="the value", validate_formats=validate_formats
        )
        if operation == "explain":
            return list(map(_describe_error, islice(validator.iter_errors(instance), _MAX_ERROR_COUNT)))
        return [] if operation == "compile" or validator.is_valid(instance) else [([], "")]
    except jsonschema_rs.ValidationError as error:
        return [_describe_error(error)]
    except ValueError as error:
        return [([], str(error)[:_MAX_MESSAGE_LENGTH])]


def _describe_error(error: jsonschema_rs.ValidationError) -> Violation:
    return error.instance_path, error.message[:_MAX_MESSAGE_LENGTH]


if __name__ == "__main__":
    serve_requests(run_operation)
