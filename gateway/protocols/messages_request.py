"""Parses a request of Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from gateway.exchange import ClientRequest
from gateway.prompt import PromptBuilder
from gateway.protocols.parsing import (
    Block,
    Json,
    Name,
    Probability,
    Settings,
    StopSequences,
    TokenCount,
    User,
    build_tool_call,
    build_tool_set,
    dump_json,
    dump_tool_parameters,
)
from runtime.catalogue import Effort
from runtime.messages import Breakpoint, Image, ToolResult
from runtime.parameters import Parameters, ResponseFormat
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import truncate_text
from runtime.toolset import ToolSchema

# The effort for a thinking budget below each number of tokens.
_EFFORTS_BY_BUDGET: dict[int, Effort] = {4_096: "low", 16_384: "medium", 2**31: "high"}


class _CacheControl(Block):
    ttl: Literal["5m", "1h"] | None = None


def _get_breakpoint(control: _CacheControl | None) -> Breakpoint:
    if control is None:
        return None
    return "long" if control.ttl == "1h" else "short"


class _CacheableBlock(Block):
    cache_control: _CacheControl | None = None


class _TextBlock(_CacheableBlock):
    type: Literal["text"]
    text: str


class _Base64Source(Block):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(Block):
    type: Literal["url"]
    url: str


class _TextSource(Block):
    type: Literal["text"]
    data: str

    @property
    def url(self) -> str:
        return f"data:text/plain,{self.data.replace('%', '%25')}"


class _ImageBlock(_CacheableBlock):
    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource, Field(discriminator="type")]


class _Citations(Block):
    enabled: Literal[False] = False


class _DocumentBlock(_CacheableBlock):
    type: Literal["document"]
    source: Annotated[_Base64Source | _UrlSource | _TextSource, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class _ToolResultBlock(_CacheableBlock):
    type: Literal["tool_result"]
    tool_use_id: str
    content: list[Annotated[_TextBlock | _ImageBlock | _DocumentBlock, Field(discriminator="type")]] | str | None = None
    is_error: bool | None = False


class _ToolUseBlock(_CacheableBlock):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class _ThinkingBlock(_CacheableBlock):
    """Only `redacted_thinking` has `data`. The other type comes from a provider, so no model could verify it."""

    type: Literal["thinking", "redacted_thinking"]
    data: str = ""


_UserBlock = Annotated[_TextBlock | _ImageBlock | _DocumentBlock | _ToolResultBlock, Field(discriminator="type")]
_AssistantBlock = Annotated[_TextBlock | _ToolUseBlock | _ThinkingBlock, Field(discriminator="type")]


class _SystemMessage(Block):
    role: Literal["system"]
    content: list[_TextBlock] | str


class _UserMessage(Block):
    role: Literal["user"]
    content: list[_UserBlock] | str


class _AssistantMessage(Block):
    role: Literal["assistant"]
    content: list[_AssistantBlock] | str


class _Tool(Settings):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    input_examples: tuple[Json, ...] = ()
    strict: bool = False
    cache_control: _CacheControl | None = None
    # Every tool is sent, since the tool search that would load it is a hosted tool.
    defer_loading: Literal[False] = False
    # Affects only how the arguments are split into events.
    eager_input_streaming: bool = False

    def build_schema(self) -> ToolSchema:
        examples = f"\n\nExample inputs: {dump_json(self.input_examples)}" if self.input_examples else ""
        parameters, lifetime = dump_tool_parameters(self.input_schema), _get_breakpoint(self.cache_control)
        return ToolSchema(self.name, self.description + examples, parameters, self.strict, lifetime)


class _ToolChoice(Settings):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Settings):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    # The gateway returns no readable reasoning.
    display: str = ""

    def get_effort(self) -> Effort | None:
        if budget := self.budget_tokens:
            return next(effort for limit, effort in _EFFORTS_BY_BUDGET.items() if budget < limit)
        return "none" if self.type == "disabled" else None


class _OutputFormat(Settings):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Settings):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class _Metadata(Settings):
    user_id: User = ""


class TokenCountBody(Settings):
    model: Name
    messages: list[Annotated[_UserMessage | _AssistantMessage | _SystemMessage, Field(discriminator="role")]]
    system: list[_TextBlock] | str = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    cache_control: _CacheControl | None = None
    max_tokens: TokenCount | None = None
    stream: bool = False
    metadata: _Metadata = _Metadata()
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: TokenCount | None = None
    stop_sequences: StopSequences = []
    # Only their defaults can be honoured.
    service_tier: Literal["auto", "standard_only"] = "auto"
    speed: Literal["standard"] = "standard"

    @field_validator("tools", mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, tools: Any) -> Any:
        """Name the tool's type. Otherwise the error would name one of its options."""
        for index, tool in enumerate(tools if isinstance(tools, list) else ()):
            if isinstance(tool, dict) and (tool_type := tool.get("type") or "custom") != "custom":
                cause = f"The gateway does not support '{truncate_text(str(tool_type), 100)}', only 'custom'."
                raise InvalidInput(f"[{index}].type", cause)
        return tools

    def parse_request(self) -> ClientRequest:
        prompt, parameters = PromptBuilder("messages"), self._build_parameters()
        for message in [_SystemMessage(role="system", content=self.system), *self.messages]:
            prompt.begin_user_message()
            for block in _list_blocks(message.content):
                _add_block(prompt, message.role, block)
        return ClientRequest(
            self.model,
            self.stream,
            prompt,
            build_tool_set((tool.build_schema() for tool in self.tools), parameters),
            parameters,
            user=self.metadata.user_id,
            max_output_tokens=self.max_tokens,
            effort=(self.thinking and self.thinking.get_effort()) or self.output_config.effort,
            enables_reasoning=self.thinking is not None and self.thinking.type != "disabled",
            controls_cache=bool(self.cache_control) or any(tool.cache_control for tool in self.tools),
            final_breakpoint=_get_breakpoint(self.cache_control),
            expects_reasoning_state=self.thinking is not None,
        )

    def _build_parameters(self) -> Parameters:
        choice, output_format = self.tool_choice, self.output_config.format
        return Parameters(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=tuple(self.stop_sequences),
            tool_choice=choice.type if choice.type == "auto" or choice.type == "none" else "required",
            required_tool=choice.name if choice.type == "tool" else "",
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=ResponseFormat(dump_json(output_format.definition)) if output_format else None,
        )


