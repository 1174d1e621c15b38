"""The pair of streams that Kernova's own transports yield to the SDK's `Client`."""

from anyio.abc import ObjectSendStream
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.shared.message import SessionMessage

type MessageStreams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], ObjectSendStream[SessionMessage]]
