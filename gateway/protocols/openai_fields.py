"""The request fields that Chat Completions and Responses share."""

from typing import Literal

from pydantic import Field

from gateway.errors import UnsupportedParameter
from gateway.exchange import ClientRequest
from gateway.prompt import PromptBuilder
from gateway.protocols.parsing import (
    Block,
    Json,
    Name,
    Probability,
    Settings,
    Temperature,
    User,
    dump_json,
    dump_tool_parameters,
)
from runtime.catalogue import Effort
from runtime.messages import Breakpoint, Image
from runtime.parameters import Parameters, ResponseFormat
from runtime.toolset import ToolSchema, ToolSet

type Verbosity = Literal["low", "medium", "high"]
type CacheTtl = Literal["30m", "12h"]


class CacheOptions(Settings):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: CacheTtl = "30m"


class _CacheBreakpoint(Settings):
    mode: Literal["explicit"] = "explicit"
    ttl: CacheTtl | None = None


class CacheablePart(Block):
    prompt_cache_breakpoint: _CacheBreakpoint | None = None


class Function(Settings):
    name: Name
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def build_schema(self, name: str) -> ToolSchema:
        return ToolSchema(name, self.description, dump_tool_parameters(self.parameters), self.strict)


class PlainFormat(Settings):
    type: Literal["text", "json_object"]

    def build_format(self) -> ResponseFormat | None:
        return ResponseFormat(strict=False) if self.type == "json_object" else None


class JsonSchema(Settings):
    name: Name = "answer"
    description: str = ""
    # `schema` is a method of pydantic's models.
    definition: Json = Field(alias="schema")
    strict: bool = False

    def build_format(self) -> ResponseFormat:
        return ResponseFormat(dump_json(self.definition), self.name, self.description, self.strict)


class OpenAiBody(Settings):
    model: Name
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Probability | None = None
    parallel_tool_calls: bool = True
    user: User = ""
    safety_identifier: User = ""
    prompt_cache_key: str = ""
    prompt_cache_options: CacheOptions = CacheOptions()
    # Only their defaults can be honoured.
    service_tier: Literal["auto", "default"] = "auto"
    top_logprobs: Literal[0] = 0
    # These affect only what the provider would store.
    metadata: dict[str, str] = {}
    store: bool = False
    prompt_cache_retention: str = ""

    def get_breakpoint(self, part: CacheablePart) -> Breakpoint:
        if part.prompt_cache_breakpoint is None:
            return None
        return _get_lifetime(part.prompt_cache_breakpoint.ttl or self.prompt_cache_options.ttl)

    def build_request(
        self,
        prompt: PromptBuilder,
        tools: ToolSet,
        parameters: Parameters,
        max_output_tokens: int | None,
        effort: Effort | None,
        *,
        expects_reasoning_state: bool,
    ) -> ClientRequest:
        prompt.end_history()
        options = self.prompt_cache_options
        return ClientRequest(
            self.model,
            self.stream,
            prompt,
            tools,
            parameters,
            user=self.safety_identifier or self.user,
            max_output_tokens=max_output_tokens,
            effort=effort,
            cache_key=self.prompt_cache_key,
            controls_cache="prompt_cache_options" in self.model_fields_set,
            final_breakpoint=_get_lifetime(options.ttl) if options.mode == "implicit" else None,
            expects_reasoning_state=expects_reasoning_state,
        )


def _get_lifetime(ttl: CacheTtl) -> Breakpoint:
    return "long" if ttl == "12h" else "short"


def build_image(url: str | None, detail: str | None) -> Image:
    if not url:
        raise UnsupportedParameter("file_id", "The gateway stores no files. Send the image as `image_url`.")
    return Image(url, "low" if detail == "low" else None)


def build_file_url(data: str | None, url: str | None = None) -> str:
    """Return a data URL or a web address. `data` may also be plain base64."""
    if data:
        return data if data.startswith("data:") else f"data:application/octet-stream;base64,{data}"
    if not url:
        raise UnsupportedParameter("file_id", "The gateway stores no files. Send the file as `file_data`.")
    return url
