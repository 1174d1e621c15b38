"""Validates a reply's tool calls, and enforces the strict schemas that the model's provider could not."""

import json
from dataclasses import replace

from runtime.providers.failures import FailureReason, ProviderFailure
from runtime.requests import ModelRequest, Reply
from runtime.text.strings import clean_json
from runtime.tools.limited_process import LIMITS_TEXT, ProcessLimitExceeded
lazy from runtime.tools import output_schema, validation  # Most requests need no validator.


def find_unenforced_schema(request: ModelRequest, sent_request: ModelRequest) -> str:
    """Return the schema of the strict response format of `request` if `sent_request` lacks it, or else ""."""
    response_format = request.parameters.response_format
    if response_format and response_format.strict and not sent_request.parameters.response_format:
        return response_format.schema
    return ""


def validate_reply(reply: Reply, request: ModelRequest, sent_request: ModelRequest) -> Reply:
    """Return `reply`, without any code fence around JSON that it has validated. Raises `ProviderFailure`."""
    message = reply.message
    has_malformed_call = message.defect == "malformed_call" or any(call.problem for call in message.calls)
    if has_malformed_call and request.rejects_malformed_calls:
        raise _build_failure(reply, "the model wrote a tool call that could not be parsed")
    if message.calls and request.tools.has_strict_tool and not sent_request.tools.has_strict_tool:
        schemas = {tool.name: tool.parameters for tool in request.tools.schemas if tool.strict}
        for call in message.calls:
            if call.name in schemas:
                _check_instance(reply, schemas[call.name], call.parsed_arguments(), "a tool call")
    # A provider's own enforcement also ends at the output limit or a stop sequence.
    is_whole_answer = reply.complete and not (message.calls or reply.stop_sequence)
    if not (is_whole_answer and (schema := find_unenforced_schema(request, sent_request))):
        return reply
    try:
        json_text, value = output_schema.extract_json(message.text)
    except output_schema.InvalidOutput:
        raise _build_failure(reply, "the answer is not valid JSON") from None
    _check_instance(reply, schema, clean_json(value), "the answer")
    return replace(reply, message=replace(message, text=json_text))


def _check_instance(reply: Reply, schema: str, instance: object, subject: str) -> None:
    try:
        violations = validation.find_violations("validate", json.dumps(json.loads(schema)), json.dumps(instance))
    except ProcessLimitExceeded:
        raise _build_failure(reply, f"{subject} could not be validated within {LIMITS_TEXT}") from None
    if violations:
        raise _build_failure(reply, f"{subject} does not match its strict schema")


def _build_failure(reply: Reply, detail: str) -> ProviderFailure:
    """`detail` is stored in the ledger, so it must quote neither the request nor the reply."""
    return ProviderFailure(FailureReason.INVALID_OUTPUT, detail, maybe_billed=True, usage=reply.usage)
