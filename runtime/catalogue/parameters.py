"""The `parameters` key of a provider or model: which request parameters it takes."""

from typing import Annotated, Literal

from pydantic import Field

type SamplingName = Literal["temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed"]
ParameterName = Literal[
    "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed", "stop", "verbosity",
    "tool_choice_none", "tool_choice_required", "tool_choice_named", "parallel_tool_calls", "strict_tools",
    "json_object", "json_schema", "system_messages",
]  # fmt: skip
# A number is the value at which a sampling parameter is fixed.
ParameterSupport = (
    Literal["always", "without_reasoning", "without_tools", "never"] | Annotated[float, Field(strict=True)]
)

# llama.cpp ignores a named tool choice, and an output format except on Chat Completions. Many chat templates allow a
# system message only at the start.
_UNSUPPORTED_BY_DEFAULT = ("verbosity", "tool_choice_named", "system_messages")
_OUTPUT_FORMATS = ("json_object", "json_schema")
_ABSENT_PARAMETERS = {
    "responses": ("top_k", "frequency_penalty", "presence_penalty", "seed", "stop"),
    "messages": ("frequency_penalty", "presence_penalty", "seed", "verbosity", "json_object"),
}


def get_default_support(api: str, name: ParameterName) -> ParameterSupport | None:
    """Return the support of a model whose catalogue entry is silent, or None if `api` has no such parameter."""
    if name in _ABSENT_PARAMETERS.get(api, ()):
        return None
    if name in _OUTPUT_FORMATS:
        return "without_tools" if api == "chat" else "never"
    return "never" if name in _UNSUPPORTED_BY_DEFAULT else "always"
