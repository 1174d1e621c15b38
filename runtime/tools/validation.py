"""Runs JSON Schema validation at a bounded cost, whoever wrote the schema.

The validator holds the GIL and cannot be interrupted. An operation runs in this process only if its cost is known
to be small; any other runs in a child process that has CPU and memory limits.
"""

import json
import re
from typing import Literal

from runtime.tools import validator_process
from runtime.tools.limited_process import ProcessPool
from runtime.tools.validator_process import Violation, run_operation

# Without these keywords each schema node is applied at most once to each instance node.
# A property of the same name matches too, which only costs a round trip to the child process.
_SUPERLINEAR_KEYWORD = re.compile(
    r'"(?:pattern|patternProperties|format|\$ref|\$dynamicRef|\$recursiveRef|uniqueItems|multipleOf'
    r'|unevaluatedItems|unevaluatedProperties|contentEncoding|contentMediaType)":'
)
_MAX_IN_PROCESS_SCHEMA_LENGTH = 10_000
# The length of the schema's JSON multiplied by the length of the instance's.
_MAX_IN_PROCESS_COST = 1_000_000

_pool = ProcessPool(validator_process.__name__)


def find_violations(
    operation: Literal["compile", "validate", "explain"],
    schema_json: str,
    instance_json: str = "null",
    *,
    validate_formats: bool | None = None,
) -> list[Violation]:
    """Run `operation` and return the violations. Raises `ProcessLimitExceeded`.

    `schema_json` and `instance_json` must be the output of `json.dumps` with its default options. By default the
    schema's draft decides whether `format` is validated.
    """
    if (
        len(schema_json) <= _MAX_IN_PROCESS_SCHEMA_LENGTH
        and len(schema_json) * len(instance_json) <= _MAX_IN_PROCESS_COST
        and not _SUPERLINEAR_KEYWORD.search(schema_json)
    ):
        return run_operation(operation, json.loads(schema_json), json.loads(instance_json), validate_formats)
    violations = _pool.send_request(f'["{operation}",{schema_json},{instance_json},{json.dumps(validate_formats)}]')
    return [(path, message) for path, message in violations]
