"""The worker's side of the bus. A task only appends to a buffer, and one thread publishes the watched buffers."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from cachetools import TTLCache

from agents.deltas.protocol import (
    ANNOUNCEMENT_INTERVAL_SECONDS,
    MAX_STREAM_CHUNKS,
    RETRY_DELAY_SECONDS,
    BusUnavailable,
    DeltaBus,
    TextChunk,
)
from runtime.security.redaction import Redactor
from runtime.security.stream_redaction import StreamRedactor
from runtime.text.strings import clean_text

# The rest of a longer answer reaches the client when the task ends. Only a running task has a stream, so this limit
# and the number of task slots bound the memory of the bus.
MAX_DRAFT_CHARACTERS = 250_000
_COALESCING_SECONDS = 0.05
_MAX_WATCHED_KEYS = 1_000_000


class _Draft:
    """The text between two resets. The task's thread calls `append_text`, and the publisher's thread the rest."""

    def __init__(self, redactor: Redactor) -> None:
        self.started_at = time.time()
        self.written_length = 0
        self.redacted_text = ""
        self._pending_deltas: deque[str] = deque()
        self._stream_redactor = StreamRedactor(redactor)
        self._chunk_count = 0

    def append_text(self, text: str) -> None:
        if text := text[: MAX_DRAFT_CHARACTERS - self.written_length]:
            self.written_length += len(text)
            self._pending_deltas.append(text)

    def take_chunk(self) -> TextChunk | None:
        """Return the text that is not published yet, or the whole text if the stream is new, lost or full."""
        deltas = [self._pending_deltas.popleft() for _ in range(len(self._pending_deltas))]
        new_text = self._stream_redactor.redact_delta(clean_text("".join(deltas))) if deltas else ""
        if self._chunk_count and not new_text:
            return None
        offset = len(self.redacted_text) if self._chunk_count % MAX_STREAM_CHUNKS else 0
        self.redacted_text += new_text
        self._chunk_count = self._chunk_count + 1 if offset else 1
        return TextChunk(self.started_at, offset, self.redacted_text[offset:])

    def mark_unpublished(self) -> None:
        self._chunk_count = 0


class TextBuffer:
    """Implements `runtime.text.streaming.TextListener` for one claim. It never blocks."""

    def __init__(self, redactor: Redactor, wakeup: threading.Event) -> None:
        self.draft: _Draft | None = None
        self.is_watched = False
        self._redactor = redactor
        self._wakeup = wakeup

    def write_text(self, text: str) -> None:
        draft = self.draft if self.draft and self.draft.written_length else _Draft(self._redactor)
        draft.append_text(text)
        self.draft = draft
        if self.is_watched and not draft.redacted_text:
            # Only the text after a draft's first chunk is coalesced.
            self._wakeup.set()

    def reset_text(self) -> None:
        if self.draft and self.draft.written_length:
            self.draft = _Draft(self._redactor)


class DeltaPublisher:
    """Publishes a task's text only after a web process has announced that it is watched."""

    def __init__(self, bus: DeltaBus) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._buffers: dict[str, TextBuffer] = {}
        self._watched_keys: TTLCache[str, bool] = TTLCache(_MAX_WATCHED_KEYS, ttl=3 * ANNOUNCEMENT_INTERVAL_SECONDS)
        self._closed_keys: set[str] = set()
        bus.subscribe({"watched": self._mark_watched})
        threading.Thread(target=self._run_loop, name="delta-publisher", daemon=True).start()

    @contextmanager
    def open_buffer(self, key: str, redactor: Redactor) -> Iterator[TextBuffer]:
        """Yield the listener for the stream `key`. The stream is deleted after the block exits."""
        buffer = TextBuffer(redactor, self._wakeup)
        with self._lock:
            self._buffers[key] = buffer
            buffer.is_watched = key in self._watched_keys
        try:
            yield buffer
        finally:
            with self._lock:
                # This process may already have claimed the task again.
                if self._buffers.get(key) is buffer:
                    del self._buffers[key]
                if buffer.is_watched:
                    self._closed_keys.add(key)
                    self._wakeup.set()

    def _mark_watched(self, keys: Collection[str]) -> None:
        with self._lock:
            for key in keys:
                self._watched_keys[key] = True
                if (buffer := self._buffers.get(key)) and not buffer.is_watched:
                    buffer.is_watched = True
                    self._wakeup.set()

    def _run_loop(self) -> None:
        drafts: dict[str, _Draft] = {}
        while True:
            self._wakeup.wait(_COALESCING_SECONDS if drafts else None)
            self._wakeup.clear()
            with self._lock:
                closed_keys, self._closed_keys = self._closed_keys, set()
                drafts = {
                    key: buffer.draft for key, buffer in self._buffers.items() if buffer.is_watched and buffer.draft
                }
            if closed_keys:
                with suppress(BusUnavailable):
                    self._bus.delete_streams(closed_keys)
            self._publish_drafts(drafts)

    def _publish_drafts(self, drafts: dict[str, _Draft]) -> None:
        if not (chunks := {key: chunk for key, draft in drafts.items() if (chunk := draft.take_chunk())}):
            return
        try:
            lost_keys = self._bus.append_chunks(chunks)
        except BusUnavailable:
            lost_keys = chunks.keys()
            time.sleep(RETRY_DELAY_SECONDS)
        for key in lost_keys:
            drafts[key].mark_unpublished()
