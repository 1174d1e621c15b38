"""Interval timers for per-process jobs, such as lease renewal.

Celery's timer is unsuitable: it runs on the consumer's event loop, which stops while the broker is unreachable and
during a warm shutdown.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import Error, connection

from common.database import release_connection_on_exit

logger = logging.getLogger(__name__)


@contextmanager
def log_errors(name: str) -> Iterator[None]:
    """Log and suppress an exception of the unit of work called `name`."""
    try:
        yield
    except Error as error:
        logger.warning("%s failed with a database error: %s", name, error)
    except Exception:
        logger.exception("%s failed.", name)


class IntervalTimer(threading.Thread):
    """Calls `function` again `interval_seconds` after each return. A slow call delays no other timer."""

    def __init__(
        self, function: Callable[[], object], interval_seconds: float, initial_delay_seconds: float = 0
    ) -> None:
        super().__init__(name=function.__name__, daemon=True)
        self.function = function
        self._interval_seconds = interval_seconds
        self._initial_delay_seconds = initial_delay_seconds
        self._stop_requested = threading.Event()

    def run(self) -> None:
        delay_seconds = self._initial_delay_seconds
        while not self._stop_requested.wait(delay_seconds):
            with log_errors(self.name), release_connection_on_exit():
                self.function()
            delay_seconds = self._interval_seconds
        connection.close()

    def stop(self) -> None:
        """Stop the timer without waiting for a call in progress. Use `join` to wait."""
        self._stop_requested.set()
