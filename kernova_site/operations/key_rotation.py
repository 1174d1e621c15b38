"""Replaces the encryption key, without ever storing a value that a running process could not read."""

from django.conf import settings

from common.encryption import reencrypt_values, verify_encryption_keys
from common.errors import Conflict
from kernova_site import environment
from kernova_site.data_directory import generate_key, replace_key_file
from kernova_site.models import Process
from kernova_site.operations.heartbeat import build_current_process


def rotate_encryption_key() -> int:
    """Re-encrypt every stored value and return the count. Safe to repeat after an interruption."""
    verify_encryption_keys()
    if environment.read_list("KERNOVA_ENCRYPTION_KEYS"):
        _verify_primary_key_in_use()
    else:
        _generate_primary_key()
    return reencrypt_values()


def _verify_primary_key_in_use() -> None:
    if len(settings.KERNOVA_ENCRYPTION_KEYS) < 2:
        raise Conflict("Set KERNOVA_ENCRYPTION_KEYS to NEW,OLD first. `openssl rand -base64 32` makes a key.")
    primary_fingerprint = build_current_process().encryption_keys[0]
    if outdated_processes := [
        str(process) for process in Process.live.all() if process.encryption_keys[0] != primary_fingerprint
    ]:
        raise Conflict(
            f"Restart these with the new key first in KERNOVA_ENCRYPTION_KEYS: {', '.join(outdated_processes)}."
        )


def _generate_primary_key() -> None:
    if live_process := Process.live.first():
        raise Conflict(f"Stop Kernova first: {live_process} would not know the new key.")
    # The old keys are kept, to decrypt backups.
    keys = [generate_key(), *settings.KERNOVA_ENCRYPTION_KEYS]
    replace_key_file(settings.KERNOVA_HOME, "encryption_keys", "\n".join(keys))
    settings.KERNOVA_ENCRYPTION_KEYS = keys
