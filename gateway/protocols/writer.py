"""The interface through which an answer or an error is written in a client's protocol."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

import orjson

from common.errors import ApiError
from gateway.exchange import Answer
from gateway.protocols.parsing import Json


class ReplyWriter(ABC):
    """Writes one reply, either with `render_reply` or as a stream. `model` is the name that the client sent."""

    # An event that clients ignore.
    keep_alive: ClassVar[bytes] = b": waiting\n\n"

    def __init__(self, model: str) -> None:
        self._model = model
        self._id = uuid.uuid4().hex
        self._created_at = int(time.time())

    @abstractmethod
    def render_reply(self, answer: Answer) -> Json: ...

    @abstractmethod
    def start_stream(self) -> bytes: ...

    @abstractmethod
    def write_text(self, text: str) -> bytes: ...

    @abstractmethod
    def finish_stream(self, answer: Answer) -> bytes:
        """Write all of `answer` except its text, which `write_text` has received."""

    @abstractmethod
    def fail_stream(self, error: ApiError) -> bytes: ...


def format_event(event: Json) -> bytes:
    """Format a server-sent event that is named by its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))
