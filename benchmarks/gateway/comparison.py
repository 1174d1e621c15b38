"""Starts the gateways, and prints one Markdown table row for each case and peer."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.gateway.client import Case
from benchmarks.gateway.ledger import create_gateway_key
from benchmarks.gateway.measurement import Measurement, measure_case
from benchmarks.gateway.servers import get_provider_endpoint, read_tree_cpu_seconds, run_kernova, run_litellm
from benchmarks.speed.harness import KERNOVA, run_simulator
from benchmarks.speed.service import find_database_process

TARGET_RATIO = 1 / 3
_PYTHON_PROXY, _RUST_PROXY = "LiteLLM", "LiteLLM in Rust"
# LiteLLM's Rust gateway forwards every other protocol to its Python proxy.
_RUST_PROTOCOL = "messages"
_COLUMNS = (
    "Case",
    "Kernova's web process",
    "Its periodic jobs",
    "PostgreSQL",
    "Peer",
    "Its CPU",
    "Ratio",
    "With PostgreSQL",
    "Added latency: Kernova",
    "Peer",
)


def compare_gateways(cases: Sequence[Case], *, with_litellm: bool, repeat_count: int, batch_size: int) -> bool:
    """Return whether Kernova meets `TARGET_RATIO` against every peer in all `cases`."""
    with ExitStack() as stack:
        variables = stack.enter_context(run_simulator(responder="benchmarks.gateway.workload:build_reply"))
        servers = {KERNOVA: stack.enter_context(run_kernova(variables, create_gateway_key()))}
        if with_litellm:
            servers[_PYTHON_PROXY] = stack.enter_context(run_litellm(variables, rust_first=False))
            if any(case.protocol.name == _RUST_PROTOCOL for case in cases):
                servers[_RUST_PROXY] = stack.enter_context(run_litellm(variables, rust_first=True))
        database, meets_target = find_database_process(), True
        print("Milliseconds per request. A ratio is of CPU time, and its target is at most a third.\n")
        _print_row(*_COLUMNS)
        print("|---" * len(_COLUMNS) + "|")
        for case in cases:
            excluded_name = None if case.protocol.name == _RUST_PROTOCOL else _RUST_PROXY
            gateways = {name: server for name, server in servers.items() if name != excluded_name}
            provider, start_seconds = get_provider_endpoint(variables, case.protocol), read_tree_cpu_seconds(database)
            measurement = measure_case(case, gateways, provider, repeat_count=repeat_count, batch_size=batch_size)
            database_cpu_ms = 1_000 * (read_tree_cpu_seconds(database) - start_seconds) / measurement.request_count
            meets_target &= report_case(case, measurement, database_cpu_ms)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f}")
    return meets_target


def report_case(case: Case, measurement: Measurement, database_cpu_ms: float) -> bool:
    """Print the rows of `case`, and return whether Kernova meets `TARGET_RATIO` against each of its peers."""
    peer_cpu_ms, latency_ms = dict(measurement.cpu_ms), measurement.added_latency_ms
    web_cpu_ms = peer_cpu_ms.pop(KERNOVA)
    kernova_cpu_ms = web_cpu_ms + measurement.periodic_jobs_cpu_ms
    kernova_cells = f"`{case.name}`", web_cpu_ms, measurement.periodic_jobs_cpu_ms, database_cpu_ms
    if not peer_cpu_ms:
        _print_row(*kernova_cells, "", "", "", "", latency_ms[KERNOVA], "")
    ratios = {name: kernova_cpu_ms / cpu_ms for name, cpu_ms in peer_cpu_ms.items()}
    for name, cpu_ms in peer_cpu_ms.items():
        verdict = f"{ratios[name]:.2f}" + ("" if ratios[name] <= TARGET_RATIO else ", **missed**")
        total_ratio = f"{(kernova_cpu_ms + database_cpu_ms) / cpu_ms:.2f}"
        _print_row(*kernova_cells, name, cpu_ms, verdict, total_ratio, latency_ms[KERNOVA], latency_ms[name])
    return all(ratio <= TARGET_RATIO for ratio in ratios.values())


def _print_row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells), "|", flush=True)
