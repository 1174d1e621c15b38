"""The frameworks and configurations that are compared, and the processes that run them."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.billing.workload import ToolBackend
from benchmarks.peers import DEEPAGENTS, OFFLINE_ENVIRON, PEERS_DIRECTORY, PYDANTIC_AI_HARNESS
from benchmarks.peers.job import Answers, Job

KERNOVA, PYDANTIC_AI, LANGCHAIN = "Kernova", "pydantic-ai", "langchain"
PEERS = {PYDANTIC_AI: PYDANTIC_AI_HARNESS, LANGCHAIN: DEEPAGENTS}


class InvalidRun(Exception):
    """A run failed, used another model or had a wrong outcome, so its bill is not comparable."""


@dataclass(frozen=True)
class Contestant:
    framework: str
    # A peer's driver documents its options. Kernova's are efficiency settings.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        settings = (key if value is True else f"{key}={value}" for key, value in self.options.items())
        return " ".join([self.framework, *settings])


def _configure_peers(*frameworks: str, **options: Any) -> list[Contestant]:
    """Return `options` for each of `frameworks`, or for both peers if none is given."""
    return [Contestant(framework, options) for framework in frameworks or PEERS]


_SEARCH_AND_SCRIPTS = [
    *_configure_peers(PYDANTIC_AI, scripts=True, search=1, final_output=True),
    *_configure_peers(LANGCHAIN, scripts=True, search=1),
]
_SEARCH_AND_OUTPUT_LIMITS = [
    *_configure_peers(search=1, result_characters=500),
    *_configure_peers(search=1, result_characters=2_000),
]
_SCRIPTS_OR_CACHING_ALONE = [
    *_configure_peers(PYDANTIC_AI, scripts=True, final_output=True, static_catalog=True),
    *_configure_peers(PYDANTIC_AI, scripts=True, final_output=True),
    *_configure_peers(LANGCHAIN, scripts=True),
    *_configure_peers(PYDANTIC_AI),
]

# For each workload, the configurations that won or came close. The likeliest winner is first, so that the others can be
# stopped early. Every configuration has prompt caching.
COMPETITIVE_CONFIGURATIONS = {
    "audit-3": _SEARCH_AND_SCRIPTS + _SEARCH_AND_OUTPUT_LIMITS,
    "audit-8": _SEARCH_AND_SCRIPTS,
    "audit-25": _SEARCH_AND_SCRIPTS,
    "retail-address": _SCRIPTS_OR_CACHING_ALONE,
    "retail-variants": _SCRIPTS_OR_CACHING_ALONE,
    "retail-cancel": _SCRIPTS_OR_CACHING_ALONE,
    "chats": [*_configure_peers(), *_configure_peers(LANGCHAIN, search=1)],
}
# By kind of workload. Outside the audits the model needs every result whole, so an output limit only adds requests.
ALL_CONFIGURATIONS = {
    "audit": [
        *_SEARCH_AND_SCRIPTS,
        *_configure_peers(PYDANTIC_AI, scripts=True, search=1),
        *_SEARCH_AND_OUTPUT_LIMITS,
        *_configure_peers(search=1, result_characters=10_000),
        *_configure_peers(search=1, result_characters=10_000, history_tokens=48_000),
        *_configure_peers(search=1),
        *_SCRIPTS_OR_CACHING_ALONE,
        *_configure_peers(LANGCHAIN),
    ],
    "retail": [
        *_SCRIPTS_OR_CACHING_ALONE,
        *_configure_peers(LANGCHAIN),
        *_configure_peers(PYDANTIC_AI, scripts=True),
        *_SEARCH_AND_SCRIPTS,
        *_configure_peers(search=1),
    ],
    "chat": [
        *_configure_peers(),
        *_configure_peers(search=1),
        *_configure_peers(history_tokens=4_000),
        *_configure_peers(PYDANTIC_AI, scripts=True),
        *_configure_peers(PYDANTIC_AI, scripts=True, search=1),
    ],
}


class DriverPool(ExitStack):
    """Runs jobs in one process for each framework, which starts on first use and ends with the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._connections: dict[str, Connection] = {}

    def run_job(self, framework: str, job: Job, backend: ToolBackend) -> Answers:
        """Send `job` to the driver of `framework`, and serve its tool calls from `backend` until it ends."""
        if framework not in self._connections:
            self._connections[framework] = self._start_driver(framework)
        connection = self._connections[framework]
        connection.send(asdict(job))
        while True:
            match connection.recv():
                case "call", call:
                    connection.send(backend.call_tool(*call))
                case "answers", answers:
                    return answers
                case "error", message:
                    raise InvalidRun(message)

    def _start_driver(self, framework: str) -> Connection:
        if peer := PEERS.get(framework):
            # As a script, so that Kernova's packages are not on its path: `agents` is also an SDK's name.
            command, environ = [peer.install(), PEERS_DIRECTORY / peer.driver], OFFLINE_ENVIRON
        else:
            command, environ = [sys.executable, "-m", "benchmarks.billing.service"], {"PATH": os.environ["PATH"]}
        connection, driver_connection = Pipe()
        with driver_connection:
            descriptor = driver_connection.fileno()
            self.enter_context(
                subprocess.Popen(
                    [*command, str(descriptor)], env=environ, pass_fds=[descriptor], cwd=PEERS_DIRECTORY.parents[1]
                )
            )
        return self.enter_context(connection)
