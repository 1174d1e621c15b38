"""The steps of a script, each of which says how the simulator answers one request."""

import enum
import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final, Literal, get_args

DEFAULT_TEXT = "This is a simulated reply."

FailureKind = Literal[
    "rate_limit",
    "billing",
    "auth",
    "forbidden",
    "model_not_found",
    "context_overflow",
    "overloaded",
    "content_filter",
    "invalid_request",
]
StreamFault = Literal["close", "disconnect", "stall", "keep_alive", "drip"]


@dataclass(frozen=True)
class Counts:
    """Disjoint token counts. `output` includes reasoning, however the provider reports it."""

    fresh: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    long_write: int = 0  # the part of `cache_write` that was stored with the longer, more expensive TTL

    @property
    def input(self) -> int:
        return self.fresh + self.cache_read + self.cache_write


class Omitted(enum.Enum):
    USAGE = enum.auto()


NO_USAGE: Final = Omitted.USAGE


@dataclass(frozen=True)
class Call:
    """A tool call by its wire name. A string of arguments is sent as it is, and None as JSON null."""

    name: str
    arguments: Mapping[str, Any] | str | None = field(default_factory=dict)
    id: str = field(default="", compare=False)  # generated in the provider's format when empty


@dataclass(frozen=True)
class Say:
    """A successful reply.

    `stop` is length, refusal, content_filter, failed, malformed_call, or a value of the protocol's own.
    `service_tier` and `inference_geo` are the account's defaults, which a request may override.
    The fields from `chunk_delay` on apply to a request with `stream`; None selects the default.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning_tokens: int | None = None
    delay: float = 0
    usage: Counts | Omitted | None = None
    stop: str | None = None
    served_model: str | None = None
    gate: threading.Event | None = None
    service_tier: str = "default"
    inference_geo: str = "global"
    refusal_category: str | None = "cyber"
    chunk_delay: float | None = None
    chunk_characters: int | None = None
    keep_alives: bool = False
    usage_events: Literal["running", "final"] | None = None
    ignores_stream: bool = False


def calls(*tool_calls: Call) -> Say:
    """Return a reply that consists only of parallel `tool_calls`."""
    return Say(calls=tool_calls)


@dataclass(frozen=True)
class Fail:
    """An error response in the provider's format."""

    kind: FailureKind
    retry_after: float | None = None
    delay: float = 0

    def __post_init__(self) -> None:
        if self.kind not in get_args(FailureKind):
            raise ValueError(f"Unknown failure {self.kind!r}; choose from {', '.join(get_args(FailureKind))}.")


@dataclass(frozen=True)
class Raw:
    """An exact response, not billed. A body that is neither bytes nor text is sent as JSON."""

    status: int
    body: Any
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Hang:
    """Bills the reply at once and sends it after `seconds`."""

    seconds: float
    _: KW_ONLY
    reply: Say = Say(DEFAULT_TEXT)


@dataclass(frozen=True)
class Disconnect:
    """Bills the reply, sends 200 and half of the JSON body, then closes the connection. It ignores `stream`."""

    _: KW_ONLY
    reply: Say = Say(DEFAULT_TEXT)


@dataclass(frozen=True)
class Trickle:
    """Bills the reply and spreads its body over `seconds`, in chunks too frequent to trigger a read timeout."""

    seconds: float
    _: KW_ONLY
    reply: Say = Say(DEFAULT_TEXT)


@dataclass(frozen=True)
class BrokenStream:
    """Bills the reply, and sends its first `after_events` events and then `fault`.

    A negative `after_events` counts from the end, and None ends after half of the text and tool arguments.
    A request without `stream` is disconnected mid-body.
    """

    fault: StreamFault | FailureKind
    after_events: int | None = None
    _: KW_ONLY
    reply: Say = Say(DEFAULT_TEXT)

    def __post_init__(self) -> None:
        if self.fault not in (faults := (*get_args(StreamFault), *get_args(FailureKind))):
            raise ValueError(f"Unknown fault {self.fault!r}; choose from {', '.join(faults)}.")


@dataclass(frozen=True)
class Garbage:
    """A 200 whose body is a proxy's web page. Not billed."""


Step = Say | Call | str | Fail | Raw | Hang | Disconnect | Trickle | BrokenStream | Garbage
