"""Measures one case on every gateway, in interleaved batches."""

import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from benchmarks.gateway.client import Case, Client, Endpoint
from benchmarks.gateway.ledger import check_ledger, run_periodic_jobs
from benchmarks.gateway.servers import Server, read_tree_cpu_seconds
from benchmarks.speed.harness import KERNOVA, measure_interleaved

CONNECTION_COUNT = 4
_PROVIDER = "provider"
# A gateway may log a request after it has responded.
_DRAIN_SECONDS = 0.05


@dataclass(frozen=True)
class Measurement:
    """Milliseconds per request. The mappings are keyed by the gateway's name."""

    cpu_ms: Mapping[str, float]
    added_latency_ms: Mapping[str, float]
    periodic_jobs_cpu_ms: float
    request_count: int


def measure_case(
    case: Case, gateways: Mapping[str, Server], provider: Endpoint, *, repeat_count: int, batch_size: int
) -> Measurement:
    """Measure CPU time over `repeat_count` batches of `batch_size` requests, then latency one request at a time."""
    with ExitStack() as stack:
        clients = {
            name: [stack.enter_context(closing(Client(case, endpoint))) for _ in range(CONNECTION_COUNT)]
            for name, endpoint in {**gateways, _PROVIDER: provider}.items()
        }
        runners = {name: partial(_run_batch, server, clients[name]) for name, server in gateways.items()}
        cpu_ms = measure_interleaved(runners, repeat_count=repeat_count, batch_size=batch_size)
        samples = [{name: pool[0].send_request() for name, pool in clients.items()} for _ in range(batch_size)]
    latency_ms = {name: 1_000 * statistics.median(sample[name] for sample in samples) for name in clients}
    request_count = sum(client.request_count for client in clients[KERNOVA])
    check_ledger(case.protocol.model, request_count)
    return Measurement(
        cpu_ms,
        {name: latency_ms[name] - latency_ms[_PROVIDER] for name in gateways},
        1_000 * run_periodic_jobs() / request_count,
        request_count,
    )


def _run_batch(server: Server, clients: Sequence[Client], request_count: int) -> float:
    """Share `request_count` requests among the concurrent `clients`, and return the CPU seconds of `server`."""

    def send_share(index: int) -> None:
        for _ in range(index, request_count, len(clients)):
            clients[index].send_request()

    start_seconds = read_tree_cpu_seconds(server.process)
    with ThreadPoolExecutor(len(clients)) as executor:
        list(executor.map(send_share, range(len(clients))))
    time.sleep(_DRAIN_SECONDS)
    return read_tree_cpu_seconds(server.process) - start_seconds
