"""The delta bus without Redis. It connects the worker and the web server of one process."""

import itertools
from collections.abc import Collection, Mapping

from agents.deltas.protocol import Channel, Handler, TextChunk


class MemoryBus:
    """Implements `DeltaBus`. One thread appends, and the other operations are atomic, so it needs no lock."""

    def __init__(self) -> None:
        self._streams: dict[str, list[tuple[int, TextChunk]]] = {}
        self._chunk_ids = itertools.count(1)
        self._subscribers: list[Mapping[Channel, Handler]] = []

    def subscribe(self, handlers: Mapping[Channel, Handler]) -> None:
        self._subscribers.append(handlers)

    def announce_watched(self, keys: Collection[str]) -> None:
        self._notify_subscribers("watched", keys)

    def append_chunks(self, chunks: Mapping[str, TextChunk]) -> Collection[str]:
        missing_keys = []
        for key, chunk in chunks.items():
            entry = next(self._chunk_ids), chunk
            if chunk.offset == 0:
                self._streams[key] = [entry]
            elif stream := self._streams.get(key):
                stream.append(entry)
            else:
                missing_keys.append(key)
        self._notify_subscribers("appended", chunks.keys())
        return missing_keys

    def read_chunks(self, last_ids: Mapping[str, str]) -> Mapping[str, list[tuple[str, TextChunk]]]:
        return {
            key: [(str(chunk_id), chunk) for chunk_id, chunk in self._streams.get(key, ()) if chunk_id > last_id]
            for key, last_id in zip(last_ids, map(int, last_ids.values()), strict=True)
        }

    def delete_streams(self, keys: Collection[str]) -> None:
        for key in keys:
            self._streams.pop(key, None)
        self._notify_subscribers("closed", keys)

    def _notify_subscribers(self, channel: Channel, keys: Collection[str]) -> None:
        for handlers in self._subscribers:
            if channel in handlers:
                handlers[channel](keys)
