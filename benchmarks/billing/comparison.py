"""The command line and report of both bill benchmarks."""

import argparse
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path

from benchmarks.billing import rivals
from benchmarks.billing.contestants import (
    ALL_CONFIGURATIONS,
    COMPETITIVE_CONFIGURATIONS,
    KERNOVA,
    PEERS,
    Contestant,
    DriverPool,
)
from benchmarks.billing.measurement import COST_CATEGORIES, PROTOCOLS, Bill, measure_bill
from benchmarks.billing.workload import Workload
from runtime.simulator import Simulator
from runtime.simulator.conversation import serialize_arguments


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=20, help="tasks or conversations in each workload")
    parser.add_argument("--seed", type=int, default=0, help="the published figures use 0; tune on another")
    parser.add_argument("--protocols", nargs="*", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="none runs Kernova alone")
    parser.add_argument("--configurations", default="", metavar="REGEX", help="the peer configurations to try")
    parser.add_argument("--peer-results", type=Path, metavar="DIRECTORY", help="save the peers' bills, and reuse them")
    parser.add_argument("--efficiency", type=json.loads, default={}, metavar="JSON", help="Kernova's settings")
    parser.add_argument("--default-routing", action="store_true", help="also run Kernova's own models and synthesis")
    parser.add_argument("--all", action="store_true", help="run and print every peer configuration, to its end")
    parser.add_argument("--transcripts", type=Path, metavar="DIRECTORY", help="write each request's usage and text")
    return parser


def compare_bills(
    workloads: Sequence[Workload], options: argparse.Namespace, *, max_total_ratio: Decimal, max_workload_ratio: Decimal
) -> bool:
    """Print a table for each protocol, and return whether Kernova's bill is within both limits.

    The limits are ratios to the rivals' bills: `max_total_ratio` for the sum, `max_workload_ratio` for each workload.
    """
    meets_targets = True
    with Simulator(keep_bodies=bool(options.transcripts)) as simulator, DriverPool() as drivers:
        comparison = _Comparison(simulator, drivers, options)
        for protocol in options.protocols:
            _print_heading(f"{protocol} protocol, {PROTOCOLS[protocol][1]}")
            kernova_total = rival_total = Decimal(0)
            for workload in workloads:
                kernova_usd = comparison.report_kernova(workload, protocol)
                kernova_total += kernova_usd
                if options.peers:
                    rival_usd = comparison.report_rival(workload, protocol)
                    rival_total += rival_usd
                    meets_targets &= _report_ratio(workload.name, kernova_usd, rival_usd, max_workload_ratio)
            if options.peers and len(workloads) > 1:
                meets_targets &= _report_ratio("Sum", kernova_total, rival_total, max_total_ratio)
        if options.default_routing:
            _print_heading("Default routing and synthesis")
            for workload in workloads:
                comparison.report_kernova(workload, None)
    return meets_targets


class _Comparison:
    def __init__(self, simulator: Simulator, drivers: DriverPool, options: argparse.Namespace) -> None:
        self._simulator, self._drivers, self._options = simulator, drivers, options

    def report_kernova(self, workload: Workload, protocol: str | None) -> Decimal:
        contestant = Contestant(KERNOVA, self._options.efficiency)
        bill = self._measure_bill(workload, protocol, contestant)
        _print_bill(workload.name, contestant.name, bill)
        return bill.usd

    def report_rival(self, workload: Workload, protocol: str) -> Decimal:
        """Print the rival, and any invalid configuration, and return the rival's bill."""
        options = self._options
        candidates = ALL_CONFIGURATIONS[workload.kind] if options.all else COMPETITIVE_CONFIGURATIONS[workload.name]
        contestants = [
            contestant
            for contestant in candidates
            if contestant.framework in options.peers and re.search(options.configurations, contestant.name)
        ]
        measure = partial(self._measure_bill, workload, protocol)
        run_trials = partial(rivals.run_trials, contestants, measure, stop_early=not options.all)
        if options.peer_results:
            path = rivals.build_trials_path(options.peer_results, workload, protocol, contestants)
            trials = rivals.load_or_run_trials(path, run_trials)
        else:
            trials = run_trials()
        rival = rivals.select_rival(trials)
        for trial in trials:
            if trial.bill and (trial is rival or options.all):
                _print_bill(workload.name, f"{trial.name} (rival)" if trial is rival else trial.name, trial.bill)
            elif options.all or trial.outcome.startswith("INVALID"):
                print(f"{workload.name:16}  {trial.name}: {trial.outcome}")
        if rival is None:
            raise SystemExit(f"No selected peer configuration completed {workload.name}.")
        return rival.bill.usd

    def _measure_bill(
        self, workload: Workload, protocol: str | None, contestant: Contestant, max_usd: Decimal | None = None
    ) -> Bill:
        try:
            return measure_bill(self._simulator, self._drivers, workload, contestant, protocol, max_usd)
        finally:
            if directory := self._options.transcripts:
                name = f"{workload.name} {protocol or 'default'} {contestant.name}".replace(" ", "-")
                _write_transcript(self._simulator, directory / f"{name}.txt")


def _write_transcript(simulator: Simulator, path: Path) -> None:
    """Write each request's usage, and those of its tool definitions and messages that the previous request lacks."""
    lines, previous_parts = [], set()
    for exchange in simulator.requests:
        lines.append(f"\n=== {exchange.cost:.5f} USD, {exchange.usage} {exchange.error}")
        if conversation := exchange.conversation:
            parts = [f"[tool] {name}: {text}" for name, text in conversation.tool_descriptions.items()]
            parts += conversation.system.split("\n\n")
            for turn in conversation.turns:
                calls = (f"{call.name} {serialize_arguments(call)}" for call in turn.calls)
                parts += [f"[{turn.role}] {text}" for text in (turn.text, *calls, *turn.results) if text]
            lines += [part for part in parts if part not in previous_parts]
            previous_parts = set(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))


def _report_ratio(name: str, kernova_usd: Decimal, rival_usd: Decimal, max_ratio: Decimal) -> bool:
    is_within = kernova_usd <= max_ratio * rival_usd
    verdict = f"{'within' if is_within else 'MISSES'} {max_ratio}"
    print(f"{name:16}  {kernova_usd:.3f} / {rival_usd:.3f} = {kernova_usd / rival_usd:.3f}, {verdict}\n", flush=True)
    return is_within


def _print_heading(title: str) -> None:
    print(f"\n{title}: simulated USD")
    _print_row("", ["Total", "Requests", *COST_CATEGORIES.values()], "")


def _print_bill(workload_name: str, contestant_name: str, bill: Bill) -> None:
    amounts = (f"{usd:.3f}" for usd in bill.category_usd.values())
    _print_row(workload_name, [f"{bill.usd:.3f}", str(bill.request_count), *amounts], contestant_name)


def _print_row(workload_name: str, cells: list[str], contestant_name: str) -> None:
    print(f"{workload_name:16}{''.join(f'{cell:>13}' for cell in cells)}  {contestant_name}".rstrip(), flush=True)
