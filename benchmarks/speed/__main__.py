"""Measures Kernova's speed beside its peers, and exits with 1 if it misses a target.

Each peer is installed in benchmarks/.envs on first use. PostgreSQL and Redis must be installed: temporary servers are
started for the run.
"""

import argparse
import pkgutil
import sys
from tempfile import TemporaryDirectory

from benchmarks.speed.harness import ensure_services, set_up_django

# Named rather than imported, because the rows need Django to be set up first.
ROWS = {
    "call": "benchmarks.speed.rows:measure_routed_call",
    "loop": "benchmarks.speed.rows:measure_agent_loop",
    "rounds": "benchmarks.speed.rows:measure_long_task",
    "in-flight": "benchmarks.speed.rows:measure_concurrency",
    "start": "benchmarks.speed.start_up:measure_start_up",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--turns", type=int, default=5, help="timed runs for each framework")
    options = parser.parse_args()
    ensure_services("benchmarks.speed")
    with TemporaryDirectory() as home:
        set_up_django(home)
        results = [pkgutil.resolve_name(ROWS[row])(options.turns) for row in options.rows]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
