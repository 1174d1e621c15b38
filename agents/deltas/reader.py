"""The web process's side of the bus. One thread reads the streams of all the tasks that its clients watch."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from agents.deltas.protocol import (
    ANNOUNCEMENT_INTERVAL_SECONDS,
    RETRY_DELAY_SECONDS,
    BusUnavailable,
    DeltaBus,
    TextChunk,
)


@dataclass
class TextFeed:
    """One task's live text, shared by all its event streams in this process."""

    # The current draft from offset 0, or None if no worker is known to be writing one.
    draft: TextChunk | None = None
    close_count: int = 0
    last_chunk_id: str = "0"
    callbacks: list[Callable[[], object]] = field(default_factory=list)

    def apply_chunks(self, entries: list[tuple[str, TextChunk]]) -> None:
        """Skip a chunk that does not continue the draft: it follows a lost chunk, or its worker has lost the lease."""
        draft = self.draft
        for _, chunk in entries:
            if chunk.offset == 0:
                draft = chunk
            elif draft and (draft.started_at, len(draft.text)) == (chunk.started_at, chunk.offset):
                draft = TextChunk(draft.started_at, 0, draft.text + chunk.text)
        self.draft, self.last_chunk_id = draft, entries[-1][0]

    def discard_draft(self) -> None:
        self.draft, self.last_chunk_id = None, "0"
        self.close_count += 1


class DeltaReader:
    def __init__(self, bus: DeltaBus) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._feeds: dict[str, TextFeed] = {}
        self._new_keys: set[str] = set()
        self._appended_keys: set[str] = set()
        self._closed_keys: set[str] = set()
        bus.subscribe(
            {
                "appended": lambda keys: self._enqueue_keys(self._appended_keys, keys),
                "closed": lambda keys: self._enqueue_keys(self._closed_keys, keys),
            }
        )
        threading.Thread(target=self._run_loop, name="delta-reader", daemon=True).start()

    @contextmanager
    def watch_stream(self, key: str, on_change: Callable[[], object]) -> Iterator[TextFeed]:
        """Yield the feed of the stream `key`. `on_change` is called on the reader's thread, and must not block."""
        with self._lock:
            feed = self._feeds.setdefault(key, TextFeed())
            feed.callbacks.append(on_change)
        self._enqueue_keys(self._new_keys, [key])
        try:
            yield feed
        finally:
            with self._lock:
                feed.callbacks.remove(on_change)
                if not feed.callbacks:
                    del self._feeds[key]

    def _enqueue_keys(self, queue: set[str], keys: Collection[str]) -> None:
        with self._lock:
            if watched_keys := [key for key in keys if key in self._feeds]:
                queue.update(watched_keys)
                self._wakeup.set()

    def _take_feeds(self, queue: set[str]) -> dict[str, TextFeed]:
        with self._lock:
            feeds = {key: self._feeds[key] for key in queue if key in self._feeds}
            queue.clear()
        return feeds

    def _run_loop(self) -> None:
        next_announcement_time = 0.0
        while True:
            self._wakeup.wait(next_announcement_time - time.monotonic() if self._feeds else None)
            self._wakeup.clear()
            if time.monotonic() >= next_announcement_time:
                # Reaches workers that have started since, and makes up for lost notifications.
                with self._lock:
                    self._new_keys.update(self._feeds)
                next_announcement_time = time.monotonic() + ANNOUNCEMENT_INTERVAL_SECONDS
            try:
                self._update_feeds()
            except BusUnavailable:
                time.sleep(RETRY_DELAY_SECONDS)

    def _update_feeds(self) -> None:
        closed_feeds = self._take_feeds(self._closed_keys)
        for feed in closed_feeds.values():
            feed.discard_draft()
            self._run_callbacks(feed)
        if new_feeds := self._take_feeds(self._new_keys):
            self._bus.announce_watched(new_feeds.keys())
        if feeds := new_feeds | self._take_feeds(self._appended_keys):
            for key, entries in self._bus.read_chunks({key: feed.last_chunk_id for key, feed in feeds.items()}).items():
                if entries:
                    feeds[key].apply_chunks(entries)
                    self._run_callbacks(feeds[key])

    def _run_callbacks(self, feed: TextFeed) -> None:
        # Under the lock, so that no callback runs after its `watch_stream` block has exited.
        with self._lock:
            for callback in feed.callbacks:
                callback()
