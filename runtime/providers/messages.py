"""Anthropic's Messages API."""

import hashlib
from dataclasses import replace
from typing import Any

import orjson

from runtime.catalogue.pricing import Usage
from runtime.messages import Document, Image, UserMessage
from runtime.providers import wire
from runtime.providers.breakpoints import Block, BreakpointPlan
from runtime.providers.classification import classify_error
from runtime.providers.failures import FailureReason, ProviderFailure
from runtime.providers.finish_reasons import FinishReason, parse_finish_reason
from runtime.providers.wire import RequestTarget, Turn, UserTurn, WireRequest, read_token_count
from runtime.requests import ModelRequest, Reply
from runtime.toolset import ToolSchema, ToolSet

_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
_TOOL_CHOICE_TYPES = {"auto": "auto", "none": "none", "required": "any"}


class _MessageBuilder:
    """Builds the messages and, for a model with `binds_thinking`, a running hash of all that was sent."""

    def __init__(self, request: ModelRequest, target: RequestTarget) -> None:
        self.messages: list[dict[str, Any]] = []
        self._hash = hashlib.sha256() if target.model.binds_thinking else None
        response_format = request.parameters.response_format
        schema = response_format.schema if response_format else request.output_format
        self._update_hash([request.tools.digest, request.layers, *filter(None, [schema])])

    @property
    def binding(self) -> str:
        return self._hash.hexdigest()[:16] if self._hash else ""

    def add_blocks(self, role: str, blocks: list[Block]) -> None:
        self._update_hash(blocks)
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})

    def _update_hash(self, value: Any) -> None:
        if self._hash:
            # A database may return stored blocks with their keys in another order.
            self._hash.update(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def render_request(request: ModelRequest, target: RequestTarget) -> WireRequest:
    breakpoints = BreakpointPlan(request, target.model, target.long_cache)
    body: dict[str, Any] = {"model": target.model.wire_id, "max_tokens": target.max_output_tokens}
    body |= wire.render_service_tier(target) | wire.render_sampling(request.parameters)
    if target.effort == "none" and target.model.can_disable_thinking:
        body["thinking"] = {"type": "disabled"}
    elif target.effort:
        body |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": target.effort}}
    if output_format := wire.select_output_format(request, target):
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": output_format["schema"]}
    if request.parameters.stop:
        body["stop_sequences"] = request.parameters.stop
    if request.tools:
        body["tools"] = _render_tools(request.tools, breakpoints)
        if (tool_choice := _render_tool_choice(request, target)) != {"type": "auto"}:
            body["tool_choice"] = tool_choice
    if layers := breakpoints.render_layers("text"):
        body["system"] = layers
    history = _render_history(request, target, breakpoints)
    # After the history is hashed, so that moving a breakpoint does not change `binding`.
    breakpoints.write_anthropic_markers(history.messages[-1]["content"][-1])
    return WireRequest("/v1/messages", body | {"messages": history.messages}, binding=history.binding)


def _render_history(request: ModelRequest, target: RequestTarget, breakpoints: BreakpointPlan) -> _MessageBuilder:
    history, turns = _MessageBuilder(request, target), wire.build_turns(request, target)
    for index, turn in enumerate(turns):
        if isinstance(turn, Turn):
            blocks = _render_assistant_blocks(turn, history.binding)
            if breakpoints.is_caller_placed:
                # Copied, so that no marker is written into the caller's `native`.
                blocks = list(map(dict, blocks))
                cacheable_blocks = [block for block in blocks if block["type"] not in _THINKING_BLOCK_TYPES]
                breakpoints.add_blocks(cacheable_blocks, turn.cache_breakpoint)
            history.add_blocks("assistant", blocks)
            history.add_blocks("user", _render_result_blocks(turn, breakpoints))
        else:
            is_system = wire.has_system_role(turn, target) and _allows_system_message(
                history, turns[index + 1 : index + 2]
            )
            blocks = wire.render_user_blocks(turn, _render_user_blocks, breakpoints)
            history.add_blocks("system" if is_system else "user", blocks)
    return history


def _allows_system_message(history: _MessageBuilder, later_turns: list[UserTurn | Turn]) -> bool:
    """A system message must follow a user message, and either precede an assistant message or come last."""
    follows_user = bool(history.messages) and history.messages[-1]["role"] == "user"
    return follows_user and (not later_turns or isinstance(later_turns[0], Turn))


def _render_tools(tools: ToolSet, breakpoints: BreakpointPlan) -> orjson.Fragment | list[Block]:
    if not (breakpoints.is_caller_placed and tools.cache_breakpoint):
        return tools.render_tools(_render_tool)
    blocks = [_render_tool(tools.get_wire_name(schema.name), schema) for schema in tools.schemas]
    for block, schema in zip(blocks, tools.schemas, strict=True):
        breakpoints.add_blocks([block], schema.cache_breakpoint)
    return blocks


def _render_tool(name: str, schema: ToolSchema) -> Block:
    tool = {"name": name, "description": schema.description, "input_schema": orjson.Fragment(schema.parameters)}
    return tool | ({"strict": True} if schema.strict else {})


def _render_tool_choice(request: ModelRequest, target: RequestTarget) -> dict[str, Any]:
    choice: dict[str, Any] = {"type": _TOOL_CHOICE_TYPES[request.parameters.tool_choice]}
    if name := request.parameters.required_tool:
        choice = {"type": "tool", "name": request.tools.get_wire_name(name)}
    if choice["type"] != "none" and not wire.allows_parallel_calls(request, target):
        choice["disable_parallel_tool_use"] = True
    return choice


def _render_user_blocks(message: UserMessage) -> list[Block]:
    attachments = [*map(_render_document_block, message.documents), *map(_render_image_block, message.images)]
    return [*attachments, *wire.render_text_blocks(message.text)]


def _render_document_block(pdf: Document) -> Block:
    source = {"type": "base64", "media_type": pdf.media_type, "data": pdf.pdf_base64}
    return {"type": "document", "source": source, "title": pdf.filename}


def _render_image_block(image: Image) -> Block:
    if not image.is_inline:
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    media_type, _, data = image.url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _render_assistant_blocks(turn: Turn, binding: str) -> list[Block]:
    calls = (
        {"type": "tool_use", "id": call.id, "name": call.name, "input": orjson.Fragment(call.arguments)}
        for call in turn.calls
    )
    # The API rejects bound thinking blocks if anything before them has changed.
    if turn.native and turn.native["binding"] == binding:
        blocks = turn.native["blocks"]
        if [block["type"] for block in blocks].count("tool_use") == len(turn.calls):
            return [next(calls) if block["type"] == "tool_use" else block for block in blocks]
    return [*wire.render_text_blocks(turn.text), *calls]


def _render_result_blocks(turn: Turn, breakpoints: BreakpointPlan) -> list[Block]:
    blocks: list[Block] = []
    for call, result in zip(turn.calls, turn.results, strict=True):
        content = _render_user_blocks(UserMessage(result.text, result.images)) if result.images else result.text
        blocks.append({"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result.is_error})
        breakpoints.add_blocks(blocks, result.cache_breakpoint)
    return blocks


def parse_reply(body: Any, request: ModelRequest, target: RequestTarget, wire_request: WireRequest) -> Reply:
    if body.get("type") == "error":
        raise classify_error(200, body, request_body=wire_request.body)
    usage = wire.apply_price_options(parse_usage(body.get("usage")), body, target)
    stop_reason = body.get("stop_reason")
    finish = parse_finish_reason(stop_reason) if stop_reason or body["content"] else FinishReason.FAILED
    if finish is FinishReason.FILTERED and usage and not (usage.output or body.get("content")):
        category = (body.get("stop_details") or {}).get("category")
        if category in target.provider.unbilled_refusal_categories:
            raise ProviderFailure(FailureReason.CONTENT_FILTER, "the model declined to answer")
    wire.check_finish_reason(finish, stop_reason, usage)
    blocks = body["content"]
    tool_use_blocks = [block for block in blocks if block["type"] == "tool_use"]
    calls = [
        wire.parse_tool_call(request, block.get("id"), block["name"], block.get("input")) for block in tool_use_blocks
    ]
    text = "\n\n".join(block["text"] for block in blocks if block["type"] == "text")
    native = _extract_native_state(blocks, wire_request)
    reply = wire.build_reply(body, request, target, usage, text=text, calls=calls, native=native, finish=finish)
    sequence = body.get("stop_sequence")
    return replace(reply, stop_sequence=sequence) if sequence in request.parameters.stop else reply


def _extract_native_state(blocks: list[Block], wire_request: WireRequest) -> dict[str, Any] | None:
    """Return the blocks to replay if there is thinking, which must be resent unchanged and in its original order."""
    if not any(block["type"] in _THINKING_BLOCK_TYPES for block in blocks):
        return None
    replay_blocks: list[Block] = []
    for block in blocks:
        if block["type"] in _THINKING_BLOCK_TYPES:
            replay_blocks.append(block)
        elif block["type"] == "text":
            replay_blocks += wire.render_text_blocks(block["text"])
        elif block["type"] == "tool_use":
            replay_blocks.append({"type": "tool_use"})
    return {"binding": wire_request.binding, "blocks": replay_blocks}


def parse_usage(reported: Any) -> Usage | None:
    """Parse the usage. In this API, `input_tokens` excludes cache reads and writes."""
    if not wire.has_token_counts(reported, "input_tokens", "output_tokens"):
        return None
    write_tokens = read_token_count(reported, "cache_creation_input_tokens")
    long_write_tokens = min(read_token_count(reported, "cache_creation", "ephemeral_1h_input_tokens"), write_tokens)
    return Usage(
        fresh_input=read_token_count(reported, "input_tokens"),
        cache_read=read_token_count(reported, "cache_read_input_tokens"),
        cache_write=write_tokens - long_write_tokens,
        cache_write_long=long_write_tokens,
        output=read_token_count(reported, "output_tokens"),
        reasoning=read_token_count(reported, "output_tokens_details", "thinking_tokens"),
    )
