"""Splits a rendered reply into each protocol's server-sent events."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import orjson

from runtime.simulator.checks import Json
from runtime.simulator.exchange import Exchange
from runtime.simulator.steps import Say

# A word with its leading whitespace, or a part of a long word: about one token.
_CHUNK = re.compile(r"\s*\S{1,12}|\s+")
_TOOL_CALL_IN_ONE_CHUNK = ("xai", "gemini", "ollama")


@dataclass(frozen=True)
class Event:
    encoded: bytes
    # Whether it carries a chunk of text or of tool arguments.
    is_delta: bool = False


def _encode_event(data: Any, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"


@dataclass
class StreamRenderer:
    exchange: Exchange
    say: Say
    keep_alive: ClassVar[Event] = Event(b": keep-alive\n\n")

    def render_events(self, body: Json) -> Iterator[Event]:
        raise NotImplementedError

    def render_error(self, error_body: Any) -> Event:
        raise NotImplementedError

    def _split_text(self, text: str) -> list[str]:
        if size := self.say.chunk_characters:
            return [text[offset : offset + size] for offset in range(0, len(text), size)]
        return _CHUNK.findall(text)


class ChatStream(StreamRenderer):
    def render_events(self, body: Json) -> Iterator[Event]:
        provider, (choice,), usage = self.exchange.provider, body["choices"], body.get("usage")
        envelope = {key: body[key] for key in body.keys() - {"choices", "usage"}} | {"object": "chat.completion.chunk"}
        if not (self.exchange.body.get("stream_options") or {}).get("include_usage"):
            usage = None
        is_usage_repeated = (self.say.usage_events or ("running" if provider == "gemini" else "final")) == "running"
        deltas = list(self._render_deltas(choice["message"]))
        for index, delta in enumerate(deltas):
            chunk = envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            if usage and is_usage_repeated:
                count = usage["completion_tokens"] * index // len(deltas)
                chunk["usage"] = usage | {"completion_tokens": count, "total_tokens": usage["prompt_tokens"] + count}
            yield Event(_encode_event(chunk), bool(delta.get("content") or delta.get("tool_calls")))
        reason = choice["finish_reason"]
        if reason == "tool_calls":
            reason = {"gemini": "stop", "xai": ""}.get(provider, reason)
        last_choice = {"index": 0, "delta": {}, "finish_reason": reason}
        if usage and provider == "moonshot":
            last_choice, usage = last_choice | {"usage": usage}, None
        yield Event(_encode_event(envelope | {"choices": [last_choice]}))
        if usage:
            yield Event(_encode_event(envelope | {"choices": [], "usage": usage}))
        yield Event(b"data: [DONE]\n\n")

    def render_error(self, error_body: Any) -> Event:
        return Event(_encode_event(error_body[0] if isinstance(error_body, list) else error_body))

    def _render_deltas(self, message: Json) -> Iterator[Json]:
        yield {"role": "assistant", "content": None if message["content"] is None else ""}
        for field in ("reasoning_content", "reasoning", "content", "refusal"):
            yield from ({field: chunk} for chunk in self._split_text(message.get(field) or ""))
        if details := message.get("reasoning_details"):
            yield {"reasoning_details": details}
        for index, call in enumerate(message.get("tool_calls", ())):
            if self.exchange.provider in _TOOL_CALL_IN_ONE_CHUNK:
                yield {"tool_calls": [call if self.exchange.provider == "gemini" else call | {"index": index}]}
                continue
            yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
            for chunk in self._split_text(call["function"]["arguments"] or ""):
                yield {"tool_calls": [{"index": index, "function": {"arguments": chunk}}]}


class MessagesStream(StreamRenderer):
    keep_alive = Event(_encode_event({"type": "ping"}, "ping"))

    def render_events(self, body: Json) -> Iterator[Event]:
        usage, mode = body.get("usage"), self.say.usage_events
        stop = {key: body[key] for key in ("stop_reason", "stop_sequence", "stop_details")}
        start: Json = body | dict.fromkeys(stop) | {"content": []}
        if usage:
            initial_counts = {"output_tokens": min(usage["output_tokens"], 1), "output_tokens_details": None}
            start["usage"] = {"input_tokens": 0, "output_tokens": 0} if mode == "final" else usage | initial_counts
        yield self._render_event("message_start", message=start)
        for index, block in enumerate(body["content"]):
            yield from self._render_block(index, block)
        if usage and mode == "running":
            partial_usage = usage | {"output_tokens": usage["output_tokens"] // 2}
            yield self._render_event("message_delta", delta=dict.fromkeys(stop), usage=partial_usage)
        if usage and not mode:
            usage = {key: value for key, value in usage.items() if "tokens" in key}
        yield self._render_event("message_delta", delta=stop, **({"usage": usage} if usage else {}))
        yield self._render_event("message_stop")

    def render_error(self, error_body: Any) -> Event:
        return Event(_encode_event(error_body, "error"))

    def _render_block(self, index: int, block: Json) -> Iterator[Event]:
        empty_fields: Json
        if block["type"] == "thinking":
            empty_fields, deltas = {"signature": ""}, [{"type": "signature_delta", "signature": block["signature"]}]
        elif block["type"] == "text":
            empty_fields = {"text": ""}
            deltas = [{"type": "text_delta", "text": chunk} for chunk in self._split_text(block["text"])]
        else:
            arguments = block["input"]
            chunks = [
                "",
                *self._split_text(arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()),
            ]
            empty_fields = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in (chunks if arguments else [""])]
        yield self._render_event("content_block_start", index=index, content_block=block | empty_fields)
        for delta in deltas:
            yield self._render_event("content_block_delta", block["type"] != "thinking", index=index, delta=delta)
        yield self._render_event("content_block_stop", index=index)

    def _render_event(self, name: str, is_delta: bool = False, **fields: Any) -> Event:
        return Event(_encode_event({"type": name, **fields}, name), is_delta)


class ResponsesStream(StreamRenderer):
    _sequence_number = -1

    def render_events(self, body: Json) -> Iterator[Event]:
        start: Json = body | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }
        yield self._render_event("response.created", response=start)
        yield self._render_event("response.in_progress", response=start)
        for index, item in enumerate(body["output"]):
            yield from self._render_item(index, item)
        status = body["status"] if body["status"] in ("completed", "incomplete") else "failed"
        yield self._render_event(f"response.{status}", response=body)

    def render_error(self, error_body: Any) -> Event:
        error = error_body["error"]
        error = error if isinstance(error, dict) else {"code": error_body["code"], "message": error}
        return self._render_event("error", code=error["code"], message=error["message"], param=error.get("param"))

    def _render_item(self, index: int, item: Json) -> Iterator[Event]:
        empty_fields: dict[str, Json] = {
            "reasoning": {"encrypted_content": item.get("encrypted_content", "")[:8]},
            "message": {"content": [], "status": "in_progress"},
            "function_call": {"arguments": "", "status": "in_progress"},
        }
        yield self._render_event(
            "response.output_item.added", output_index=index, item=item | empty_fields[item["type"]]
        )
        position = {"item_id": item["id"], "output_index": index}
        if item["type"] == "function_call":
            yield from self._render_string("function_call_arguments", "arguments", item["arguments"] or "", position)
        for content_index, part in enumerate(item.get("content", ())):
            position["content_index"] = content_index
            field = "text" if part["type"] == "output_text" else "refusal"
            yield self._render_event("response.content_part.added", part=part | {field: ""}, **position)
            yield from self._render_string(part["type"], field, part[field], position | {"logprobs": []})
            yield self._render_event("response.content_part.done", part=part, **position)
        yield self._render_event("response.output_item.done", output_index=index, item=item)

    def _render_string(self, kind: str, field: str, text: str, position: Json) -> Iterator[Event]:
        for chunk in self._split_text(text):
            yield self._render_event(f"response.{kind}.delta", delta=chunk, **position)
        yield self._render_event(f"response.{kind}.done", **{field: text}, **position)

    def _render_event(self, name: str, **fields: Any) -> Event:
        self._sequence_number += 1
        data = {"type": name, "sequence_number": self._sequence_number, **fields}
        return Event(_encode_event(data, name), name.endswith(".delta"))


STREAM_RENDERERS: dict[str, type[StreamRenderer]] = {
    "chat": ChatStream,
    "messages": MessagesStream,
    "responses": ResponsesStream,
}
