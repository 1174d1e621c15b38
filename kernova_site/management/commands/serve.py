from contextlib import ExitStack
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management.base import BaseCommand, CommandParser

from kernova_site.celery import DEFAULT_CONCURRENCY
from kernova_site.processes import add_address_arguments, parse_positive_integer, prepare_process
from kernova_site.web_server import WebServer
from kernova_site.worker import run_worker
from routing.catalogue import get_router
from tenants.models import Tenant
lazy from kernova_site.demo.launch import launch_demo  # Only the demo may load the simulator.


class Command(BaseCommand):
    help = "Migrate, then run the web server, a worker and the scheduler in one process."

    def add_arguments(self, parser: CommandParser) -> None:
        # `kernova_site.cli` matches `--demo` by its full name, before the settings load.
        parser.allow_abbrev = False
        add_address_arguments(parser)
        parser.add_argument(
            "--concurrency", type=parse_positive_integer, default=DEFAULT_CONCURRENCY, help="Tasks at once."
        )
        parser.add_argument("--demo", action="store_true", help="Seed a demo organisation and print its login.")

    def handle(self, *args: Any, host: str, port: int, concurrency: int, demo: bool, **options: Any) -> None:
        server = WebServer(host, port)
        prepare_process(should_migrate=True)
        startup_message = launch_demo(server.url) if demo else _build_startup_message(server.url)

        with ExitStack() as cleanup:

            def start_web_server() -> None:
                server.start()
                cleanup.callback(server.stop)
                self.stdout.write(startup_message)
                self.stdout.flush()

            run_worker(concurrency, on_ready=start_web_server, web_threads=settings.KERNOVA_WEB_THREADS)


def _build_startup_message(url: str) -> str:
    """Return a message with `url` and the setup steps that this installation has not completed."""
    steps = {
        "To reach a model, put a key such as ANTHROPIC_API_KEY in .env and restart, or add one in the admin.": (
            get_router().list_platform_endpoints()
        ),
        "To log in, run `kernova create_admin NAME` in this directory.": User.objects.exists(),
        "For an API key, run `kernova create_tenant SLUG` in this directory.": Tenant.objects.exists(),
    }
    return "\n".join([f"Kernova is at {url}", *(step for step, is_complete in steps.items() if not is_complete)])
