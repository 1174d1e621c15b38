"""Chat Completions, in the dialects that the catalogue describes for each provider."""

from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from runtime.catalogue import Provider
from runtime.catalogue.pricing import Usage
from runtime.messages import PDF_URL_PREFIX, Breakpoint, UserMessage
from runtime.providers import wire
from runtime.providers.breakpoints import Block, BreakpointPlan
from runtime.providers.classification import classify_error
from runtime.providers.finish_reasons import FinishReason, parse_finish_reason
from runtime.providers.wire import RequestTarget, Turn, UserTurn, WireRequest, read_token_count
from runtime.requests import ModelRequest, Reply
from runtime.text.tokens import count_tokens
from runtime.toolset import ToolSchema

_REASONING_PART_TYPES = ("reasoning", "thinking")
_IMAGE_RESULT_TEXT = "The result is in the images that follow."


def render_request(request: ModelRequest, target: RequestTarget) -> WireRequest:
    provider, parameters = target.provider, request.parameters
    breakpoints = BreakpointPlan(request, target.model, target.long_cache)
    messages = wire.render_openai_layers(request, target, "text", breakpoints)
    for turn in wire.build_turns(request, target):
        if isinstance(turn, Turn):
            _append_turn(messages, turn, target, breakpoints)
        else:
            _append_user_turn(messages, turn, target, breakpoints)
    breakpoints.write_openai_markers()
    body = {
        "model": target.model.wire_id,
        provider.output_limit_field: target.max_output_tokens,
        **wire.render_openai_cache_settings(request, target, breakpoints),
        **wire.render_service_tier(target),
        **wire.render_sampling(parameters),
    }
    if provider.openai_account:
        body["store"] = False
    if target.effort:
        body["reasoning_effort"] = target.effort
    if parameters.stop:
        body["stop"] = parameters.stop
    if parameters.verbosity:
        body["verbosity"] = parameters.verbosity
    if request.tools:
        body |= _render_tool_settings(request, target)
    if (output_format := wire.select_output_format(request, target)) is not None:
        body["response_format"] = (
            {"type": "json_schema", "json_schema": output_format} if output_format else {"type": "json_object"}
        )
    headers = {}
    if provider.conversation_header and request.conversation_key and request.cache != "off":
        headers[provider.conversation_header] = request.conversation_key
    return WireRequest("/chat/completions", body | {"messages": messages}, headers)


def _render_tool_settings(request: ModelRequest, target: RequestTarget) -> dict[str, Any]:
    settings: dict[str, Any] = {"tools": request.tools.render_tools(_render_tool)}
    if not wire.allows_parallel_calls(request, target):
        settings["parallel_tool_calls"] = False
    if name := request.parameters.required_tool:
        settings["tool_choice"] = {"type": "function", "function": {"name": request.tools.get_wire_name(name)}}
    elif request.parameters.tool_choice != "auto":
        settings["tool_choice"] = request.parameters.tool_choice
    return settings


def _render_tool(name: str, schema: ToolSchema) -> dict[str, Any]:
    function = {"name": name, "description": schema.description, "parameters": orjson.Fragment(schema.parameters)}
    return {"type": "function", "function": function | ({"strict": True} if schema.strict else {})}


def _append_user_turn(
    messages: list[dict[str, Any]], turn: UserTurn, target: RequestTarget, breakpoints: BreakpointPlan
) -> None:
    role = target.provider.system_role if wire.has_system_role(turn, target) else "user"
    if role == "user" and messages and messages[-1]["role"] == "tool":
        # Mistral rejects a user message directly after a tool result.
        messages.append({"role": "assistant", "content": wire.EMPTY_PLACEHOLDER})
    parts = wire.render_user_blocks(turn, partial(_render_user_parts, target), breakpoints)
    is_plain_text = len(parts) == 1 and "text" in parts[0] and not breakpoints.is_caller_placed
    messages.append({"role": role, "content": parts[0]["text"] if is_plain_text else parts})


def _render_user_parts(target: RequestTarget, message: UserMessage) -> list[Block]:
    text_parts = wire.render_text_blocks(message.text)
    if not (message.images or message.documents):
        return text_parts
    parts: list[Block] = [
        {"type": "file", "file": {"filename": pdf.filename, "file_data": PDF_URL_PREFIX + pdf.pdf_base64}}
        for pdf in message.documents
    ]
    for image in message.images:
        detail = image.detail or (target.provider.openai_account and target.model.image_detail)
        parts.append({"type": "image_url", "image_url": {"url": image.url, **({"detail": detail} if detail else {})}})
    return parts + text_parts


def _append_turn(
    messages: list[dict[str, Any]], turn: Turn, target: RequestTarget, breakpoints: BreakpointPlan
) -> None:
    messages.append(_render_assistant_message(turn, target.provider))
    if breakpoints.is_caller_placed:
        _add_breakpoint(messages[-1], turn.cache_breakpoint, breakpoints)
    # A tool message takes only text, so images follow in a user message.
    image_turn: UserTurn = []
    for call, result in zip(turn.calls, turn.results, strict=True):
        text, lifetime = result.text, result.cache_breakpoint
        if result.images:
            label = UserMessage(f"The images in the result of tool call {call.id}:")
            image_turn += [label, UserMessage("", result.images)]
            text = text if text.strip() else _IMAGE_RESULT_TEXT
        if image_turn and lifetime:
            image_turn.append(UserMessage("", cache_breakpoint=lifetime))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        if breakpoints.is_caller_placed:
            _add_breakpoint(messages[-1], None if image_turn else lifetime, breakpoints)
    if image_turn:
        _append_user_turn(messages, image_turn, target, breakpoints)


