"""The chunks of Chat Completions."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from runtime.providers.chat import read_content_text
from runtime.providers.streams.accumulator import Accumulator, Json, merge_snapshot

_ENVELOPE_FIELDS = ("id", "model", "service_tier")
_CHOICE_FIELDS = ("finish_reason", "native_finish_reason", "error")
_HIDDEN_TEXT_FIELDS = ("reasoning_content", "reasoning", "refusal")
# The field that is split into chunks, by the type of an entry of `reasoning_details`.
_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass
class _PartialCall:
    fields: Json = field(default_factory=dict)
    function: Json = field(default_factory=dict)
    argument_chunks: list[str] = field(default_factory=list)

    def build_call(self) -> Json:
        return self.fields | {"function": {"arguments": "".join(self.argument_chunks)} | self.function}


class ChatAccumulator(Accumulator):
    request_fields: ClassVar[Mapping[str, Any]] = {"stream": True, "stream_options": {"include_usage": True}}
    # xAI, Gemini and Ollama send a call in one chunk, once it is complete.
    may_buffer_tool_calls = True

    def __init__(self) -> None:
        super().__init__()
        self._choice: Json = {}
        self._chunks_by_field: defaultdict[str, list[str]] = defaultdict(list)
        self._reasoning_details: list[Json] = []
        self._calls: list[_PartialCall] = []
        self._calls_by_index: dict[int | None, _PartialCall] = {}
        self._has_final_usage = False

    def add_event(self, event: Json) -> str:
        for key in _ENVELOPE_FIELDS:
            if value := event.get(key):
                self.envelope[key] = value
        choice = (event.get("choices") or [{}])[0]
        text = self._add_delta(delta) if (delta := choice.get("delta")) else ""
        if choice.get("finish_reason") or choice.get("error"):
            merge_snapshot(self._choice, {key: choice.get(key) for key in _CHOICE_FIELDS})
            self.is_complete, self.expects_silence = True, False
        if usage := event.get("usage") or choice.get("usage"):
            merge_snapshot(self.envelope, {"usage": usage})
            self._has_final_usage = self.is_complete
        return text

    def add_done_marker(self) -> None:
        self.is_complete = self.is_closed = self._has_final_usage = True

    def build_body(self) -> Json:
        message: Json = {name: "".join(chunks) for name, chunks in self._chunks_by_field.items()}
        message["tool_calls"] = [call.build_call() for call in self._calls]
        message["reasoning_details"] = self._reasoning_details
        usage = self.envelope.get("usage") if self._has_final_usage else None
        return self.envelope | {"choices": [self._choice | {"message": message}], "usage": usage}

    def _add_delta(self, delta: Json) -> str:
        for name in _HIDDEN_TEXT_FIELDS:
            if chunk := delta.get(name):
                self._chunks_by_field[name].append(self._record_output(str(chunk), expects_silence=True))
        for detail in delta.get("reasoning_details") or ():
            self._add_reasoning_detail(detail)
        for call in delta.get("tool_calls") or ():
            self._add_call_delta(call)
        if text := read_content_text(delta.get("content") or ""):
            self._chunks_by_field["content"].append(self._record_output(text))
        return text

    def _add_reasoning_detail(self, detail: Json) -> None:
        previous = self._reasoning_details[-1] if self._reasoning_details else {}
        name = _DETAIL_TEXT_FIELDS.get(detail.get("type", ""))
        if name and all(previous.get(key) == detail.get(key) for key in ("type", "index")):
            merge_snapshot(previous, detail | {name: (previous.get(name) or "") + (detail.get(name) or "")})
        else:
            self._reasoning_details.append(detail)

    def _add_call_delta(self, delta: Json) -> None:
        index, call_id, function = delta.get("index"), delta.get("id"), delta.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        call = self._calls_by_index.get(index)
        # Some servers omit `index`, or give every call the same one. A name with another id then starts a call.
        is_another_call = call and name and (call_id != call.fields.get("id") if call_id else index is None)
        if call is None or is_another_call:
            call = self._calls_by_index[index] = _PartialCall()
            self._calls.append(call)
        if name:
            call.function["name"] = self._record_output(name, expects_silence=True)
        if isinstance(arguments, dict):
            call.function["arguments"] = arguments
        elif arguments:
            call.argument_chunks.append(self._record_output(arguments))
        merge_snapshot(call.fields, {"id": call_id or None, "extra_content": delta.get("extra_content")})
