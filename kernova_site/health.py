"""Health checks for a load balancer. A response names the failed component; the error is only logged."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue

from django.conf import settings
from django.db import Error, connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe
lazy import redis

from common.outages import is_sqlite_busy
from kernova_site.models import WriteProbe

logger = logging.getLogger(__name__)

_CHECK_TIMEOUT_SECONDS = 2
_database_check_lock = threading.Lock()

# `/readyz` takes no credential, so a successful write probe is reused for this long.
WRITE_PROBE_INTERVAL_SECONDS = 1
# More than a page of either database, so that free space inside an existing page cannot satisfy it.
_WRITE_PROBE_BYTES = 16 * 1024
_SQLITE_BUSY_TIMEOUT_MS = 100
_last_write_time = -math.inf


@require_safe
def check_liveness(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


@require_safe
def check_readiness(request: HttpRequest) -> JsonResponse:
    checks = {"database": check_database()}
    if settings.REDIS_URL:
        checks["broker"] = check_broker()
    if checks["database"] != "ok":
        return JsonResponse({"status": "unavailable", "checks": checks}, status=503)
    # Without the broker, workers poll the database and tasks still run.
    return JsonResponse({"status": "ok" if set(checks.values()) == {"ok"} else "degraded", "checks": checks})


def check_database() -> str:
    """Return "ok", "unreachable", "not migrated" or "not writable" within `_CHECK_TIMEOUT_SECONDS`.

    The check runs on a thread, because the pool waits 30 seconds for a connection, and an unresponsive server blocks
    indefinitely. Only one such thread runs at a time, so they do not accumulate during an outage.
    """
    deadline = time.monotonic() + _CHECK_TIMEOUT_SECONDS
    results: SimpleQueue[str] = SimpleQueue()

    def run_check() -> None:
        try:
            state = _check_migrations()
            results.put(_check_writable() if state == "ok" else state)
        finally:
            _database_check_lock.release()
            connection.close()

    if _database_check_lock.acquire(timeout=_CHECK_TIMEOUT_SECONDS):
        threading.Thread(target=run_check, name="readiness", daemon=True).start()
        with suppress(Empty):
            return results.get(timeout=max(deadline - time.monotonic(), 0))
    logger.warning("The database has not answered in %s seconds.", _CHECK_TIMEOUT_SECONDS)
    return "unreachable"


def _check_migrations() -> str:
    try:
        applied_migrations = MigrationRecorder(connection).applied_migrations()
    except Error as error:
        logger.warning("The database is unreachable: %s", error)
        return "unreachable"
    return "ok" if _load_latest_migrations() <= applied_migrations.keys() else "not migrated"


def _check_writable() -> str:
    """Return "ok" or "not writable". Call it on the check's own connection, with `_database_check_lock` held."""
    global _last_write_time
    if time.monotonic() - _last_write_time < WRITE_PROBE_INTERVAL_SECONDS:
        return "ok"
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute(f"PRAGMA busy_timeout = {_SQLITE_BUSY_TIMEOUT_MS}")
    if error := find_write_error():
        logger.warning("The database is not writable: %s", error)
        return "not writable"
    _last_write_time = time.monotonic()
    return "ok"


def find_write_error() -> str:
    """Commit the insertion and deletion of one row, and return the database's error message, if any."""
    try:
        with transaction.atomic():
            # Random bytes, which PostgreSQL cannot compress.
            WriteProbe.objects.create(payload=os.urandom(_WRITE_PROBE_BYTES)).delete()
    except Error as error:
        # A held write lock means that another connection is writing, as a large import does for many seconds.
        return "" if is_sqlite_busy(error) else str(error).partition("\n")[0]
    return ""


def check_broker() -> str:
    try:
        with redis.Redis.from_url(
            settings.REDIS_URL, socket_timeout=_CHECK_TIMEOUT_SECONDS, socket_connect_timeout=_CHECK_TIMEOUT_SECONDS
        ) as client:
            client.ping()
    except redis.RedisError as error:
        logger.warning("The broker is unreachable: %s", error)
        return "unreachable"
    return "ok"


@cache
def _load_latest_migrations() -> frozenset[tuple[str, str]]:
    return frozenset(MigrationLoader(None).graph.leaf_nodes())