def _add_breakpoint(message: dict[str, Any], lifetime: Breakpoint, breakpoints: BreakpointPlan) -> None:
    """Turn the text of `message` into a content part, because only a part can carry a marker."""
    if parts := wire.render_text_blocks(message["content"] or ""):
        message["content"] = parts
    breakpoints.add_blocks(parts, lifetime)


def _render_assistant_message(turn: Turn, provider: Provider) -> dict[str, Any]:
    native = turn.native or {}
    message: dict[str, Any] = {"role": "assistant", "content": turn.text or None}
    if provider.reasoning_placeholder is not None and (turn.calls or native.get("reasoning")):
        message["reasoning_content"] = native.get("reasoning") or provider.reasoning_placeholder
    if "reasoning_details" in native:
        message["reasoning_details"] = native["reasoning_details"]
    if not turn.calls:
        return message
    calls: list[dict[str, Any]] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    if provider.signature_placeholder:
        calls[0]["extra_content"] = {"google": {"thought_signature": provider.signature_placeholder}}
    for call, extra in zip(calls, native.get("extras", ()), strict=False):
        if extra:
            call["extra_content"] = extra
    return message | {"tool_calls": calls}


def parse_reply(body: Any, request: ModelRequest, target: RequestTarget, wire_request: WireRequest) -> Reply:
    if body.get("error"):
        raise classify_error(200, body, request_body=wire_request.body)
    usage = wire.apply_price_options(parse_usage(body.get("usage")), body, target)
    choice = body["choices"][0]
    message = choice.get("message") or {}
    finish = _read_finish_reason(choice, message, usage, target)
    if choice.get("error") and finish in (FinishReason.COMPLETE, FinishReason.FAILED):
        failure = classify_error(200, choice, request_body=wire_request.body)
        failure.maybe_billed, failure.usage = True, usage
        raise failure
    wire.check_finish_reason(finish, choice.get("finish_reason"), usage)
    raw_calls = message.get("tool_calls") or []
    calls = [
        wire.parse_tool_call(request, call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in raw_calls
    ]
    native = _extract_native_state(message, target.provider)
    if usage and not usage.reasoning and (reasoning := message.get("reasoning_content") or message.get("reasoning")):
        usage = replace(usage, reasoning=min(count_tokens(str(reasoning)), usage.output))
    text = read_content_text(message.get("content") or "")
    return wire.build_reply(body, request, target, usage, text=text, calls=calls, native=native or None, finish=finish)


def _read_finish_reason(
    choice: dict[str, Any], message: dict[str, Any], usage: Usage | None, target: RequestTarget
) -> FinishReason:
    if message.get("refusal"):
        return FinishReason.FILTERED
    if not choice.get("finish_reason"):
        uncapped_tokens = usage.reasoning if usage and target.model.uncapped_reasoning_tokens else 0
        if usage and usage.output - uncapped_tokens >= target.max_output_tokens:
            return FinishReason.TRUNCATED
        if not (message.get("content") or message.get("tool_calls")):
            return FinishReason.FAILED
    # An aggregator reduces the upstream reason to `error` or `stop`, and passes on the original as
    # `native_finish_reason`.
    finish = parse_finish_reason(choice.get("native_finish_reason"), choice.get("finish_reason"))
    return FinishReason.FAILED if finish is FinishReason.COMPLETE and not message else finish


def read_content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content if part.get("type") not in _REASONING_PART_TYPES)


def _extract_native_state(message: dict[str, Any], provider: Provider) -> dict[str, Any]:
    native: dict[str, Any] = {}
    # Reasoning is replayed only to a provider that requires it, because it is billed again as input.
    if provider.reasoning_placeholder is not None and message.get("reasoning_content"):
        native["reasoning"] = str(message["reasoning_content"])
    if message.get("reasoning_details") and message.get("tool_calls"):
        native["reasoning_details"] = message["reasoning_details"]
    if any(extras := [call.get("extra_content") for call in message.get("tool_calls") or []]):
        native["extras"] = extras
    return native


def parse_usage(reported: Any) -> Usage | None:
    if not any(wire.has_token_counts(reported, "prompt_tokens", key) for key in ("completion_tokens", "total_tokens")):
        return None
    prompt_tokens, completion_tokens = (
        read_token_count(reported, "prompt_tokens"),
        read_token_count(reported, "completion_tokens"),
    )
    # xAI and Gemini leave reasoning out of `completion_tokens`, but not out of the total or the bill.
    output_tokens = max(completion_tokens, read_token_count(reported, "total_tokens") - prompt_tokens)
    reasoning_tokens = (
        read_token_count(reported, "completion_tokens_details", "reasoning_tokens") or output_tokens - completion_tokens
    )
    return wire.parse_inclusive_usage(prompt_tokens, reported, output_tokens, reasoning_tokens)
