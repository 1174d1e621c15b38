"""Sends due deliveries. Each callback has its own threads, so a slow endpoint delays only its own deliveries."""

import logging
import threading
import time
import uuid

from django.db import Error, connection

from common.database import release_connection_on_exit
from webhooks.models import CallbackDelivery
from webhooks.outbound import queue
from webhooks.outbound.sending import send_delivery

logger = logging.getLogger(__name__)

MAX_THREADS_PER_CALLBACK = 4
# Once this many threads are running, each callback is limited to one thread.
_SOFT_THREAD_LIMIT = 64


class CallbackDispatcher:
    """Manages the callback delivery threads of one worker process."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._threads: dict[uuid.UUID, list[threading.Thread]] = {}

    def deliver_callbacks(self) -> None:
        """Start threads for the due deliveries and return without waiting. Call it periodically from one thread."""
        queue.enqueue_outbox_events()
        self._threads = {
            callback_id: alive
            for callback_id, threads in self._threads.items()
            if (alive := [thread for thread in threads if thread.is_alive()])
        }
        thread_count = sum(map(len, self._threads.values()))
        for callback_id in queue.list_due_callback_ids():
            threads = self._threads.setdefault(callback_id, [])
            while len(threads) < (MAX_THREADS_PER_CALLBACK if thread_count < _SOFT_THREAD_LIMIT else 1) and (
                delivery := self._claim_next_delivery(callback_id)
            ):
                threads.append(
                    threading.Thread(target=self._drain_queue, args=[delivery], name="callback", daemon=True)
                )
                threads[-1].start()
                thread_count += 1

    def join(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the attempts in flight. An interrupted attempt is retried later."""
        deadline = time.monotonic() + timeout_seconds
        for threads in list(self._threads.values()):
            for thread in threads:
                if thread.is_alive():
                    thread.join(max(deadline - time.monotonic(), 0))

    def _claim_next_delivery(self, callback_id: uuid.UUID) -> CallbackDelivery | None:
        return None if self._stopping.is_set() else queue.claim_delivery(callback_id)

    def _drain_queue(self, delivery: CallbackDelivery | None) -> None:
        try:
            while delivery:
                with release_connection_on_exit():
                    queue.record_attempt(delivery, send_delivery(delivery))
                    delivery = self._claim_next_delivery(delivery.callback_id)
        except Error as error:
            logger.warning(
                "Database error during a callback delivery (%s). It is retried when its lease expires.", error
            )
        finally:
            connection.close()
