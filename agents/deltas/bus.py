"""This process's bus, publisher and reader. Each is created on first use."""

import threading
from contextlib import suppress
from datetime import timedelta

from cachetools import cached
from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from agents.deltas.memory_bus import MemoryBus
from agents.deltas.protocol import STREAM_EXPIRY_SECONDS, BusUnavailable, DeltaBus, build_stream_key
from agents.deltas.publisher import DeltaPublisher
from agents.deltas.reader import DeltaReader
from agents.models import Task
from common.database import split_into_batches
lazy from agents.deltas.redis_bus import RedisBus


@cached({}, condition=threading.Condition())
def get_bus() -> DeltaBus:
    return RedisBus(settings.REDIS_URL) if settings.REDIS_URL else MemoryBus()


@cached({}, condition=threading.Condition())
def get_publisher() -> DeltaPublisher:
    return DeltaPublisher(get_bus())


@cached({}, condition=threading.Condition())
def get_reader() -> DeltaReader:
    return DeltaReader(get_bus())


def delete_deltas(tasks: QuerySet[Task]) -> None:
    """Delete the text of `tasks` from the bus. If the bus is unavailable, the text expires instead."""
    # The margin covers a worker that was still writing when its task was cancelled.
    cutoff = timezone.now() - timedelta(seconds=2 * STREAM_EXPIRY_SECONDS)
    keys = [build_stream_key(*ids) for ids in tasks.exclude(finished_at__lt=cutoff).values_list("tenant", "pk")]
    with suppress(BusUnavailable):
        for batch in split_into_batches(keys):
            get_bus().delete_streams(batch)
