"""The CPU, concurrency and growth benchmarks. Each prints its results and returns whether it met its targets."""

import os
import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.peers import LANGGRAPH_POSTGRES, OPENAI_AGENTS, PEERS, Peer
from benchmarks.peers.job import Job
from benchmarks.peers.timed import CALLS_PER_TASK
from benchmarks.speed.harness import (
    KERNOVA,
    BatchRunner,
    build_job,
    check_target,
    measure_interleaved,
    print_measurements,
    run_simulator,
    start_runner,
)
from benchmarks.speed.service import collect_round_metrics, read_database_cpu_seconds, run_service
from benchmarks.speed.workload import LOOP_MODEL, LOOP_PROVIDER, SCHEMAS

_STATELESS_PEERS = (PEERS["langchain"], OPENAI_AGENTS, PEERS["pydantic-ai"])
_SERVICE = "Kernova's worker on PostgreSQL"
_TASKS_PER_BATCH = 5
# The worker's batch is this many times larger, so that its periodic jobs have the same share of CPU as under load.
_WORKER_BATCH_FACTOR = 12
_CONCURRENT_TASK_COUNT, _LATENCY_SECONDS = 500, 5
# The late range is long enough to include one compaction, and so its share of that cost.
_EARLY_ROUNDS, _LATE_ROUNDS = range(6, 16), range(81, 121)


def measure_routed_call(repeat_count: int) -> bool:
    meets_targets = True
    for title, tools, factor in (("a small request", [], 4), ("150 KB with 4 KB new, 60 tools", SCHEMAS, 8)):
        with run_simulator() as variables, ExitStack() as stack:
            job = build_job(variables, "xai", "grok-4.6", tools)
            runners = {
                KERNOVA: start_runner(stack, job, "benchmarks.speed.library:build_router_driver"),
                "LiteLLM Router": start_runner(stack, job, "with_litellm_router:build_driver", PEERS["litellm"]),
            }
            measurements = measure_interleaved(runners, repeat_count=repeat_count, batch_size=100)
        print_measurements(f"CPU per routed call, {title}", measurements, "ms")
        meets_targets &= check_target(
            "Times less", measurements["LiteLLM Router"] / measurements[KERNOVA], minimum=factor
        )
    return meets_targets


def _start_peer(stack: ExitStack, job: Job, peer: Peer, **variables: str) -> BatchRunner:
    return start_runner(stack, job, f"{peer.driver.removesuffix('.py')}:build_driver", peer, **variables)


def measure_agent_loop(repeat_count: int) -> bool:
    database_cpu_ms: dict[str, list[float]] = defaultdict(list)

    def track_database_cpu(name: str, run_batch: BatchRunner, batch_factor: int = 1) -> BatchRunner:
        def run_tracked_batch(count: int) -> float:
            before, seconds = read_database_cpu_seconds(), run_batch(count * batch_factor)
            database_cpu_ms[name].append(
                1000 * (read_database_cpu_seconds() - before) / count / batch_factor / CALLS_PER_TASK
            )
            return seconds / batch_factor

        return run_tracked_batch

    with run_simulator() as variables, run_service(variables) as kernova_service, ExitStack() as stack:
        job = build_job(variables, LOOP_PROVIDER, LOOP_MODEL, SCHEMAS)
        langgraph = _start_peer(stack, job, LANGGRAPH_POSTGRES, DATABASE_URL=os.environ["DATABASE_URL"])
        runners = {
            "Kernova's runtime": start_runner(stack, job, "benchmarks.speed.library:build_agent_driver"),
            **{peer.name: _start_peer(stack, job, peer) for peer in _STATELESS_PEERS},
            LANGGRAPH_POSTGRES.name: track_database_cpu(LANGGRAPH_POSTGRES.name, langgraph),
            _SERVICE: track_database_cpu(_SERVICE, kernova_service.run_batch, _WORKER_BATCH_FACTOR),
        }
        measurements = measure_interleaved(
            runners, repeat_count=repeat_count, batch_size=_TASKS_PER_BATCH, calls_per_task=CALLS_PER_TASK
        )
    print_measurements("CPU per model call, in a loop of 11 calls with 60 tools", measurements, "ms")
    best = min(measurements[peer.name] for peer in _STATELESS_PEERS)
    meets_targets = check_target(
        "Runtime, times less than the best peer", best / measurements["Kernova's runtime"], minimum=5
    )
    meets_targets &= check_target("Worker, times less than the best peer", best / measurements[_SERVICE], minimum=2)
    print_measurements(
        "PostgreSQL's own CPU per call", {name: statistics.median(ms[1:]) for name, ms in database_cpu_ms.items()}, "ms"
    )
    return meets_targets


def measure_concurrency(repeat_count: int) -> bool:
    """Measure one run of `_CONCURRENT_TASK_COUNT` tasks. `repeat_count` is ignored."""
    # A worker keeps 8 slots for other organisations.
    with (
        run_simulator(_LATENCY_SECONDS) as variables,
        run_service(variables, "--concurrency", str(_CONCURRENT_TASK_COUNT + 8)) as kernova_service,
    ):
        kernova_service.run_tasks(1, calls=1)
        seconds = (
            max(task.finished_at for task in kernova_service.run_tasks(_CONCURRENT_TASK_COUNT)).timestamp()
            - kernova_service.submitted_at
        )
    ideal = CALLS_PER_TASK * _LATENCY_SECONDS
    measurements = {"Taken": seconds, "Ideal": ideal, "Worker's CPU": kernova_service.cpu_used}
    print_measurements(
        f"{_CONCURRENT_TASK_COUNT} tasks of 11 calls on one worker, at {_LATENCY_SECONDS} s a call", measurements, "s"
    )
    return all(
        [
            check_target("Tasks in flight", kernova_service.peak_running_count, minimum=_CONCURRENT_TASK_COUNT),
            check_target("Times the ideal", seconds / ideal, maximum=1.2),
            check_target("Database connections", kernova_service.peak_connection_count, maximum=20),
            check_target("Resident memory, MB", kernova_service.peak_resident_bytes / 1e6, maximum=600),
        ]
    )


def measure_long_task(repeat_count: int) -> bool:
    with run_simulator() as variables, run_service(variables) as kernova_service:
        kernova_service.run_tasks(1)
        tasks = [
            collect_round_metrics(*kernova_service.run_tasks(1, calls=_LATE_ROUNDS.stop))
            for _ in range(2 * repeat_count)
        ]
    cpu, stored_kilobytes = {}, {}
    for rounds in (_EARLY_ROUNDS, _LATE_ROUNDS):
        name = f"Rounds {rounds[0]} to {rounds[-1]}"
        cpu[name] = statistics.mean(
            1000 * (clock[round_number] - clock[round_number - 1]) for clock, _ in tasks for round_number in rounds
        )
        stored_kilobytes[name] = statistics.mean(
            stored[round_number] / 1000 for _, stored in tasks for round_number in rounds
        )
    meets_targets = True
    for title, measurements, unit in (
        ("The worker's CPU per round", cpu, "ms"),
        ("Stored per round", stored_kilobytes, "KB"),
    ):
        print_measurements(title, measurements, unit)
        early, late = measurements.values()
        meets_targets &= check_target("Late against early", late / early, maximum=1.5)
    return meets_targets
