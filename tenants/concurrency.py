"""Limits on the long-running requests of one web process, so that no tenant can exhaust it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from uuid import UUID

from django.conf import settings

from common.open_files import get_open_file_limit

_MAX_UPLOAD_BYTES = 1024**3


class _SlotCounter:
    def __init__(self) -> None:
        self._counts: Counter[UUID] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def acquire_slot(self, tenant_id: UUID, *, total_limit: int, tenant_limit: int, count: int = 1) -> Iterator[bool]:
        with self._lock:
            is_acquired = (
                self._counts.total() + count <= total_limit and self._counts[tenant_id] + count <= tenant_limit
            )
            self._counts[tenant_id] += count * is_acquired
        try:
            yield is_acquired
        finally:
            with self._lock:
                self._counts[tenant_id] -= count * is_acquired


_thread_slots = _SlotCounter()
_stream_slots = _SlotCounter()
_gateway_slots = _SlotCounter()
_upload_bytes = _SlotCounter()


def acquire_thread_slot(tenant_id: UUID) -> AbstractContextManager[bool]:
    """Yield whether a view may block its thread on an external server. It never waits for a slot."""
    thread_count = settings.KERNOVA_WEB_THREADS
    return _thread_slots.acquire_slot(tenant_id, total_limit=thread_count * 3 // 4, tenant_limit=thread_count // 2)


def acquire_gateway_slot(tenant_id: UUID) -> AbstractContextManager[bool]:
    """Yield whether a gateway call may start. It never waits for a slot."""
    total_limit = settings.KERNOVA_GATEWAY_CALLS
    return _gateway_slots.acquire_slot(tenant_id, total_limit=total_limit, tenant_limit=max(total_limit // 2, 1))


def acquire_upload_bytes(tenant_id: UUID, byte_count: int) -> AbstractContextManager[bool]:
    """Yield whether a request may keep `byte_count` bytes of files in memory while it waits. It never waits itself."""
    return _upload_bytes.acquire_slot(
        tenant_id, total_limit=_MAX_UPLOAD_BYTES, tenant_limit=_MAX_UPLOAD_BYTES // 4, count=byte_count
    )


def acquire_stream_slot(tenant_id: UUID) -> AbstractContextManager[bool]:
    """Yield whether a long poll or an event stream may stay open. It never waits for a slot."""
    total_limit = min(settings.KERNOVA_WEB_STREAMS, get_open_file_limit() // 2)
    return _stream_slots.acquire_slot(tenant_id, total_limit=total_limit, tenant_limit=max(total_limit // 2, 1))
