"""A benchmark case, and the measurement of its CPU, memory and queries."""

import gc
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from django.db import connection


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    run: Callable[..., object]
    # Not timed. Returns the arguments of `run`.
    prepare: Callable[[], tuple] = tuple
    runs: int = 2


def _read_database_cpu():
    """Return the CPU seconds of each PostgreSQL backend, by pid. SQLite runs in this process."""
    if connection.vendor != "postgresql":
        return {}
    with connection.cursor() as cursor:
        cursor.execute("SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND usename IS NOT NULL")
        return {pid: int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9 for (pid,) in cursor.fetchall()}


def _read_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


class _QueryRecorder:
    """An execute wrapper that counts and times the queries of this thread."""

    def __init__(self):
        self.count, self.slowest, self.longest_transaction, self._transaction_started_at = 0, (0, ""), 0, None

    def __call__(self, execute, sql, *arguments):
        if not connection.in_atomic_block:
            self._transaction_started_at = None
        elif self._transaction_started_at is None:
            self._transaction_started_at = time.process_time()
        started = time.perf_counter()
        try:
            return execute(sql, *arguments)
        finally:
            self.count += 1
            self.slowest = max(self.slowest, (time.perf_counter() - started, str(sql)[:2_000]))
            if self._transaction_started_at is not None:
                self.longest_transaction = max(
                    self.longest_transaction, time.process_time() - self._transaction_started_at
                )


def _run_once(case):
    arguments, queries = case.prepare(), _QueryRecorder()
    # So that no case pays for a full collection of what earlier ones left.
    gc.collect()
    gc.freeze()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    memory, database, cpu, wall = _read_peak_megabytes(), _read_database_cpu(), time.process_time(), time.perf_counter()
    with connection.execute_wrapper(queries):
        case.run(*arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "cpu": cpu + sum(seconds - database.get(pid, 0) for pid, seconds in _read_database_cpu().items()),
        "wall": wall,
        "memory": max(_read_peak_megabytes() - memory, 0),
        "queries": queries.count,
        "slowest query": queries.slowest[1],
        "longest transaction": queries.longest_transaction,
        "load": os.getloadavg()[0],
    }


def measure_case(case):
    """Return the run with the least CPU, with the highest memory of any run: later runs reuse freed memory."""
    runs = [_run_once(case) for _ in range(case.runs)]
    fastest = min(runs, key=lambda run: run["cpu"])
    return {"group": case.group, **fastest, "memory": max(run["memory"] for run in runs)}
