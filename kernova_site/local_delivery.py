"""Delivers Celery tasks to this worker's own pool without the broker, which may be unreachable."""

from typing import Any

from celery import uuid
from celery.beat import ScheduleEntry, Scheduler
from celery.worker import WorkController
from celery.worker.request import Request
from kombu.message import Message


def submit_to_pool(worker: WorkController, task_name: str, *args: str, **headers: object) -> None:
    """Execute `task_name` as the consumer would: with Celery's signals, and listed by `inspect active`.

    Each of `headers` becomes an attribute of the task's `request`. They are not serialised, and `inspect` omits them.
    """
    task_message = worker.app.amqp.create_task_message(uuid(), task_name, args, {})
    message = Message(task_message.body, headers=task_message.headers | headers, properties=task_message.properties)
    Request(message, app=worker.app, hostname=worker.hostname, decoded=True).execute_using_pool(worker.pool)


class LocalScheduler(Scheduler):
    """A beat scheduler that submits each due entry to the pool of `worker`."""

    # The inherited property connects to the broker.
    producer = None

    def __init__(self, worker: WorkController, **options: Any) -> None:
        super().__init__(**options)
        self._worker = worker

    def adjust(self, n: float, drift: float = 0) -> float:
        """With the default `drift`, beat wakes 10 ms before each entry is due and busy-waits."""
        return n

    def apply_entry(self, entry: ScheduleEntry, producer: None = None) -> None:
        submit_to_pool(self._worker, entry.task)
