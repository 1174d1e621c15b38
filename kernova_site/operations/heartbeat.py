"""Process heartbeats, and the start-up check that a process's keys are compatible with those of live processes."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error
from django.utils import timezone

from common.database import release_connection
from common.outages import check_connection_pool
from kernova_site import environment
from kernova_site.models import Process
from kernova_site.timers import IntervalTimer
from runtime.text.strings import compute_digest


def build_current_process(*, web_threads: int = 0, task_slots: int = 0) -> Process:
    return Process(
        host=socket.gethostname(),
        pid=os.getpid(),
        web_threads=web_threads,
        task_slots=task_slots,
        secret_key=compute_digest("fingerprint", settings.SECRET_KEY),
        encryption_keys=[compute_digest("fingerprint", key) for key in settings.KERNOVA_ENCRYPTION_KEYS],
    )


def verify_key_compatibility(process: Process) -> None:
    """Raise `ImproperlyConfigured` if the keys of `process` conflict with those of another live process.

    Decrypting stored values cannot detect this, because there may be none yet.
    """
    for peer in Process.live.exclude(pk=process.pk):
        if (
            process.encryption_keys[0] not in peer.encryption_keys
            or peer.encryption_keys[0] not in process.encryption_keys
        ):
            raise ImproperlyConfigured(
                f"This process and {peer} could not read each other's secrets. Give every machine the same "
                "KERNOVA_ENCRYPTION_KEYS. To change a key, add it last everywhere before you move it to the front."
            )
        # An explicitly set key that differs is being rotated deliberately.
        is_key_generated = not environment.read_string("KERNOVA_SECRET_KEY")
        if is_key_generated and process.web_threads and peer.web_threads and process.secret_key != peer.secret_key:
            raise ImproperlyConfigured(
                f"This process and {peer} would refuse each other's logins. "
                "Give every machine the same KERNOVA_SECRET_KEY."
            )


@contextmanager
def run_heartbeat(*, web_threads: int = 0, task_slots: int = 0) -> Iterator[None]:
    """Keep this process's `Process` row alive, and its connection pool checked, while the block runs."""
    process = build_current_process(web_threads=web_threads, task_slots=task_slots)

    def save_heartbeat() -> None:
        process.alive_until = timezone.now() + timedelta(seconds=settings.KERNOVA_LEASE_SECONDS)
        process.save()

    with ExitStack() as cleanup:
        # Before the check, so that two processes that start together see each other.
        save_heartbeat()
        cleanup.callback(_delete_process, process)
        verify_key_compatibility(process)
        release_connection()
        heartbeat_timer = IntervalTimer(save_heartbeat, settings.KERNOVA_LEASE_SECONDS / 5)
        for timer in (heartbeat_timer, IntervalTimer(check_connection_pool, 1)):
            timer.start()
            cleanup.callback(timer.stop)
        yield
        # A save in progress would otherwise recreate the deleted row.
        heartbeat_timer.stop()
        heartbeat_timer.join()


def _delete_process(process: Process) -> None:
    with suppress(Error):
        process.delete()
