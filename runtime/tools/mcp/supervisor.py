"""Runs one MCP server, and terminates it and its descendants when the worker sends SIGTERM or dies.

This is a script, run as `python -I -S supervisor.py WORKER_PID COMMAND...`. It is a separate process because a killed
worker cannot clean up. The server inherits the worker's pipes, so no message passes through here.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 1.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise_server(worker_pid: int, command: list[str]) -> int:
    stop_requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
    if sys.platform == "linux":
        # Descendants that leave the server's process group become our children when their parents end.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    server = subprocess.Popen(command, process_group=0)
    # Only the server may hold the pipes, or the worker would not see them close when it exits.
    os.close(0)
    os.close(1)
    while server.poll() is None and not stop_requests and os.getppid() == worker_pid:
        _wait_for_exit(server, 0.2)
        _reap_orphans(server)
    # Its stdin is closed by now, which is how an MCP server is asked to exit.
    _wait_for_exit(server, GRACE_SECONDS)
    # Read before the signals below, so that termination by the supervisor does not count as a failure.
    status = server.returncode or 0
    _terminate_process_group(server)
    _kill_orphans()
    return status


def _wait_for_exit(server: subprocess.Popen[bytes], seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        server.wait(seconds)


def _terminate_process_group(server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            server.poll()
            _reap_orphans(server)
            os.killpg(server.pid, 0)
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def _list_child_pids() -> list[int]:
    with suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    return []


def _reap_orphans(server: subprocess.Popen[bytes]) -> None:
    for pid in _list_child_pids():
        if pid != server.pid:
            os.waitpid(pid, os.WNOHANG)


def _kill_orphans() -> None:
    while orphans := _list_child_pids():
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    sys.exit(supervise_server(int(sys.argv[1]), sys.argv[2:]))
