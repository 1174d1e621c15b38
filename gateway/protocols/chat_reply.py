"""Writes a reply of OpenAI's Chat Completions API."""

import orjson

from common.errors import ApiError
from gateway.exchange import Answer
from gateway.protocols.chat_request import ChatBody
from gateway.protocols.error_bodies import render_openai_error
from gateway.protocols.parsing import Json
from gateway.protocols.writer import ReplyWriter
from runtime.catalogue.pricing import Usage


class ChatWriter(ReplyWriter):
    def __init__(self, body: ChatBody) -> None:
        super().__init__(body.model)
        self._includes_usage = bool(body.stream_options.include_usage)

    def render_reply(self, answer: Answer) -> Json:
        content = answer.text or (None if answer.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None} | _render_calls_and_state(answer)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _get_finish_reason(answer)}
        return self._render_envelope("chat.completion") | {"choices": [choice], "usage": _render_usage(answer.usage)}

    def start_stream(self) -> bytes:
        return self._format_delta({"role": "assistant", "content": "", "refusal": None})

    def write_text(self, text: str) -> bytes:
        return self._format_delta({"content": text})

    def finish_stream(self, answer: Answer) -> bytes:
        # Accumulators merge the entries of a list by their `index`.
        delta = {
            name: [{"index": index} | entry for index, entry in enumerate(entries)]
            for name, entries in _render_calls_and_state(answer).items()
        }
        chunks = [self._format_delta(delta)] if delta else []
        chunks.append(self._format_delta({}, _get_finish_reason(answer)))
        if self._includes_usage:
            chunks.append(self._format_chunk({"choices": [], "usage": _render_usage(answer.usage)}))
        return b"".join([*chunks, b"data: [DONE]\n\n"])

    def fail_stream(self, error: ApiError) -> bytes:
        return _format_data(render_openai_error(error))

    def _render_envelope(self, object_type: str) -> Json:
        return {"id": f"chatcmpl-{self._id}", "object": object_type, "created": self._created_at, "model": self._model}

    def _format_delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._format_chunk({"choices": [choice]})

    def _format_chunk(self, fields: Json) -> bytes:
        return _format_data(self._render_envelope("chat.completion.chunk") | fields)


def _format_data(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def _get_finish_reason(answer: Answer) -> str:
    return "content_filter" if answer.finish == "refusal" else answer.finish


def _render_calls_and_state(answer: Answer) -> dict[str, list[Json]]:
    fields: dict[str, list[Json]] = {}
    if answer.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in answer.calls
        ]
    if answer.reasoning_state:
        # The protocol has no field for it. This is the one that OpenRouter's clients send back.
        fields["reasoning_details"] = [{"type": "reasoning.encrypted", "data": answer.reasoning_state}]
    return fields


def _render_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write + usage.cache_write_long,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