class MessagesBody(TokenCountBody):
    max_tokens: TokenCount


def _add_block(prompt: PromptBuilder, role: str, block: _UserBlock | _AssistantBlock) -> None:
    match block:
        case _ToolResultBlock():
            _add_tool_result(prompt, block)
            return
        case _TextBlock() if role == "system":
            prompt.add_system_text(block.text)
        case _TextBlock() if role == "assistant":
            prompt.add_assistant_text(block.text)
        case _TextBlock():
            prompt.add_user_text(block.text)
        case _ImageBlock():
            prompt.add_image(Image(block.source.url))
        case _DocumentBlock():
            prompt.add_file(block.title, block.source.url)
            prompt.add_user_text(block.context or "")
        case _ToolUseBlock():
            prompt.add_tool_call(build_tool_call(block.id, block.name, block.input))
        case _ThinkingBlock():
            prompt.add_reasoning_state(block.data)
    prompt.mark_breakpoint(_get_breakpoint(block.cache_control))


def _add_tool_result(prompt: PromptBuilder, block: _ToolResultBlock) -> None:
    parts = _list_blocks(block.content or "")
    result = ToolResult(
        "\n\n".join(part.text for part in parts if isinstance(part, _TextBlock)),
        bool(block.is_error),
        images=tuple(Image(part.source.url) for part in parts if isinstance(part, _ImageBlock)),
        cache_breakpoint=next(filter(None, (_get_breakpoint(part.cache_control) for part in (block, *parts))), None),
    )
    prompt.add_tool_result(block.tool_use_id, result)
    for part in parts:
        if isinstance(part, _DocumentBlock):
            prompt.add_file(part.title, part.source.url)


def _list_blocks(content: list[Any] | str) -> list[Any]:
    return [_TextBlock(type="text", text=content)] if isinstance(content, str) else content
