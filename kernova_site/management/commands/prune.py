from typing import Any

from common.commands import JsonCommand
from kernova_site.operations.retention import prune_expired_rows


class Command(JsonCommand):
    help = "Delete data that is past its retention period, as workers do daily, and print the deleted row counts."

    def run(self, **options: Any) -> dict[str, Any]:
        return prune_expired_rows()
