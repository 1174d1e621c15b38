"""Times every feature on SQLite and PostgreSQL, at a usual size and at ten times that. Exits with 1 if a case fails.

It needs Linux, and PostgreSQL and Redis installed: temporary servers are started for the run.
"""

import argparse
import json
import multiprocessing
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psycopg

from benchmarks.features.table import format_notes, format_table
from benchmarks.speed.__main__ import set_up_django
from benchmarks.speed.harness import ROOT

DATABASES = ("SQLite", "PostgreSQL")


def _create_database(name: str) -> str:
    server = os.environ["KERNOVA_TEST_DATABASE_URL"]
    with psycopg.connect(server, autocommit=True) as admin_connection, suppress(psycopg.errors.DuplicateDatabase):
        admin_connection.execute(f"CREATE DATABASE {name}")
        # The CPU of a parallel worker could not be read once it has ended.
        admin_connection.execute(f"ALTER DATABASE {name} SET max_parallel_workers_per_gather = 0")
    return urlsplit(server)._replace(path=f"/{name}").geturl()


def _run_child_process(database: str, scale: int, only: str, home: Path) -> None:
    url = _create_database(f"features_{scale}") if database == "PostgreSQL" else ""
    os.environ.update(KERNOVA_TEST_DATABASE_URL=url, KERNOVA_TEST_REDIS_URL="")
    set_up_django(str(home))
    pkgutil.resolve_name("benchmarks.features.run:run_cases")(scale, only, home / "results.jsonl")


def _measure_database(database: str, scale: int, only: str, output_directory: Path) -> dict[str, dict]:
    print(f"{database}, scale {scale}", file=sys.stderr, flush=True)
    home = output_directory / f"{database}-{scale}"
    # Django's settings, and every cache, belong to the process.
    child = multiprocessing.get_context("fork").Process(target=_run_child_process, args=(database, scale, only, home))
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(child.exitcode)
    return {run["name"]: run for run in map(json.loads, (home / "results.jsonl").read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="1 is the usual size")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose name or path matches")
    parser.add_argument("--all", action="store_true", help="a row for every case")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="keep the data and results here, and reuse the data"
    )
    options = parser.parse_args()
    if "PostgreSQL" in options.databases and "KERNOVA_TEST_DATABASE_URL" not in os.environ:
        launcher = ROOT / ".ci" / "with-services"
        os.execv(launcher, [launcher, sys.executable, "-m", "benchmarks.features", *sys.argv[1:]])
    with TemporaryDirectory() as temporary_directory:
        results = {
            (database, scale): _measure_database(
                database, scale, options.only, options.keep or Path(temporary_directory)
            )
            for database in options.databases
            for scale in options.scales
        }
    print(*format_table(results, options.all), "", *format_notes(results), sep="\n")
    runs = [run for cases in results.values() for run in cases.values()]
    sys.exit("\n".join(f"{run['name']}: {run['error']}" for run in runs if "error" in run) or None)


if __name__ == "__main__":
    main()
