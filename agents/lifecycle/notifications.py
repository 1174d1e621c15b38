"""In-process notification of status changes. It only shortens latency: other processes' changes need polling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import UUID

from django.db import transaction

type Watcher = Callable[[list[UUID]], object]

_watchers: set[Watcher] = set()


@contextmanager
def register_watcher(watcher: Watcher) -> Iterator[None]:
    """Call `watcher` with the ids of the changed tasks, on the thread that commits each change."""
    _watchers.add(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def notify_watchers(task_ids: list[UUID]) -> None:
    transaction.on_commit(partial(_call_watchers, task_ids))


def _call_watchers(task_ids: list[UUID]) -> None:
    for watcher in _watchers.copy():
        watcher(task_ids)
