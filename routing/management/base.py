import json
from typing import Any

from django.core.management.base import CommandError

from common.commands import JsonCommand


class ReportCommand(JsonCommand):
    """Always prints its report, and exits with status 1 unless the report's `ok` is true."""

    def handle(self, *args: Any, **options: Any) -> str:
        report = self.run_on_migrated_database(**options)
        self.stdout.write(json.dumps(report, indent=2))
        if not report["ok"]:
            raise CommandError("A provider or model failed. The report above says why.")
        return ""
