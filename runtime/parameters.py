"""The generation parameters of a request. A model that cannot honour one is skipped, so none is ever dropped."""

from dataclasses import dataclass
from typing import Literal

from runtime.catalogue.parameters import SamplingName

# Each sampling parameter, and the value that providers use if it is omitted.
SAMPLING_DEFAULTS: dict[SamplingName, float | None] = {
    "temperature": 1,
    "top_p": 1,
    "top_k": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "seed": None,
}


@dataclass(frozen=True)
class ResponseFormat:
    """Requires a reply in JSON."""

    # The text of a JSON Schema, sent as it is. Empty for any JSON object.
    schema: str = ""
    name: str = "answer"
    description: str = ""
    # Whether a reply must match `schema`. Otherwise it only guides the model.
    strict: bool = True


@dataclass(frozen=True)
class Parameters:
    """Each default leaves the choice to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    # The reply's text ends before the first of these.
    stop: tuple[str, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # With `required`: the name of the tool to call. Empty for any tool.
    required_tool: str = ""
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    # If false, reasoning is disabled. A model that always reasons gets its lowest effort.
    allows_reasoning: bool = True
