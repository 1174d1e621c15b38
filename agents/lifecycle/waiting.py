"""Waits on the event loop for tasks to change. One poller reads the database for every subscription of the process."""

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from uuid import UUID
from weakref import WeakValueDictionary

from agents.lifecycle.notifications import register_watcher
from agents.lifecycle.task_state import TaskState, read_task_states
from common.threads import ThreadPool
from tenants.concurrency import acquire_stream_slot

logger = logging.getLogger(__name__)

MAX_WAIT_SECONDS = 300
_MIN_POLL_INTERVAL_SECONDS = 0.05
_MAX_POLL_INTERVAL_SECONDS = 0.5
_POLL_BACKOFF_FACTOR = 1.3


class _TimedEvent(threading.Event):
    # The value of `time.monotonic()` when the event was last set.
    set_at = 0.0

    def set(self) -> None:
        self.set_at = time.monotonic()
        super().set()


# Set while the web server shuts down. Subscriptions then expire, and their clients reconnect to another process.
shutdown_requested = _TimedEvent()
# Separate from the views' threads, so that a change with many subscribers cannot delay other requests.
_threads = ThreadPool(4)
_tenant_semaphores: WeakValueDictionary[UUID, asyncio.Semaphore] = WeakValueDictionary()


async def run_query[*Arguments, Result](
    tenant_id: UUID, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Call `function` on a thread for a subscriber. One tenant gets two threads, so it cannot delay the others."""
    async with _tenant_semaphores.setdefault(tenant_id, asyncio.Semaphore(2)):
        return await _threads.run(function, *arguments)


class Subscription:
    """One request's subscription to a task's state. The poller updates `state`."""

    def __init__(self, task_id: UUID, timeout_seconds: float) -> None:
        self.task_id = task_id
        self.state = TaskState()
        self.next_poll_time = 0.0
        self._poll_interval = _MIN_POLL_INTERVAL_SECONDS
        self._deadline = time.monotonic() + timeout_seconds
        self._changed = asyncio.Event()

    @property
    def is_expired(self) -> bool:
        return time.monotonic() >= self._deadline or shutdown_requested.is_set()

    async def wait_for_change(self, timeout_seconds: float = MAX_WAIT_SECONDS) -> bool:
        """Return True if `state` changes or a poll finds the subscription expired, and False on timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout_seconds, self._deadline - time.monotonic())):
                await self._changed.wait()
        has_changed = self._changed.is_set()
        self._changed.clear()
        return has_changed

    def mark_changed(self) -> None:
        """End the current or the next `wait_for_change`."""
        self._changed.set()

    def schedule_next_poll(self) -> None:
        self.next_poll_time = time.monotonic() + self._poll_interval
        self._poll_interval = min(self._poll_interval * _POLL_BACKOFF_FACTOR, _MAX_POLL_INTERVAL_SECONDS)

    def update_state(self, state: TaskState) -> None:
        if state != self.state or self.is_expired:
            self.state = state
            self.mark_changed()


class _Poller:
    """Runs one asyncio task for as long as there are subscriptions."""

    def __init__(self) -> None:
        self._subscriptions: set[Subscription] = set()
        self._polling_task: asyncio.Task[None] | None = None

    @contextmanager
    def register_subscription(self, subscription: Subscription) -> Iterator[None]:
        self._subscriptions.add(subscription)
        if self._polling_task is None or self._polling_task.done():
            # An empty context, so that the poller's log lines do not carry the ids of this request.
            self._polling_task = asyncio.create_task(self._run_loop(), context=contextvars.Context())
        try:
            yield
        finally:
            self._subscriptions.remove(subscription)

    async def _run_loop(self) -> None:
        loop, wakeup = asyncio.get_running_loop(), asyncio.Event()

        def request_poll(task_ids: list[UUID]) -> None:
            for subscription in self._subscriptions:
                if subscription.task_id in task_ids:
                    subscription.next_poll_time = 0
                    wakeup.set()

        with register_watcher(lambda task_ids: loop.call_soon_threadsafe(request_poll, task_ids)):
            while self._subscriptions:
                wakeup.clear()
                await self._poll_due_subscriptions()
                with suppress(TimeoutError):
                    await asyncio.wait_for(wakeup.wait(), _MIN_POLL_INTERVAL_SECONDS)

    async def _poll_due_subscriptions(self) -> None:
        now = time.monotonic()
        due = [subscription for subscription in self._subscriptions if subscription.next_poll_time <= now]
        if not due:
            return
        for subscription in due:
            subscription.schedule_next_poll()
        try:
            states = await _threads.run(read_task_states, {subscription.task_id for subscription in due})
        except Exception as error:
            logger.warning("Polling the tasks of %s open requests failed and will be retried: %s", len(due), error)
            states = {}
            await asyncio.sleep(_MAX_POLL_INTERVAL_SECONDS)
        for subscription in due:
            subscription.update_state(states.get(subscription.task_id, subscription.state))


_poller = _Poller()


@contextmanager
def subscribe_to_task(tenant_id: UUID, task_id: UUID, timeout_seconds: float) -> Iterator[Subscription]:
    """Yield a subscription that expires after `timeout_seconds`, or immediately if no stream slot is free."""
    with acquire_stream_slot(tenant_id) as is_acquired:
        subscription = Subscription(task_id, timeout_seconds if is_acquired else 0)
        with _poller.register_subscription(subscription):
            yield subscription


async def wait_until_final_or_blocked(tenant_id: UUID, task_id: UUID, timeout_seconds: float) -> None:
    """Return when the task is final or needs approval, or when its subscription expires."""
    with subscribe_to_task(tenant_id, task_id, timeout_seconds) as subscription:
        while not (subscription.is_expired or subscription.state.is_final or subscription.state.is_blocked):
            await subscription.wait_for_change()
