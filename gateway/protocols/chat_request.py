"""Parses a request of OpenAI's Chat Completions API."""

from typing import Annotated, Literal

from pydantic import Field

from gateway.exchange import ClientRequest
from gateway.prompt import PromptBuilder
from gateway.protocols.openai_fields import (
    CacheablePart,
    Function,
    JsonSchema,
    OpenAiBody,
    PlainFormat,
    Verbosity,
    build_file_url,
    build_image,
)
from gateway.protocols.parsing import (
    Block,
    Json,
    Name,
    Settings,
    StopSequence,
    StopSequences,
    TokenCount,
    build_tool_call,
    build_tool_set,
)
from runtime.catalogue import Effort
from runtime.messages import ToolResult
from runtime.parameters import Parameters, ResponseFormat

Penalty = Annotated[float, Field(strict=True, ge=-2, le=2)]


class _TextPart(CacheablePart):
    type: Literal["text"]
    text: str


class _RefusalPart(CacheablePart):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _ImageUrl(Block):
    url: Annotated[str, Field(min_length=1)]
    detail: str | None = None


class _ImagePart(CacheablePart):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _File(Block):
    file_data: str | None = None
    filename: str | None = None


class _FilePart(CacheablePart):
    type: Literal["file"]
    file: _File


class _SystemMessage(Block):
    role: Literal["system", "developer"]
    content: list[_TextPart] | str


class _UserMessage(Block):
    role: Literal["user"]
    content: list[Annotated[_TextPart | _ImagePart | _FilePart, Field(discriminator="type")]] | str
    name: str | None = None


class _FunctionCall(Block):
    name: Name
    arguments: str = ""


class _ToolCall(Block):
    id: str
    function: _FunctionCall


class _ReasoningDetail(Block):
    data: str | None = None


class _AssistantMessage(Block):
    role: Literal["assistant"]
    content: list[Annotated[_TextPart | _RefusalPart, Field(discriminator="type")]] | str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_details: list[_ReasoningDetail] | None = None


class _ToolMessage(Block):
    role: Literal["tool"]
    tool_call_id: str
    content: list[_TextPart] | str


class _Tool(Settings):
    type: Literal["function"]
    function: Function


class _FunctionName(Settings):
    name: Name


class _NamedToolChoice(Settings):
    type: Literal["function"]
    function: _FunctionName


class _SchemaFormat(Settings):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    def build_format(self) -> ResponseFormat:
        return self.json_schema.build_format()


class _StreamOptions(Block):
    include_usage: bool | None = False


class ChatBody(OpenAiBody):
    messages: list[
        Annotated[_SystemMessage | _UserMessage | _AssistantMessage | _ToolMessage, Field(discriminator="role")]
    ]
    tools: list[Annotated[_Tool, Field(discriminator="type")]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice = "auto"
    response_format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] | None = None
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    stop: StopSequences | StopSequence = []
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)] | None = None
    stream_options: _StreamOptions = _StreamOptions()
    # Only their defaults can be honoured.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    logit_bias: Annotated[Json, Field(max_length=0)] = {}
    modalities: list[Literal["text"]] = []

    def parse_request(self) -> ClientRequest:
        prompt, parameters = PromptBuilder("messages"), self._build_parameters()
        for message in self.messages:
            self._add_message(prompt, message)
        tools = build_tool_set((tool.function.build_schema(tool.function.name) for tool in self.tools), parameters)
        max_output_tokens = self.max_completion_tokens or self.max_tokens
        return self.build_request(
            prompt, tools, parameters, max_output_tokens, self.reasoning_effort, expects_reasoning_state=True
        )

    def _build_parameters(self) -> Parameters:
        choice = self.tool_choice
        return Parameters(
            temperature=self.temperature,
            top_p=self.top_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=self.seed,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool="" if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format.build_format() if self.response_format else None,
            verbosity=self.verbosity,
        )

    def _add_message(
        self, prompt: PromptBuilder, message: _SystemMessage | _UserMessage | _AssistantMessage | _ToolMessage
    ) -> None:
        match message:
            case _UserMessage():
                self._add_user_message(prompt, message)
            case _AssistantMessage():
                self._add_assistant_message(prompt, message)
            case _SystemMessage():
                for part in _list_parts(message.content):
                    prompt.add_system_text(part.text)
                    prompt.mark_breakpoint(self.get_breakpoint(part))
            case _ToolMessage():
                parts = _list_parts(message.content)
                lifetime = next(filter(None, map(self.get_breakpoint, parts)), None)
                result = ToolResult("\n\n".join(part.text for part in parts), cache_breakpoint=lifetime)
                prompt.add_tool_result(message.tool_call_id, result)

    def _add_user_message(self, prompt: PromptBuilder, message: _UserMessage) -> None:
        prompt.begin_user_message()
        if message.name:
            # The other protocols have no field for a participant's name.
            prompt.add_user_text(f"{message.name}:")
        for part in _list_parts(message.content):
            match part:
                case _TextPart():
                    prompt.add_user_text(part.text)
                case _ImagePart():
                    prompt.add_image(build_image(part.image_url.url, part.image_url.detail))
                case _FilePart():
                    prompt.add_file(part.file.filename, build_file_url(part.file.file_data))
            prompt.mark_breakpoint(self.get_breakpoint(part))

    def _add_assistant_message(self, prompt: PromptBuilder, message: _AssistantMessage) -> None:
        for part in _list_parts(message.content or ""):
            prompt.add_assistant_text(part.text)
            prompt.mark_breakpoint(self.get_breakpoint(part))
        for detail in message.reasoning_details or ():
            prompt.add_reasoning_state(detail.data or "")
        for call in message.tool_calls or ():
            prompt.add_tool_call(build_tool_call(call.id, call.function.name, call.function.arguments))


def _list_parts[Part](content: list[Part] | str) -> list[Part] | list[_TextPart]:
    return [_TextPart(type="text", text=content)] if isinstance(content, str) else content
