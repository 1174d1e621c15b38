"""Detects a restored or copied database.

The original kept running after the copy was made, so a task that is active in the copy may already have sent external
writes that its journal does not record.
"""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from agents.lifecycle.retry_chain import list_chain_ids
from agents.models import DatabaseIdentity, Task

logger = logging.getLogger(__name__)

# The cluster, database and table ids change with a logical restore or a template copy. The timeline changes with a
# point-in-time recovery or a failover; until the first checkpoint after one, only the recovery record has it.
_POSTGRESQL_FINGERPRINT = """
    SELECT concat_ws(':', system_identifier, greatest(timeline_id, min_recovery_end_timeline),
        (SELECT oid FROM pg_database WHERE datname = current_database()), %s::regclass::oid)
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery()
"""


def detect_restore() -> datetime | None:
    """Return when this database was last detected to be a restore or a copy, or `None`."""
    # Read before the row, which `count_external_write` changes first.
    fingerprint, write_count = _read_fingerprint(), _read_write_count()
    current = {"fingerprint": fingerprint, "outside_write_count": write_count}
    identity, _ = DatabaseIdentity.objects.get_or_create(pk=1, defaults=current)
    if identity.fingerprint == fingerprint and identity.outside_write_count >= write_count:
        return identity.restored_at
    unchanged = DatabaseIdentity.objects.filter(fingerprint=identity.fingerprint, restored_at=identity.restored_at)
    if unchanged.update(**current, restored_at=timezone.now()):
        logger.warning("The database was restored or copied. External writes of its active tasks now need approval.")
    return DatabaseIdentity.objects.get().restored_at


def get_restore_id(task: Task) -> str:
    """Return an id for the latest restore if the root of `task` predates it, else an empty string.

    For a retry, the original task counts.
    """
    if not (restored_at := detect_restore()):
        return ""
    root_ids = list_chain_ids(Task.objects.only("retry_of").get(pk=task.lineage[0]))
    is_older = Task.objects.filter(pk=root_ids[-1], created_at__lt=restored_at).exists()
    return f"{restored_at:%Y%m%d%H%M%S%f}" if is_older else ""


def count_external_write() -> None:
    """Increment SQLite's external write count, both in the database and in its sidecar file.

    A backup that is copied over the database file keeps the inode, but has a lower count than the sidecar.
    """
    if connection.vendor != "sqlite":
        return
    if DatabaseIdentity.objects.update(outside_write_count=F("outside_write_count") + 1):
        write_count = DatabaseIdentity.objects.get().outside_write_count
        transaction.on_commit(lambda: _get_write_count_path().write_text(str(write_count)), robust=True)


def _read_fingerprint() -> str:
    if connection.vendor == "sqlite":
        return str(Path(connection.settings_dict["NAME"]).stat().st_ino)
    with connection.cursor() as cursor:
        cursor.execute(_POSTGRESQL_FINGERPRINT, [DatabaseIdentity._meta.db_table])
        return str(cursor.fetchone()[0])


def _read_write_count() -> int:
    if connection.vendor == "sqlite":
        # The file is empty for a moment while it is written.
        with suppress(FileNotFoundError, ValueError):
            return int(_get_write_count_path().read_text())
    return 0


def _get_write_count_path() -> Path:
    return Path(f"{connection.settings_dict['NAME']}-writes")
