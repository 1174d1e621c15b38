"""Measures a gateway request's CPU time and added latency beside LiteLLM's proxy, and exits with 1 on a missed target.

LiteLLM is installed in benchmarks/.envs on first use. It needs Linux, with PostgreSQL and Redis installed: temporary
servers are started for the run.
"""

import argparse
import re
import sys
from tempfile import TemporaryDirectory

from benchmarks.gateway.client import CASES, InvalidRun
from benchmarks.speed.harness import ensure_services, set_up_django
lazy from benchmarks.gateway.comparison import compare_gateways  # Needs Django to be set up first.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--cases", default="", metavar="REGEX", help="select by name, such as chat-small-json")
    parser.add_argument("--kernova-only", action="store_true", help="do not run LiteLLM")
    parser.add_argument("--turns", type=int, default=3, help="timed batches for each gateway and case")
    parser.add_argument("--requests", type=int, default=16, help="requests in a batch")
    options = parser.parse_args()
    if not (cases := [case for case in CASES if re.search(options.cases, case.name)]):
        parser.error(f"--cases matches none of: {', '.join(case.name for case in CASES)}")
    if min(options.turns, options.requests) < 1:
        parser.error("--turns and --requests must be at least 1")
    ensure_services("benchmarks.gateway")
    with TemporaryDirectory() as home:
        set_up_django(home)
        try:
            meets_target = compare_gateways(
                cases, with_litellm=not options.kernova_only, repeat_count=options.turns, batch_size=options.requests
            )
        except InvalidRun as error:
            sys.exit(str(error))
    sys.exit(not meets_target)


if __name__ == "__main__":
    main()
