import threading
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandParser

from kernova_site.operations.heartbeat import run_heartbeat
from kernova_site.processes import add_address_arguments, handle_stop_signal, prepare_process, print_status
from kernova_site.web_server import WebServer


class Command(BaseCommand):
    help = "Serve the API and the admin. Tasks need a `kernova worker` beside it."

    def add_arguments(self, parser: CommandParser) -> None:
        add_address_arguments(parser)

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        prepare_process()
        stop_requested, server = threading.Event(), WebServer(host, port)
        handle_stop_signal(stop_requested.set)
        with run_heartbeat(web_threads=settings.KERNOVA_WEB_THREADS):
            server.start()
            print_status(self, f"Kernova is at {server.url}")
            stop_requested.wait()
            server.stop()
