"""Formats one client's server-sent events with text deltas.

An event's id holds the length and checksum of the text that the client has. Any web process can therefore compare
that text with the current one, and send either the remainder or a reset, whichever chunks were lost.
"""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from agents.deltas.protocol import TextChunk
from agents.lifecycle.streams import format_server_sent_event
from agents.lifecycle.trajectory import MAX_VALUE_CHARACTERS, format_event_json
from agents.models import TraceEvent
from runtime.security.redaction import MASK

# Keeps an event's line below 64 KiB, the limit of some clients.
_MAX_DELTA_CHARACTERS = 4_000
_CURSOR_PATTERN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,10})-([0-9a-f]{8}))?")


@dataclass(frozen=True)
class StreamCursor:
    """What a client has received: its last trajectory event, and its text since the last reset."""

    event_id: int = 0
    text_length: int = 0
    text_checksum: int = 0

    @classmethod
    def parse(cls, last_event_id: str) -> Self | None:
        match = _CURSOR_PATTERN.fullmatch(last_event_id)
        return match and cls(int(match[1]), int(match[2] or "0"), int(match[3] or "0", 16))

    def __str__(self) -> str:
        text_fields = f"-{self.text_length}-{self.text_checksum:08x}" if self.text_length else ""
        return f"{self.event_id}{text_fields}"

    def has_prefix_of(self, text: str) -> bool:
        return self.text_length <= len(text) and zlib.crc32(text[: self.text_length].encode()) == self.text_checksum

    def add_text(self, text: str) -> Self:
        checksum = zlib.crc32(text.encode(), self.text_checksum)
        return replace(self, text_length=self.text_length + len(text), text_checksum=checksum)


class DeltaEncoder:
    """Each `encode_` method yields the events to send, and advances `cursor` past them."""

    def __init__(self, cursor: StreamCursor, result: str | None = None) -> None:
        self.cursor = cursor
        # The task's `result`. It must be set before `finished` is encoded.
        self.result = result
        self._sends_drafts = result is None
        # The time of the last reply whose text came from the trajectory. Drafts that started earlier are obsolete.
        self._last_reply_time = 0.0
        # That reply's text while the client holds it. Any later text starts with a reset, even if it begins the same.
        self._last_reply_text = ""

    def encode_events(self, events: list[TraceEvent], draft: TextChunk | None = None) -> Iterator[str]:
        """Yield `events`, with each round's text before its tool calls and `result` before `finished`."""
        for event in events:
            if event.type == "finished":
                yield from self.encode_result()
            elif event.type == "model_request" and event.data.get("tool_calls") and self._sends_drafts:
                yield from self._encode_reply(event, draft)
            self.cursor = replace(self.cursor, event_id=event.pk)
            yield format_server_sent_event(self.cursor, event.type, format_event_json(event))

    def encode_draft(self, draft: TextChunk | None) -> Iterator[str]:
        if not draft or draft.started_at <= self._last_reply_time:
            return
        # The draft of a reply that was not streamed starts after the reply's event, and repeats its text.
        if not (self._last_reply_text and self._last_reply_text.startswith(draft.text)):
            yield from self._encode_text(draft.text)

    def encode_result(self) -> Iterator[str]:
        self._sends_drafts = False
        if self.result == self._last_reply_text:
            # The reply's text became the answer, so the client already has it.
            self._last_reply_text = ""
        yield from self._encode_text(self.result or "")

    def _encode_reply(self, event: TraceEvent, draft: TextChunk | None) -> Iterator[str]:
        """The bus may lag behind the database, so prefer the event's text unless it is masked or truncated."""
        text, reply_time = event.data.get("text", ""), event.at.timestamp()
        if MASK not in text and len(text) < MAX_VALUE_CHARACTERS:
            self._last_reply_time = reply_time
            yield from self._encode_text(text)
            self._last_reply_text = text
        elif draft and draft.started_at < reply_time:
            yield from self.encode_draft(draft)

    def _encode_text(self, text: str) -> Iterator[str]:
        """Yield the events after which the client's text equals `text`."""
        if self._last_reply_text or not self.cursor.has_prefix_of(text):
            self.cursor, self._last_reply_text = StreamCursor(self.cursor.event_id), ""
            yield format_server_sent_event(self.cursor, "text_reset", "{}")
        for start in range(self.cursor.text_length, len(text), _MAX_DELTA_CHARACTERS):
            delta = text[start : start + _MAX_DELTA_CHARACTERS]
            self.cursor = self.cursor.add_text(delta)
            yield format_server_sent_event(self.cursor, "text_delta", json.dumps({"text": delta}))
