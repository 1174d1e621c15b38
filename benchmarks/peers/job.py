"""The job that every framework runs. Peers import this in their own environments: standard library only."""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

MAX_OUTPUT_TOKENS = 8_192
MAX_ROUNDS = 100

# For each conversation, the answer to each of its messages.
Answers = list[list[str]]
# Starts a conversation, and returns the function that answers its messages one by one.
ConversationFactory = Callable[[], Callable[[str], str]]


@dataclass(frozen=True)
class Job:
    """`provider` is `anthropic`, for the Messages protocol, or `openai`, for Responses."""

    provider: str
    model: str
    base_url: str
    api_key: str
    instructions: str
    # Each has a name, a description and parameters.
    tools: list[dict[str, Any]]
    # The user's messages in each conversation.
    conversations: list[list[str]]
    write_tools: list[str] = field(default_factory=list)
    # The framework's configuration. Each driver documents its keys.
    options: dict[str, Any] = field(default_factory=dict)


class Toolbox:
    """Forwards tool calls over `connection` to the benchmark's process, which holds the tools' state."""

    def __init__(self, connection: Connection) -> None:
        self.conversation_index = 0
        self._connection = connection
        self._lock = threading.Lock()

    def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        with self._lock:
            self._connection.send(("call", (self.conversation_index, name, arguments)))
            return self._connection.recv()

    def build_function(self, name: str) -> Callable[..., Any]:
        """Return the tool as a function whose JSON results are parsed, so that a script can filter them."""
        return lambda **arguments: parse_result(self.call_tool(name, arguments))

    def build_text_function(self, name: str, *, use_json_lines: bool = False) -> Callable[..., str]:
        """Return the tool as a function whose JSON results are minified text, or a line for each row of an array."""
        dump_json = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)

        def call_tool(**arguments: Any) -> str:
            result = parse_result(self.call_tool(name, arguments))
            if use_json_lines and isinstance(result, list):
                return "\n".join(map(dump_json, result))
            return result if isinstance(result, str) else dump_json(result)

        return call_tool


DriverFactory = Callable[[Job, Toolbox], ConversationFactory]


def parse_result(text: str) -> Any:
    """Return the JSON object or array that `text` encodes, or else `text`."""
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(text)
    return text


def receive_jobs() -> Iterator[tuple[Job, Connection]]:
    """Yield each job that arrives on the file descriptor in `sys.argv[1]`, until the benchmark closes it."""
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError):
        while True:
            yield Job(**connection.recv()), connection


def run_job(build_driver: DriverFactory, job: Job, connection: Connection) -> None:
    """Run the conversations of `job` in order, and send their answers or the first error to `connection`."""
    toolbox, answers = Toolbox(connection), []
    try:
        start_conversation = build_driver(job, toolbox)
        for index, messages in enumerate(job.conversations):
            toolbox.conversation_index = index
            answers.append(list(map(start_conversation(), messages)))
    except Exception as error:
        connection.send(("error", repr(error)))
    else:
        connection.send(("answers", answers))


def run_driver(build_driver: DriverFactory) -> None:
    """Run a driver as a script: `python DRIVER FILE_DESCRIPTOR`."""
    for job, connection in receive_jobs():
        run_job(build_driver, job, connection)
