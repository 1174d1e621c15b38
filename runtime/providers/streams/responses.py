"""The events of OpenAI's Responses API. The terminal event contains the whole reply."""

from runtime.providers.streams.accumulator import Accumulator, Json, merge_snapshot


class ResponsesAccumulator(Accumulator):
    def __init__(self) -> None:
        super().__init__()
        self._finished_items: list[Json] = []
        self._is_commentary = False
        # The item id and content index of the latest text.
        self._text_position: tuple[object, object] | None = None

    def add_event(self, event: Json) -> str:
        match event_type := event.get("type"):
            case "response.output_text.delta":
                return self._add_text(event)
            case "response.function_call_arguments.delta" | "response.refusal.delta":
                self._record_output(event["delta"])
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                self._record_output(event["delta"], expects_silence=True)
            case "response.output_item.added":
                self._is_commentary, self.expects_silence = event["item"].get("phase") == "commentary", True
            case "response.output_item.done":
                self._finished_items.append(event["item"])
                self.expects_silence = True
            case "response.created":
                self.envelope = dict(event["response"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.envelope = {"status": event_type.removeprefix("response.")} | event["response"]
                self.is_complete = self.is_closed = True
        return ""

    def build_body(self) -> Json:
        # Some servers leave the items, or their `encrypted_content`, out of the terminal event.
        items = self.envelope.get("output") or self._finished_items
        encrypted_contents = {item.get("id"): item.get("encrypted_content") for item in self._finished_items}
        for item in items:
            merge_snapshot(item, {"encrypted_content": encrypted_contents.get(item.get("id"))})
        return self.envelope | {"output": items}

    def _add_text(self, event: Json) -> str:
        text = self._record_output(event["delta"])
        if self._is_commentary:
            # Only the complete reply shows whether commentary belongs to its text.
            return ""
        previous_position, self._text_position = self._text_position, (event.get("item_id"), event.get("content_index"))
        return text if previous_position in (None, self._text_position) else "\n\n" + text
