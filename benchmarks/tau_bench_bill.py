"""The simulated provider bill for tau-bench's recorded chats: Kernova against its peers' cheapest configuration.

python -m benchmarks.tau_bench_bill PATH/gpt-4o-airline.json
"""

import json
import sys
from decimal import Decimal
from pathlib import Path

from benchmarks.billing import chats, comparison

MAX_RATIO = Decimal("0.95")


def main() -> None:
    parser = comparison.build_parser(__doc__)
    parser.add_argument("recordings", type=Path, help="tau-bench's historical_trajectories/gpt-4o-airline.json")
    parser.add_argument("--tools", type=Path, help="the tool definitions; default: airline-tools.json beside it")
    options = parser.parse_args()
    tools_path = options.tools or options.recordings.with_name("airline-tools.json")
    if not tools_path.is_file():
        parser.error(f"{tools_path} does not exist; docs/benchmarks.md says how to create it")
    trajectories = [run["traj"] for run in json.loads(options.recordings.read_bytes())]
    workload = chats.build_workload(trajectories, json.loads(tools_path.read_bytes()), options.tasks, options.seed)
    sys.exit(not comparison.compare_bills([workload], options, max_total_ratio=MAX_RATIO, max_workload_ratio=MAX_RATIO))


if __name__ == "__main__":
    main()
