"""The simulated provider bill for tool-heavy work: Kernova against the cheapest correct configuration of its peers.

python -m benchmarks.tool_heavy_bill --retail DIRECTORY
"""

import sys
from decimal import Decimal
from pathlib import Path

from benchmarks.billing import audits, comparison, retail
from benchmarks.billing.retail_store import RetailRecords


def main() -> None:
    audit_sizes = {size.name: size for size in audits.WORKLOAD_SIZES}
    parser = comparison.build_parser(__doc__)
    parser.add_argument(
        "--retail", type=Path, metavar="DIRECTORY", help="holds tau-bench's retail-{users,orders,products}.json"
    )
    parser.add_argument("--workloads", nargs="+", choices=[*audit_sizes, *retail.WORKLOADS])
    parser.add_argument("--notes", action="store_true", help="without scripts, the model writes each figure down")
    parser.add_argument("--hinted-tools", type=int, choices=range(1, 8), default=audits.HINTED_TOOL_COUNT)
    parser.add_argument(
        "--distinct-tools", action="store_true", help="no two audit tools have one description template"
    )
    options = parser.parse_args()
    names = options.workloads or [*audit_sizes, *(retail.WORKLOADS if options.retail else ())]
    if not options.retail and retail.WORKLOADS.keys() & names:
        parser.error("a retail workload needs --retail")
    if options.notes and options.peer_results:
        parser.error("--peer-results does not distinguish runs with --notes")
    records = options.retail and RetailRecords.load(options.retail)
    workloads = [
        audits.build_workload(
            audit_sizes[name],
            options.tasks,
            options.seed,
            takes_notes=options.notes,
            hinted_tools=options.hinted_tools,
            distinct_tools=options.distinct_tools,
        )
        if name in audit_sizes
        else retail.build_workload(name, records, options.tasks, options.seed)
        for name in names
    ]
    sys.exit(
        not comparison.compare_bills(workloads, options, max_total_ratio=Decimal("0.5"), max_workload_ratio=Decimal(1))
    )


if __name__ == "__main__":
    main()
