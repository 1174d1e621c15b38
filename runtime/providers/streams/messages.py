"""The events of Anthropic's Messages API."""

from collections import defaultdict

from runtime.providers.streams.accumulator import Accumulator, Json, merge_snapshot

# By the type of a delta: its field, and the field of the block that it extends.
_DELTA_FIELDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}


class MessagesAccumulator(Accumulator):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        # By block index and field.
        self._chunks: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._has_text_block = self._has_final_usage = False

    def add_event(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                return self._add_delta(event["index"], event["delta"])
            case "content_block_start":
                return self._start_block(event["index"], event["content_block"])
            case "content_block_stop":
                self.expects_silence = True
            case "message_start":
                self.envelope = dict(event["message"])
            case "message_delta":
                usage = event.get("usage") or {}
                merge_snapshot(self.envelope, event["delta"] | {"usage": usage})
                self._has_final_usage |= usage.get("output_tokens") is not None
                self.expects_silence = False
            case "message_stop":
                self.is_complete = self.is_closed = True
        return ""

    def build_body(self) -> Json:
        for (index, name), chunks in self._chunks.items():
            # `input` stays JSON text, so that invalid arguments are reported to the model as on the other protocols.
            self._blocks[index][name] = "".join(chunks)
        # The output count of `message_start` is a placeholder.
        usage = self.envelope.get("usage") if self._has_final_usage else None
        return self.envelope | {"content": list(self._blocks.values()), "usage": usage}

    def _start_block(self, index: int, block: Json) -> str:
        self._blocks[index] = block
        if block["type"] != "text":
            return ""
        separator, self._has_text_block = "\n\n" if self._has_text_block else "", True
        return separator + self._add_delta(index, {"type": "text_delta", "text": block["text"]})

    def _add_delta(self, index: int, delta: Json) -> str:
        delta_field, block_field = _DELTA_FIELDS.get(delta["type"], ("", ""))
        if not (delta_field and (chunk := delta[delta_field])):
            return ""
        is_text = block_field == "text"
        if block_field != "signature":
            # The API buffers each tool argument until it is complete.
            self._record_output(chunk, expects_silence=not is_text)
        self._chunks[index, block_field].append(chunk)
        return chunk if is_text else ""
