import json
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from kernova_site.operations.doctor import run_checks


class Command(BaseCommand):
    help = "Check the installation and say how to fix what is wrong. Exits with 1 for a failure, not for a warning."
    # The command reports an invalid catalogue as one of its findings.
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", dest="as_json", help="Print one JSON object.")

    def handle(self, *args: Any, as_json: bool, **options: Any) -> None:
        findings = [
            {"check": name, "status": finding.status, "message": finding.message, "mend": finding.fix}
            for name, check_findings in run_checks().items()
            for finding in check_findings
        ]
        failed_checks = dict.fromkeys(finding["check"] for finding in findings if finding["status"] == "failure")
        if as_json:
            self.stdout.write(json.dumps({"ok": not failed_checks, "findings": findings}, indent=2))
        else:
            for finding in findings:
                self.stdout.write("{status:8} {check}: {message}".format(**finding))
                if finding["mend"]:
                    self.stdout.write(f"{'':8} -> {finding['mend']}")
        if failed_checks:
            raise CommandError(f"Failed: {', '.join(failed_checks)}.")
