"""The thread pool that external tools run on.

A `ThreadPoolExecutor` would keep the process from exiting while a tool hangs, and a new thread for each call costs a
tenth of a round's CPU.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_TIMEOUT_SECONDS = 30

_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
# The number of idle threads that are not yet reserved for a queued job.
_idle = threading.Semaphore(0)


def run_in_background(job: Callable[[], None]) -> None:
    """Run `job` on an idle thread or a new one, so it never waits for another job. `job` must not raise."""
    if not _idle.acquire(blocking=False):
        threading.Thread(target=_run_jobs, name="tool", daemon=True).start()
    _jobs.put(job)


def _run_jobs() -> None:
    while True:
        try:
            _jobs.get(timeout=_IDLE_TIMEOUT_SECONDS)()
        except Empty:
            if _idle.acquire(blocking=False):
                return
        else:
            _idle.release()


def _reset_pool() -> None:
    global _idle, _jobs
    _idle, _jobs = threading.Semaphore(0), SimpleQueue()


# A forked process has none of its parent's threads.
os.register_at_fork(after_in_child=_reset_pool)
