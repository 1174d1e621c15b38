from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from routing.access_check import check_models
from routing.management.base import ReportCommand


class Command(ReportCommand):
    help = "Check that the providers list the catalogue's models. Only --smoke shows that an account is funded."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", help="check only this model")
        # A smoke test has no ledger row, so it must not bill a tenant's key.
        exclusive = parser.add_mutually_exclusive_group()
        exclusive.add_argument("--tenant", metavar="SLUG", help="check this organisation's own keys")
        exclusive.add_argument(
            "--smoke",
            action="store_true",
            help="make at most two billable requests, to this model or to the first listed one of the cheap tier",
        )

    def run(self, **options: Any) -> dict[str, Any]:
        return asdict(check_models(options["model"], smoke=options["smoke"], tenant_slug=options["tenant"]))
