"""Writes a reply of Anthropic's Messages API."""

import orjson

from common.errors import ApiError
from gateway.exchange import Answer
from gateway.protocols.error_bodies import render_anthropic_error
from gateway.protocols.messages_request import MessagesBody
from gateway.protocols.parsing import Json
from gateway.protocols.writer import ReplyWriter, format_event
from runtime.catalogue.pricing import Usage
from runtime.messages import ToolCall

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "refusal": "refusal"}


class MessagesWriter(ReplyWriter):
    keep_alive = format_event({"type": "ping"})

    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body.model)
        self._has_text = False

    def render_reply(self, answer: Answer) -> Json:
        text_blocks = [{"type": "text", "text": answer.text}] if answer.text else []
        call_blocks = [_render_call(call, orjson.Fragment(call.arguments)) for call in answer.calls]
        content = [*_render_state_blocks(answer), *text_blocks, *call_blocks]
        return self._render_message(content, answer.usage) | _render_stop_fields(answer)

    def start_stream(self) -> bytes:
        # The token counts follow in `message_delta`.
        return format_event({"type": "message_start", "message": self._render_message([], Usage())})

    def write_text(self, text: str) -> bytes:
        start = b"" if self._has_text else _format_block_start(0, {"type": "text", "text": ""})
        self._has_text = True
        return start + _format_block_delta(0, {"type": "text_delta", "text": text})

    def finish_stream(self, answer: Answer) -> bytes:
        events = [_format_block_stop(0)] if self._has_text else []
        # The state is known only now, so it follows the text.
        state_blocks = _render_state_blocks(answer)
        for index, block in enumerate(state_blocks, self._has_text):
            events += _format_block_start(index, block), _format_block_stop(index)
        for index, call in enumerate(answer.calls, self._has_text + len(state_blocks)):
            events += (
                _format_block_start(index, _render_call(call, {})),
                _format_block_delta(index, {"type": "input_json_delta", "partial_json": call.arguments}),
                _format_block_stop(index),
            )
        delta = {"type": "message_delta", "delta": _render_stop_fields(answer), "usage": _render_usage(answer.usage)}
        return b"".join([*events, format_event(delta), format_event({"type": "message_stop"})])

    def fail_stream(self, error: ApiError) -> bytes:
        return format_event(render_anthropic_error(error))

    def _render_message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _render_usage(usage),
        }


def _render_state_blocks(answer: Answer) -> list[Json]:
    return [{"type": "redacted_thinking", "data": answer.reasoning_state}] if answer.reasoning_state else []


def _render_call(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _render_stop_fields(answer: Answer) -> Json:
    stop_reason = "stop_sequence" if answer.stop_sequence else _STOP_REASONS[answer.finish]
    return {"stop_reason": stop_reason, "stop_sequence": answer.stop_sequence or None}


def _render_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.fresh_input,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write + usage.cache_write_long,
        "output_tokens": usage.output,
    }


def _format_block_start(index: int, block: Json) -> bytes:
    return format_event({"type": "content_block_start", "index": index, "content_block": block})


def _format_block_delta(index: int, delta: Json) -> bytes:
    return format_event({"type": "content_block_delta", "index": index, "delta": delta})


def _format_block_stop(index: int) -> bytes:
    return format_event({"type": "content_block_stop", "index": index})
