"""The `kernova` command. Importing this module does not load the settings."""

import gc
import os
import sys
import threading
from importlib.metadata import version

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, ManagementUtility

from kernova_site import env_file, environment
from kernova_site.data_directory import PendingWrites, defer_writes
from kernova_site.demo.isolation import isolate_demo_data

# Replaces Django's help, which lists these among about sixty other commands.
_USAGE = """\
Usage: kernova COMMAND [--help]

Run
  serve                  Everything in one process; --demo adds sample data and prints a login
  web                    The API and the admin, for production
  worker                 Tasks and periodic work, for production
  migrate                Create or upgrade the database's tables

Set up
  create_admin           A staff login and an internal API key
  create_tenant          An organisation and its API key
  changepassword         A new password for a staff login

Check
  doctor                 The installation, and how to fix it
  check_models           Whether the providers offer the catalogue's models

Maintain
  discover_models        Read the providers' model lists
  prune                  Delete data that is past its retention period
  rotate_encryption_key  Re-encrypt every stored secret
  erase_tenant           Permanently delete an organisation's content

Django's commands work too: `kernova help --commands` lists them."""

_GC_DEFERRAL_SECONDS = 10
# One request can allocate more containers than the default of 2,000, and so start a collection that frees nothing.
_GC_THRESHOLD = 20_000


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in ([], ["help"], ["--help"], ["-h"]):
        print(_USAGE)
    elif arguments in (["version"], ["--version"]):
        print(version("kernova"))
    else:
        try:
            with defer_writes() as pending_writes:
                _run_command(arguments[0], pending_writes)
        except ImproperlyConfigured as error:
            sys.exit(f"kernova: {error}")


class _CommandRunner(ManagementUtility):
    """Creates the data directory only once the command's arguments are valid and ask for no help or version.

    `ManagementUtility` is undocumented, but Django has no other hook between parsing and running a command.
    pyproject.toml bounds Django's version.
    """

    def __init__(self, pending_writes: PendingWrites) -> None:
        super().__init__(sys.argv)
        self._pending_writes = pending_writes
        self._original_environment = dict(os.environ)

    def fetch_command(self, subcommand: str) -> BaseCommand:
        command = super().fetch_command(subcommand)
        if self.argv[1] != "help":
            parser = command.create_parser(self.prog_name, subcommand)
            # With this flag, a usage error is printed and exits, as `--help` and `--version` do.
            parser.called_from_command_line = True
            parser.parse_args(self.argv[2:])
            if not self._pending_writes.commit():
                # The settings hold a key that lost the race with another process, so load them again.
                os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._original_environment)
        return command


def _run_command(command: str, pending_writes: PendingWrites) -> None:
    runner = _CommandRunner(pending_writes)
    _defer_garbage_collection()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kernova_site.settings")
    env_file.load_env_file()
    if command == "serve" and "--demo" in sys.argv:
        isolate_demo_data()
    if command in ("web", "worker"):
        os.environ["KERNOVA_LOG_FORMAT"] = environment.read_string("KERNOVA_LOG_FORMAT", "json")
    runner.execute()


def _defer_garbage_collection() -> None:
    """Raise the garbage collector's threshold for `_GC_DEFERRAL_SECONDS`, then freeze the surviving objects.

    Imports create long-lived objects, which every collection would otherwise traverse again.
    """

    def restore_garbage_collection() -> None:
        gc.collect()
        # Excludes the surviving objects from every later collection.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)

    timer = threading.Timer(_GC_DEFERRAL_SECONDS, restore_garbage_collection)
    timer.daemon = True
    gc.set_threshold(100_000)
    timer.start()
