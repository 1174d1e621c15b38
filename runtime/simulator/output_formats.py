"""Structured output: the schemas that a provider rejects, and the format's place in the cached prefix."""

from collections.abc import Iterator

import orjson

from runtime.simulator import checks
from runtime.simulator.checks import Json
from runtime.simulator.errors import require
from runtime.simulator.prompt import ParsedPrompt
from runtime.simulator.tool_schemas import iterate_subschemas

_UNSUPPORTED_KEYWORDS = {
    "openai": checks.split_names("allOf not if then else"),
    "anthropic": checks.split_names("oneOf not minimum maximum exclusiveMinimum exclusiveMaximum multipleOf maxItems"),
}


def read_output_format(prompt: ParsedPrompt, protocol: str, body: Json) -> None:
    """Add the request's output schema as the first block, so that another format matches no cached prefix."""
    path = {"chat": "response_format", "responses": "text.format", "messages": "output_config.format"}[protocol]
    output_format = body
    for key in path.split("."):
        output_format = checks.require_type(output_format.get(key) or {}, dict, path)
    if output_format.get("type") == "json_object":
        require(protocol != "messages", f"{path}.type: Input should be 'json_schema'", param=path)
        mentions_json = b"json" in orjson.dumps(body.get("messages") or body.get("input")).lower()
        message = f"The messages must contain the word 'json' to use '{path}' of type 'json_object'."
        require(mentions_json or prompt.model.provider != "openai", message, param=path)
    if output_format.get("type") != "json_schema":
        return
    if protocol == "chat":
        path = f"{path}.json_schema"
        output_format = checks.require_type(output_format.get("json_schema"), dict, path)
    if protocol == "messages":
        checks.reject_unknown_fields(output_format, ("type", "schema"), path)
    else:
        checks.require_identifier(output_format.get("name"), 64, f"{path}.name")
    schema = checks.require_type(output_format.get("schema"), dict, f"{path}.schema")
    provider = prompt.model.provider
    if provider == "anthropic" or output_format.get("strict"):
        check_strict_schema(provider, schema, f"{path}.schema")
    prompt.conversation.output_schema = schema
    prompt.add_block("format", orjson.dumps(schema).decode())


def check_strict_schema(provider: str, schema: Json, path: str) -> None:
    """Reject a `schema` that `provider` cannot enforce."""
    if provider not in _UNSUPPORTED_KEYWORDS:
        return
    require(provider != "openai" or schema.get("type") == "object", f"{path}: The root must be an object.")
    for node_path, node in iterate_subschemas(schema, path):
        error = next(_find_errors(provider, node), None)
        require(error is None, f"Invalid schema: {error} Found at {node_path}.", param=path)


def _find_errors(provider: str, node: Json) -> Iterator[str]:
    for keyword in sorted(node.keys() & _UNSUPPORTED_KEYWORDS[provider]):
        yield f"'{keyword}' is not supported."
    if provider == "anthropic" and {"type", "anyOf"} <= node.keys():
        yield "'type' cannot be used with 'anyOf'."
    if node.get("type") == "object":
        if node.get("additionalProperties") is not False:
            yield "'additionalProperties' must be false."
        if provider == "openai" and set(node.get("required", ())) != node.get("properties", {}).keys():
            yield "'required' must list every property."
