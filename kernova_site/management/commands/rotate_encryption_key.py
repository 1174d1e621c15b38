from typing import Any

from common.commands import JsonCommand
from kernova_site.operations.key_rotation import rotate_encryption_key


class Command(JsonCommand):
    help = "Encrypt every stored secret with the first of KERNOVA_ENCRYPTION_KEYS, or, if that is unset, a new key."

    def run(self, **options: Any) -> dict[str, Any]:
        return {"reencrypted": rotate_encryption_key()}
