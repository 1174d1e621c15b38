"""The transport to a server that runs as a child process.

The SDK's transport has no message size limit, and leaves orphan processes when the worker is killed.
"""

import errno
import logging
import os
import shutil
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from runtime.tools.mcp.config import MAX_MESSAGE_BYTES, ServerConfig, StdioTransport
from runtime.tools.mcp.streams import MessageStreams

INHERITED_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_SUPERVISOR_PATH = Path(__file__).with_name("supervisor.py")
_STOP_TIMEOUT_SECONDS = 5
_CLOSED_PIPE_ERRORS = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_stdio_streams(
    config: ServerConfig, transport: StdioTransport, on_end: Callable[[str], None]
) -> AsyncIterator[MessageStreams]:
    """Start the server and yield its streams. `on_end` receives the cause as soon as it can no longer respond."""
    env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | dict(transport.env)
    if not shutil.which(transport.command, path=env.get("PATH")):
        raise FileNotFoundError(errno.ENOENT, "its command was not found")
    command = [sys.executable, "-I", "-S", str(_SUPERVISOR_PATH), str(os.getpid()), transport.command, *transport.args]
    process = await anyio.open_process(command, env=env, start_new_session=True)
    assert process.stdin and process.stdout and process.stderr  # noqa: PT018 (narrows the types)
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    stderr_tail: deque[bytes] = deque(maxlen=20)
    with to_client, incoming, outgoing, from_client:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_read_messages, process.stdout, to_client, on_end)
                tasks.start_soon(_write_messages, from_client, process.stdin)
                tasks.start_soon(_collect_stderr_tail, process.stderr, stderr_tail)
                try:
                    yield incoming, outgoing
                finally:
                    await _stop_process(process)
                    tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope() as cancel_scope:
                # Cancelled from the start, `aclose` releases the pipes without waiting for anything.
                cancel_scope.cancel()
                await process.aclose()
            if process.returncode and stderr_tail:
                stderr_text = config.redact_text(b"\n".join(stderr_tail).decode(errors="replace"))
                logger.warning(
                    "The MCP server %r exited with status %s: %s", config.name, process.returncode, stderr_text
                )


async def _read_messages(
    stdout: ByteReceiveStream, messages: ObjectSendStream[SessionMessage | Exception], on_end: Callable[[str], None]
) -> None:
    lines = BufferedByteReceiveStream(stdout)
    async with messages:
        try:
            while True:
                line = await lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
                # Servers also print banners and logs to stdout; a line that is not a JSON-RPC message is skipped.
                with suppress(ValueError):
                    message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
                    await messages.send(SessionMessage(message))
        except anyio.DelimiterNotFound:
            on_end(f"it sent a message of more than {MAX_MESSAGE_BYTES:,} bytes")
        except _CLOSED_PIPE_ERRORS:
            on_end("its process ended")


async def _write_messages(messages: ObjectReceiveStream[SessionMessage], stdin: ByteSendStream) -> None:
    async with messages:
        with suppress(*_CLOSED_PIPE_ERRORS):
            async for item in messages:
                await stdin.send(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _collect_stderr_tail(stderr: ByteReceiveStream, lines: deque[bytes]) -> None:
    unfinished = b""
    with suppress(*_CLOSED_PIPE_ERRORS):
        async for chunk in stderr:
            *finished, unfinished = (unfinished[-65_536:] + chunk).split(b"\n")
            lines.extend(finished)


async def _stop_process(process: Process) -> None:
    with anyio.move_on_after(_STOP_TIMEOUT_SECONDS, shield=True):
        with suppress(ProcessLookupError):
            process.terminate()
        if process.stdin:
            with suppress(*_CLOSED_PIPE_ERRORS):
                await process.stdin.aclose()
        # `wait` would also wait for the pipes, which stay open while output is unread.
        while process.returncode is None:
            await anyio.sleep(0.01)
