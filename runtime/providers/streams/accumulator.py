"""The state that the three protocols' accumulators share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

type Json = dict[str, Any]


class Accumulator(ABC):
    """Collects the events of one stream. An event of the wrong shape raises one of `SHAPE_ERRORS`."""

    # The request fields that enable streaming.
    request_fields: ClassVar[Mapping[str, Any]] = {"stream": True}
    # Whether a server may be silent while the model writes a tool call, with no event to announce it.
    may_buffer_tool_calls: ClassVar[bool] = False

    def __init__(self) -> None:
        # The reply's top-level fields so far, such as `model` and `usage`.
        self.envelope: Json = {}
        # Every chunk of text, reasoning and tool arguments, from which a broken stream's cost is estimated.
        self.output_chunks: list[str] = []
        # Whether a terminal marker has arrived. Usage may still follow it.
        self.is_complete = False
        # Whether the protocol's last event has arrived.
        self.is_closed = False
        # True before the first token, and while the model may be reasoning or the provider may be buffering.
        self.expects_silence = True

    @abstractmethod
    def add_event(self, event: Json) -> str:
        """Return the text that `event` adds to the answer."""

    @abstractmethod
    def build_body(self) -> Json:
        """Return the body that the same request would have got without `stream`."""

    def add_done_marker(self) -> None:
        """Handle `data: [DONE]`, which gateways append on every protocol."""
        self.is_closed = True

    def _record_output(self, chunk: str, *, expects_silence: bool = False) -> str:
        if not isinstance(chunk, str):
            raise TypeError("The delta is not a string.")
        self.output_chunks.append(chunk)
        self.expects_silence = expects_silence
        return chunk


def merge_snapshot(current: Json, snapshot: Json) -> None:
    """Update `current` at every depth with the values of `snapshot` that are not null. Counts are never added."""
    for key, value in snapshot.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict):
            merge_snapshot(current[key], value)
        elif value is not None:
            current[key] = value
