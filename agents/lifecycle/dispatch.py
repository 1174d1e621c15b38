"""Publishes the message that makes a worker claim a task. It may be lost, because workers also poll the database."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from cachetools import cached
from celery import current_app
from django.db import transaction

logger = logging.getLogger(__name__)

# Workers of version 0.2 share the broker during a rolling upgrade, and expect this name with no arguments.
WORK_TASK = "kernova.work"
_RETRY_DELAY_SECONDS = 2

_wake_local_worker: Callable[[], None] | None = None


def set_local_worker(wake_local_worker: Callable[[], None] | None) -> None:
    """Call `wake_local_worker` instead of publishing. Celery's in-memory broker is polled, which delays each task."""
    global _wake_local_worker
    _wake_local_worker = wake_local_worker


def wake_worker() -> None:
    """Publish a wake-up message after the current transaction commits, so that the worker sees its rows."""
    transaction.on_commit(lambda: _get_outgoing_queue().put(None))


@cached({}, lock=threading.Lock())
def _get_outgoing_queue() -> SimpleQueue[None]:
    """Start the publishing thread on first use, so that an unreachable broker blocks no request and no task."""
    outgoing_queue: SimpleQueue[None] = SimpleQueue()
    threading.Thread(target=_publish_messages, args=[outgoing_queue], name="wake-ups", daemon=True).start()
    return outgoing_queue


def _publish_messages(outgoing_queue: SimpleQueue[None]) -> None:
    while True:
        outgoing_queue.get()
        try:
            if wake_local_worker := _wake_local_worker:
                wake_local_worker()
            else:
                current_app.send_task(WORK_TASK, retry=False, ignore_result=True)
        except Exception as error:
            logger.warning("The broker is unreachable (%s); workers find tasks in the database.", type(error).__name__)
            time.sleep(_RETRY_DELAY_SECONDS)
            while not outgoing_queue.empty():
                outgoing_queue.get()
