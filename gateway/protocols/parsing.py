"""What the request parsers share."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import orjson
from django.core.exceptions import ValidationError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from agents.models.users import MAX_USER_CHARACTERS, validate_user
from common.errors import InvalidField
from gateway.errors import UnsupportedParameter
from runtime.messages import ToolCall
from runtime.parameters import Parameters
from runtime.providers.wire import parse_tool_call
from runtime.requests import ModelRequest
from runtime.text.input_errors import InvalidInput, validate_input
from runtime.text.strings import truncate_text
from runtime.toolset import ToolSchema, ToolSet

_UNKNOWN_TAG = re.compile(r"Input tag ('.*') found using .* expected tags: (.*)", re.DOTALL)
_EMPTY_REQUEST = ModelRequest(())


def _check_user(user: str) -> str:
    try:
        validate_user(user)
    except ValidationError as error:
        raise ValueError(error.message) from None
    return user


type Json = dict[str, Any]
User = Annotated[str, Field(max_length=MAX_USER_CHARACTERS), AfterValidator(_check_user)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenCount = Annotated[int, Field(strict=True, gt=0, lt=2**31)]
Temperature = Annotated[float, Field(strict=True, ge=0, le=2)]
Probability = Annotated[float, Field(strict=True, ge=0, le=1)]
StopSequence = Annotated[str, Field(min_length=1, max_length=1_000)]
StopSequences = Annotated[list[StopSequence], Field(max_length=16)]


class Settings(BaseModel):
    """An object of parameters. An undeclared one is refused, because it might change the cost or the meaning."""

    # Frozen, so that pydantic need not copy an instance that is a default value.
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


class Block(BaseModel):
    """A part of the history. Undeclared fields are ignored, because clients send back whole reply objects."""


def validate_body[T](schema: type[T], body: object) -> T:
    """Raise an `InvalidField` that names the first wrong or unsupported parameter of `body`."""
    try:
        return validate_input(schema, body)
    except InvalidInput as error:
        if error.cause == "unknown key":
            raise UnsupportedParameter(error.path, "The gateway does not support this parameter.") from None
        if match := _UNKNOWN_TAG.fullmatch(error.cause):
            cause = f"The gateway does not support {truncate_text(match[1], 100)} here, only {match[2]}."
            raise UnsupportedParameter(error.path, cause) from None
        raise InvalidField(error.path, error.cause) from None


def dump_json(value: Any) -> str:
    """Keep the order of the keys: a model writes the properties of a schema in that order."""
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError as error:
        raise InvalidInput("", f"A JSON Schema cannot be encoded: {error}.") from None


def dump_tool_parameters(schema: Json | None) -> str:
    """OpenAI lets a tool omit its schema or the schema's type, which other providers require."""
    return dump_json(schema if schema and "type" in schema else {"type": "object", "properties": {}} | (schema or {}))


def build_tool_set(schemas: Iterable[ToolSchema], parameters: Parameters) -> ToolSet:
    """Return the tools in the client's order. Raises `InvalidField` if `parameters` require one that is missing."""
    tools = ToolSet(tuple(schemas))
    name_counts = Counter(schema.name for schema in tools.schemas)
    if len(name_counts) < len(tools):
        raise InvalidField("tools", f"Two tools are named '{name_counts.most_common(1)[0][0]}'.")
    if parameters.required_tool and parameters.required_tool not in name_counts:
        raise InvalidField("tool_choice", f"No tool is named '{parameters.required_tool}'.")
    if parameters.tool_choice == "required" and not tools:
        raise InvalidField("tool_choice", "Requires a tool call, but there are no tools.")
    return tools


def build_tool_call(call_id: str, name: str, arguments: Any) -> ToolCall:
    """Build a call of the history. Arguments that are not a JSON object become `{}`, as every provider needs one."""
    return parse_tool_call(_EMPTY_REQUEST, call_id, name, arguments)
