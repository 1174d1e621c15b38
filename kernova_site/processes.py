"""Start-up and signal handling shared by the `serve`, `web` and `worker` commands."""

import argparse
import logging
import signal
import threading
from collections.abc import Callable

from django.conf import settings
from django.core.management.base import BaseCommand

from agents.execution.restores import detect_restore
from common.commands import require_connection, require_migrations
from common.database import apply_migrations, release_connection
from common.encryption import verify_encryption_keys
from kernova_site.logs import JsonFormatter

logger = logging.getLogger(__name__)


def add_address_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on.")
    parser.add_argument("--port", type=int, default=8000, help="8000 by default; 0 takes a free one.")


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def prepare_process(*, should_migrate: bool = False) -> None:
    """Verify the database, migrations and encryption keys, and send warnings and thread exceptions to the log.

    With `should_migrate`, apply pending migrations first.
    """
    require_connection()
    if should_migrate:
        apply_migrations()
    require_migrations()
    verify_encryption_keys()
    # Must precede any submission, or the new task would be treated as restored from a backup.
    detect_restore()
    release_connection()
    logging.captureWarnings(True)
    threading.excepthook = lambda hook_args: logger.error("A thread failed.", exc_info=hook_args.exc_value)


def print_status(command: BaseCommand, text: str) -> None:
    """Write `text` to the stdout of `command`, as a JSON log line if `KERNOVA_LOG_FORMAT` is "json"."""
    if settings.KERNOVA_LOG_FORMAT == "json":
        text = JsonFormatter().format(logging.LogRecord(logger.name, logging.INFO, __file__, 0, text, None, None))
    command.stdout.write(text)
    command.stdout.flush()


def handle_stop_signal(on_stop: Callable[[], None]) -> None:
    """Call `on_stop` on the first SIGTERM or SIGINT. A second one ends the process at once, which loses no task."""

    def handle_signal(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        on_stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle_signal)
