from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from kernova_site.celery import DEFAULT_CONCURRENCY
from kernova_site.processes import parse_positive_integer, prepare_process, print_status
from kernova_site.worker import run_worker


class Command(BaseCommand):
    help = "Run tasks and periodic work. Start as many as you need."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--concurrency", type=parse_positive_integer, default=DEFAULT_CONCURRENCY, help="Tasks at once."
        )

    def handle(self, *args: Any, concurrency: int, **options: Any) -> None:
        prepare_process()
        run_worker(
            concurrency, on_ready=lambda: print_status(self, f"The worker is ready, for {concurrency} tasks at once.")
        )
