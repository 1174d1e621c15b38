"""One thread that checks all requests in flight. A thread that is blocked on a socket cannot check its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL_SECONDS = 0.05
# The thread exits after this many consecutive intervals with nothing to check.
_MAX_IDLE_INTERVALS = 40


class Watchdog:
    def __init__(self) -> None:
        self._checks: set[Callable[[], None]] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @contextmanager
    def run_check(self, check: Callable[[], None]) -> Iterator[None]:
        """Call `check` every `_INTERVAL_SECONDS` until the block exits, and never afterwards. It must not block."""
        with self._lock:
            # A forked process inherits `_thread`, but not the running thread.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_checks, name="provider-watchdog", daemon=True)
                self._thread.start()
            self._checks.add(check)
        try:
            yield
        finally:
            with self._lock:
                self._checks.remove(check)

    def _run_checks(self) -> None:
        idle_intervals = 0
        while True:
            time.sleep(_INTERVAL_SECONDS)
            with self._lock:
                idle_intervals = 0 if self._checks else idle_intervals + 1
                if idle_intervals > _MAX_IDLE_INTERVALS:
                    self._thread = None
                    return
                for check in self._checks:
                    check()


WATCHDOG = Watchdog()
