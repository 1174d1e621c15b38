"""OpenAI's Responses API, with nothing stored at the provider."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from runtime.catalogue.pricing import Usage
from runtime.messages import PDF_URL_PREFIX, UserMessage
from runtime.providers import wire
from runtime.providers.breakpoints import Block, BreakpointPlan
from runtime.providers.classification import classify_error
from runtime.providers.failures import FailureReason
from runtime.providers.finish_reasons import FinishReason
from runtime.providers.wire import RequestTarget, Turn, WireRequest, read_token_count
from runtime.requests import ModelRequest, Reply
from runtime.toolset import ToolSchema

_FAILED_STATUSES = ("failed", "cancelled", "queued", "in_progress")


def render_request(request: ModelRequest, target: RequestTarget) -> WireRequest:
    breakpoints = BreakpointPlan(request, target.model, target.long_cache)
    items = wire.render_openai_layers(request, target, "input_text", breakpoints)
    for turn in wire.build_turns(request, target):
        if isinstance(turn, Turn):
            items += _render_turn_items(turn, target, breakpoints)
        else:
            role = target.provider.system_role if wire.has_system_role(turn, target) else "user"
            parts = wire.render_user_blocks(turn, partial(_render_input_parts, target), breakpoints)
            items.append({"role": role, "content": parts})
    breakpoints.write_openai_markers()
    body: dict[str, Any] = {
        "model": target.model.wire_id,
        "store": False,
        "max_output_tokens": target.max_output_tokens,
        **wire.render_openai_cache_settings(request, target, breakpoints),
        **wire.render_service_tier(target),
        **wire.render_sampling(request.parameters),
    }
    if target.provider.conversation_header and request.conversation_key and request.cache != "off":
        # On this API the body carries what the header does on Chat Completions.
        body["prompt_cache_key"] = request.conversation_key
    if target.model.efforts:
        body["include"] = ["reasoning.encrypted_content"]
    if target.effort:
        body["reasoning"] = {"effort": target.effort}
    if request.tools:
        body |= _render_tool_settings(request, target)
    if (output_format := wire.select_output_format(request, target)) is not None:
        body["text"] = {"format": {"type": "json_schema" if output_format else "json_object", **output_format}}
    if request.parameters.verbosity:
        body.setdefault("text", {})["verbosity"] = request.parameters.verbosity
    return WireRequest("/responses", body | {"input": items})


def _render_tool_settings(request: ModelRequest, target: RequestTarget) -> dict[str, Any]:
    settings: dict[str, Any] = {"tools": request.tools.render_tools(_render_tool)}
    if not wire.allows_parallel_calls(request, target):
        settings["parallel_tool_calls"] = False
    if name := request.parameters.required_tool:
        settings["tool_choice"] = {"type": "function", "name": request.tools.get_wire_name(name)}
    elif request.parameters.tool_choice != "auto":
        settings["tool_choice"] = request.parameters.tool_choice
    return settings


def _render_tool(name: str, schema: ToolSchema) -> dict[str, Any]:
    return {
        "type": "function",
        "name": name,
        "description": schema.description,
        "parameters": orjson.Fragment(schema.parameters),
        # Unless told otherwise, the API makes the schema strict, which turns optional fields into required ones.
        "strict": schema.strict,
    }


def _render_input_parts(target: RequestTarget, message: UserMessage) -> list[Block]:
    images = [
        {"type": "input_image", "image_url": image.url, "detail": image.detail or target.model.image_detail}
        for image in message.images
    ]
    files = [
        {"type": "input_file", "filename": pdf.filename, "file_data": PDF_URL_PREFIX + pdf.pdf_base64}
        for pdf in message.documents
    ]
    return [*files, *images, *wire.render_text_blocks(message.text, "input_text")]


def _render_turn_items(turn: Turn, target: RequestTarget, breakpoints: BreakpointPlan) -> Iterator[dict[str, Any]]:
    calls = (
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in turn.calls
    )
    if turn.native and [item["type"] for item in turn.native].count("function_call") == len(turn.calls):
        yield from (item | next(calls) if item["type"] == "function_call" else item for item in turn.native)
    else:
        # Without item ids: the API would ask for the reasoning item that belongs to each.
        if turn.text.strip():
            # llama.cpp refuses an assistant item without its type.
            yield {"type": "message", "role": "assistant", "content": turn.text}
        yield from calls
    # An output item cannot carry a breakpoint.
    breakpoints.add_blocks((), turn.cache_breakpoint)
    for call, result in zip(turn.calls, turn.results, strict=True):
        parts = None
        if result.images or breakpoints.is_caller_placed:
            parts = _render_input_parts(target, UserMessage(result.text, result.images))
            breakpoints.add_blocks(parts, result.cache_breakpoint)
        yield {"type": "function_call_output", "call_id": call.id, "output": parts or result.text}


def parse_reply(body: Any, request: ModelRequest, target: RequestTarget, wire_request: WireRequest) -> Reply:
    usage = wire.apply_price_options(parse_usage(body.get("usage")), body, target)
    status = body.get("status")
    if body.get("error") or status in _FAILED_STATUSES:
        failure = classify_error(
            200, body.get("error") or f"the response's status is {status}", request_body=wire_request.body
        )
        # A request that is rejected as invalid is not run, so it is billed only if the reply reports usage.
        failure.maybe_billed, failure.usage = failure.reason is not FailureReason.INVALID_REQUEST, usage
        raise failure
    output = body["output"]
    parts = [(item, part) for item in output if item["type"] == "message" for part in item["content"]]
    filtered = (body.get("incomplete_details") or {}).get("reason") == "content_filter"
    if filtered or any(part["type"] == "refusal" for _, part in parts):
        wire.check_finish_reason(FinishReason.FILTERED, status, usage)
    call_items = [item for item in output if item["type"] == "function_call"]
    calls = [
        wire.parse_tool_call(request, item.get("call_id"), item["name"], item.get("arguments")) for item in call_items
    ]
    answer = [(item, part) for item, part in parts if calls or item.get("phase") != "commentary"] or parts
    text = "\n\n".join(part["text"] for _, part in answer if part["type"] == "output_text")
    truncated = status == "incomplete" or any(
        item.get("status") in ("incomplete", "in_progress") for item in call_items
    )
    finish = FinishReason.TRUNCATED if truncated else FinishReason.COMPLETE
    return wire.build_reply(
        body, request, target, usage, text=text, calls=calls, native=_extract_native_state(output), finish=finish
    )


def _extract_native_state(output: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Return the output items to replay, without names and arguments, which come from the validated calls."""
    if any(item["type"] == "reasoning" and not item.get("encrypted_content") for item in output):
        # With storage off, the provider could not look such an item up.
        return None
    return [
        {key: value for key, value in item.items() if value is not None and key not in ("name", "arguments")}
        for item in output
        if item["type"] in ("reasoning", "message", "function_call")
    ]


def parse_usage(reported: Any) -> Usage | None:
    if not wire.has_token_counts(reported, "input_tokens", "output_tokens"):
        return None
    return wire.parse_inclusive_usage(
        read_token_count(reported, "input_tokens"),
        reported,
        read_token_count(reported, "output_tokens"),
        read_token_count(reported, "output_tokens_details", "reasoning_tokens"),
    )
