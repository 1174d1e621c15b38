"""Child processes for native code that holds the GIL, cannot be interrupted, and takes a tenant's input.

A child answers one JSON request per line, under CPU and memory limits. This module imports only the standard library,
so that a child starts quickly.
"""

import atexit
import json
import os
import resource
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

CPU_LIMIT_SECONDS = 0.5
MEMORY_LIMIT_BYTES = 512 * 1024 * 1024
LIMITS_TEXT = f"{CPU_LIMIT_SECONDS} seconds of CPU time and {MEMORY_LIMIT_BYTES >> 20} MiB of memory"
# Starting one costs 30 ms of CPU or more, so enough are kept for the tasks that need one at the same moment.
_MAX_IDLE_PROCESS_COUNT = 8
_IMPORT_ROOT = Path(__file__).parents[2]


class ProcessLimitExceeded(Exception):
    """The request exceeded the CPU or memory limit."""


class ProcessPool:
    """Processes that run `module_name`, which must call `serve_requests`."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name
        self._idle_processes: deque[subprocess.Popen[bytes]] = deque()
        atexit.register(self._stop_idle_processes)
        # A forked process must not write to its parent's pipes.
        os.register_at_fork(after_in_child=self._idle_processes.clear)

    def send_request(self, arguments_json: str) -> Any:
        """Call the handler in a process that no other caller is using, so one tenant never waits for another."""
        process = self._acquire_process()
        assert process.stdin and process.stdout  # noqa: PT018 (narrows the types)
        response = b""
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(f"{arguments_json}\n".encode())
                process.stdin.flush()
                response = process.stdout.readline()
        finally:
            if response.endswith(b"\n") and len(self._idle_processes) < _MAX_IDLE_PROCESS_COUNT:
                self._idle_processes.append(process)
            else:
                _stop_process(process)
        if not response.endswith(b"\n"):
            raise ProcessLimitExceeded
        return json.loads(response)

    def _acquire_process(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (process := self._idle_processes.pop()).poll() is not None:
                _stop_process(process)
            return process
        # A separate session keeps a terminal's SIGINT away. The process exits when its stdin closes.
        process = subprocess.Popen(
            [sys.executable, "-m", self._module_name],
            cwd=_IMPORT_ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if not (process.stdout and process.stdout.readline()):
            _stop_process(process)
            raise ChildProcessError(f"{self._module_name} did not start (exit status {process.returncode}).")
        return process

    def _stop_idle_processes(self) -> None:
        with suppress(IndexError):
            while True:
                _stop_process(self._idle_processes.pop())


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def serve_requests(handler: Callable[..., Any]) -> None:
    """Run in the child: call `handler` with the JSON array on each line of stdin, and print its result as JSON."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # macOS rejects this limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    # The default action terminates the process, also inside native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_SECONDS)
        print(json.dumps(handler(*json.loads(line))), flush=True)
