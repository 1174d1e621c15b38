"""What workers and web processes exchange: a stream of text chunks for each task, and broadcast notifications."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol
from uuid import UUID

# `watched` goes from web processes to workers. `appended` and `closed` go the other way.
type Channel = Literal["watched", "appended", "closed"]
type Handler = Callable[[Collection[str]], None]

MAX_STREAM_CHUNKS = 1_000
# A worker deletes its streams when a claim ends. They expire only if it was killed or could not reach the bus.
STREAM_EXPIRY_SECONDS = 300
ANNOUNCEMENT_INTERVAL_SECONDS = 2
RETRY_DELAY_SECONDS = 1


class BusUnavailable(Exception):
    """An operation on the bus failed or timed out."""


@dataclass(frozen=True)
class TextChunk:
    """Redacted text at character `offset` of a draft. A draft is the text between two resets."""

    # Identifies the draft. It is on the worker's clock, like the task's `model_request` events.
    started_at: float
    offset: int
    text: str


class DeltaBus(Protocol):
    """Every method except `subscribe` may block and may raise `BusUnavailable`."""

    def subscribe(self, handlers: Mapping[Channel, Handler]) -> None:
        """Call each handler, on any thread, with the keys of every notification on its channel."""

    def announce_watched(self, keys: Collection[str]) -> None: ...

    def append_chunks(self, chunks: Mapping[str, TextChunk]) -> Collection[str]:
        """Append a chunk to each stream, and notify `appended`. A chunk at offset 0 replaces the stream's content.

        Returns the keys whose chunk was dropped because its offset is not 0 and the stream does not exist.
        """

    def read_chunks(self, last_ids: Mapping[str, str]) -> Mapping[str, list[tuple[str, TextChunk]]]:
        """Return each stream's ids and chunks after its id in `last_ids`. The id "0" precedes all others."""

    def delete_streams(self, keys: Collection[str]) -> None:
        """Delete the streams, and notify `closed`."""


def build_stream_key(tenant_id: UUID, task_id: UUID) -> str:
    return f"kernova:deltas:{tenant_id}:{task_id}"
