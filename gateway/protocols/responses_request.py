"""Parses a request of OpenAI's Responses API."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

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
from gateway.protocols.parsing import Block, Name, Settings, TokenCount, build_tool_call, build_tool_set, dump_json
from runtime.catalogue import Effort
from runtime.messages import ToolResult
from runtime.parameters import Parameters
from runtime.toolset import ToolSchema

# Only this protocol has custom tools, which take free text, so a model gets each as a function with one argument.
CUSTOM_TOOL_ARGUMENT = "input"
_CUSTOM_TOOL_PARAMETERS = dump_json(
    {"type": "object", "properties": {CUSTOM_TOOL_ARGUMENT: {"type": "string"}}, "required": [CUSTOM_TOOL_ARGUMENT]}
)


class _TextPart(CacheablePart):
    type: Literal["input_text", "output_text"]
    text: str


class _RefusalPart(CacheablePart):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _ImagePart(CacheablePart):
    type: Literal["input_image"]
    image_url: str | None = None
    detail: str | None = None


class _FilePart(CacheablePart):
    type: Literal["input_file"]
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


_Part = Annotated[_TextPart | _RefusalPart | _ImagePart | _FilePart, Field(discriminator="type")]


class _Message(Block):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] | str


class _Reasoning(Block):
    encrypted_content: str | None = None


class _Call(Block):
    call_id: str
    name: Name
    namespace: Name | None = None


class _FunctionCall(_Call):
    arguments: str = ""


class _CustomToolCall(_Call):
    input: str


class _CallOutput(Block):
    call_id: str
    output: list[_Part] | str


class _FunctionTool(Function):
    type: Literal["function"]
    # Every tool is sent, since the tool search that would load it is a hosted tool.
    defer_loading: Literal[False] = False


class _InputFormat(Settings):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class _CustomTool(Settings):
    type: Literal["custom"]
    name: Name
    description: str = ""
    format: _InputFormat = _InputFormat()

    def build_schema(self, name: str) -> ToolSchema:
        description, grammar = self.description, self.format
        if grammar.definition:
            description += f"\n\nThe input must follow this {grammar.syntax} grammar:\n{grammar.definition}"
        return ToolSchema(name, description, _CUSTOM_TOOL_PARAMETERS)


class _Namespace(Settings):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[list[Annotated[_FunctionTool | _CustomTool, Field(discriminator="type")]], Field(min_length=1)]

    def list_members(self) -> list[_FunctionTool | _CustomTool]:
        """No other protocol has namespaces, so the first member carries the description."""
        first, *others = self.tools
        return [first.model_copy(update={"description": f"{self.description}\n\n{first.description}".strip()}), *others]


_Tool = Annotated[_FunctionTool | _CustomTool | _Namespace, Field(discriminator="type")]


class _AdditionalTools(Block):
    tools: list[_Tool]


def _get_item_type(item: Any) -> str:
    """A message may omit its type, and so may a reference to a stored item."""
    if not isinstance(item, dict):
        return "message"
    return str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_CustomToolCall, Tag("custom_tool_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[_CallOutput, Tag("custom_tool_call_output")]
    | Annotated[_AdditionalTools, Tag("additional_tools")],
    Discriminator(_get_item_type),
]


class _NamedToolChoice(Settings):
    type: Literal["function", "custom"]
    name: Name


class _SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class _TextSettings(Settings):
    format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Verbosity | None = None


class _ReasoningSettings(Settings):
    effort: Effort | None = None
    # The gateway returns no readable reasoning.
    summary: str = ""
    generate_summary: str = ""
    # The reasoning state of every turn is sent to the model.
    context: Literal["auto", "all_turns"] = "auto"
    # Only its default can be honoured.
    mode: Literal["standard"] = "standard"


class DeclaredTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesBody(OpenAiBody):
    input: list[_Item] | str
    instructions: str = ""
    tools: list[_Tool] = []
    # As the client sent them, for the reply to repeat.
    raw_tools: Any = Field((), validation_alias="tools")
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice = "auto"
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    include: list[Literal["reasoning.encrypted_content"]] = []
    max_output_tokens: TokenCount | None = None
    # Only their defaults can be honoured.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    # These concern only hosted tools, the padding of events, and telemetry.
    max_tool_calls: Any = None
    stream_options: Any = None
    client_metadata: Any = None

    @cached_property
    def declared_tools(self) -> dict[str, DeclaredTool]:
        """By the name under which the model gets each."""
        return {
            _join_name(namespace, tool.name): DeclaredTool(tool.name, namespace, isinstance(tool, _CustomTool))
            for namespace, tool in self._iterate_tools()
        }

    def parse_request(self) -> ClientRequest:
        prompt, parameters = PromptBuilder("input"), self._build_parameters()
        prompt.add_system_text(self.instructions)
        for item in self._list_items():
            self._add_item(prompt, item)
        schemas = (tool.build_schema(_join_name(namespace, tool.name)) for namespace, tool in self._iterate_tools())
        tools = build_tool_set(schemas, parameters)
        return self.build_request(
            prompt,
            tools,
            parameters,
            self.max_output_tokens,
            self.reasoning.effort,
            expects_reasoning_state=bool(self.include),
        )

    def _iterate_tools(self) -> Iterator[tuple[str | None, _FunctionTool | _CustomTool]]:
        """Yield each tool with the name of its namespace. An additional tool replaces an earlier one of its name."""
        item_tools = (tool for item in self._list_items() if isinstance(item, _AdditionalTools) for tool in item.tools)
        additional = {(namespace, tool.name): (namespace, tool) for namespace, tool in _flatten_tools(item_tools)}
        for namespace, tool in _flatten_tools(self.tools):
            if (namespace, tool.name) not in additional:
                yield namespace, tool
        yield from additional.values()

    def _list_items(self) -> list[_Item]:
        return [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _build_parameters(self) -> Parameters:
        choice = self.tool_choice
        return Parameters(
            temperature=self.temperature,
            top_p=self.top_p,
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool="" if isinstance(choice, str) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.build_format(),
            verbosity=self.text.verbosity,
        )

    def _add_item(self, prompt: PromptBuilder, item: _Item) -> None:
        match item:
            case _Message():
                prompt.begin_user_message()
                for part in _list_parts(item.content):
                    _add_part(prompt, item.role, part)
                    prompt.mark_breakpoint(self.get_breakpoint(part))
            case _Reasoning():
                prompt.add_reasoning_state(item.encrypted_content or "")
            case _FunctionCall() | _CustomToolCall():
                arguments = item.arguments if isinstance(item, _FunctionCall) else {CUSTOM_TOOL_ARGUMENT: item.input}
                prompt.add_tool_call(build_tool_call(item.call_id, _join_name(item.namespace, item.name), arguments))
            case _CallOutput():
                self._add_call_output(prompt, item)

    def _add_call_output(self, prompt: PromptBuilder, item: _CallOutput) -> None:
        parts = _list_parts(item.output)
        result = ToolResult(
            "\n\n".join(part.text for part in parts if isinstance(part, _TextPart)),
            images=tuple(build_image(part.image_url, part.detail) for part in parts if isinstance(part, _ImagePart)),
            cache_breakpoint=next(filter(None, map(self.get_breakpoint, parts)), None),
        )
        prompt.add_tool_result(item.call_id, result)
        for part in parts:
            if isinstance(part, _FilePart):
                _add_part(prompt, "user", part)


def _flatten_tools(tools: Iterable[_Tool]) -> Iterator[tuple[str | None, _FunctionTool | _CustomTool]]:
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from ((tool.name, member) for member in tool.list_members())
        else:
            yield None, tool


def _add_part(prompt: PromptBuilder, role: str, part: _Part) -> None:
    if isinstance(part, _ImagePart):
        prompt.add_image(build_image(part.image_url, part.detail))
    elif isinstance(part, _FilePart):
        prompt.add_file(part.filename, build_file_url(part.file_data, part.file_url))
    elif role == "user":
        prompt.add_user_text(part.text)
    elif role == "assistant":
        prompt.add_assistant_text(part.text)
    else:
        prompt.add_system_text(part.text)


def _list_parts(content: list[_Part] | str) -> list[_Part]:
    return [_TextPart(type="input_text", text=content)] if isinstance(content, str) else content


def _join_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
