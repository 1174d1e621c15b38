"""Bounds the memory of large request bodies, each of which takes several times its size while it is handled."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from uuid import UUID

from common.database import release_connection

LARGE_BODY_BYTES = 1024 * 1024
# A tenant holds at most one of these slots, so its slow request delays only its own large bodies.
MAX_CONCURRENT_LARGE_BODIES = 4
_COLLECTION_INTERVAL_BYTES = 16 * LARGE_BODY_BYTES
# The `mallopt` parameter of that name in glibc's malloc.h.
_M_MMAP_THRESHOLD = -3

_slots = threading.BoundedSemaphore(MAX_CONCURRENT_LARGE_BODIES)
_tenant_locks: dict[UUID | None, threading.Lock] = {}
_uncollected_bytes = 0


@cache
def _set_mmap_threshold() -> None:
    """By default glibc keeps freed blocks of up to 32 MiB in the arena of each thread, instead of returning them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, LARGE_BODY_BYTES)


@contextmanager
def acquire_large_body_slot(tenant_id: UUID | None, body_bytes: int) -> Iterator[None]:
    """Block until a slot is free. Hold it only for CPU and database work. Waiting bodies stay on disk."""
    global _uncollected_bytes
    _set_mmap_threshold()
    release_connection()
    with _tenant_locks.setdefault(tenant_id, threading.Lock()), _slots:
        if _uncollected_bytes >= _COLLECTION_INTERVAL_BYTES:
            # Earlier bodies are in reference cycles of views and serializers. The collector counts objects, not bytes,
            # so by itself it would leave them for dozens of requests.
            _uncollected_bytes = 0
            gc.collect()
        _uncollected_bytes += body_bytes
        yield
