"""A real `kernova worker` on PostgreSQL and Redis. This process only submits tasks and watches."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from django.db import connection, transaction
from django.db.models import Q

from agents.lifecycle.submission import Submission, submit_task
from agents.models import Task
from agents.models.agent import get_or_create_default_agent
from agents.models.tasks import ACTIVE_STATUSES
from analytics.models import LlmCall
from benchmarks.peers.timed import ANSWER, CALLS_PER_TASK, generate_goal
from benchmarks.speed.harness import ROOT, run_process
from benchmarks.speed.workload import INSTRUCTIONS, LOOP_PROVIDER, POLICY
from routing.models import AgentRouting
from tenants.models import Tenant

_APPLICATION = "kernova-benchmark-worker"
_PLUGIN = "shop"


def make_tenant() -> Tenant:
    """Create a tenant whose one agent has the 60 tools of a plugin."""
    limits = {"daily_cap_usd": 100_000, "max_running_tasks": 500}
    tenant = Tenant.objects.create(slug=uuid.uuid4().hex, name="Wholesaler", enabled_plugins=[_PLUGIN], **limits)
    agent = get_or_create_default_agent(tenant)
    agent.instructions, agent.tool_policy = INSTRUCTIONS, {"allow": [f"{_PLUGIN}.*"]}
    agent.save()
    AgentRouting.objects.create(agent=agent, tenant=tenant, version=1, policy=POLICY | {"max_rounds": 200})
    return tenant


class Service:
    def __init__(self, worker: psutil.Process) -> None:
        self.worker = worker
        self.tenant = make_tenant()
        self.peak_connection_count = self.peak_running_count = self.peak_resident_bytes = 0
        # Of the latest run.
        self.submitted_at = self.cpu_at_start = self.cpu_used = 0.0

    def run_tasks(self, count: int, calls: int = CALLS_PER_TASK) -> list[Task]:
        """Submit `count` tasks in one transaction, and return them once they have ended."""
        self.cpu_at_start = read_cpu_seconds(self.worker)
        with transaction.atomic():
            ids = [
                submit_task(self.tenant, Submission(generate_goal(calls), synthesize=False), source="api").pk
                for _ in range(count)
            ]
            self.submitted_at = time.time()
        while status_counts := Counter(
            self.tenant.tasks.filter(status__in=ACTIVE_STATUSES).values_list("status", flat=True)
        ):
            self._update_peaks(status_counts["running"])
            time.sleep(0.1 if count == 1 else 0.5)
        self.cpu_used = read_cpu_seconds(self.worker) - self.cpu_at_start
        tasks = list(Task.objects.filter(pk__in=ids))
        if failed_tasks := [task for task in tasks if (task.result, task.model_calls) != (ANSWER, calls)]:
            task = failed_tasks[0]
            sys.exit(f"A task ended as {task.status} after {task.model_calls} calls. {task.error_message}")
        return tasks

    def run_batch(self, count: int) -> float:
        """Run `count` tasks and return the worker's CPU seconds, until their calls are rolled up and diagnosed."""
        self.run_tasks(count)
        while LlmCall.objects.filter(Q(rolled_up=False) | Q(diagnosed=False)).exists():
            time.sleep(0.2)
        return read_cpu_seconds(self.worker) - self.cpu_at_start

    def _update_peaks(self, running_count: int) -> None:
        if self.worker.status() == psutil.STATUS_ZOMBIE:
            sys.exit("The worker died.")
        connections = _query_scalar("SELECT count(*) FROM pg_stat_activity WHERE application_name = %s", _APPLICATION)
        self.peak_connection_count = max(self.peak_connection_count, connections)
        self.peak_running_count = max(self.peak_running_count, running_count)
        self.peak_resident_bytes = max(self.peak_resident_bytes, self.worker.memory_info().rss)


@contextmanager
def run_service(provider_variables: Mapping[str, str], *options: str) -> Iterator[Service]:
    with TemporaryDirectory() as directory:
        package = Path(directory, f"{_PLUGIN}-1.dist-info")
        package.mkdir()
        (package / "METADATA").write_text(f"Name: {_PLUGIN}\nVersion: 1\n")
        (package / "entry_points.txt").write_text(f"[kernova.plugins]\n{_PLUGIN} = benchmarks.speed.workload:TOOLS\n")
        variables = {
            name: value for name, value in provider_variables.items() if name.startswith(LOOP_PROVIDER.upper())
        }
        variables |= {"PYTHONPATH": os.pathsep.join([directory, str(ROOT)]), "PGAPPNAME": _APPLICATION}
        command = sys.executable, ROOT / "manage.py", "worker", *options
        log = Path(directory, "worker.log")
        with (
            log.open("w") as errors,
            run_process(*command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=errors) as worker,
        ):
            try:
                worker.stdout.readline()
                yield Service(psutil.Process(worker.pid))
            finally:
                sys.stderr.writelines(line for line in log.read_text().splitlines(True) if '"INFO"' not in line)


def _query_scalar(query: str, *parameters: object) -> int:
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        return cursor.fetchone()[0]


def read_cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of `run_process`, including its children that have exited."""
    return sum(process.cpu_times()[:4])


def find_database_process() -> psutil.Process:
    return psutil.Process(_query_scalar("SELECT pg_backend_pid()")).parent()


def read_database_cpu_seconds() -> float:
    server = find_database_process()
    total = read_cpu_seconds(server)
    for child in server.children():
        with suppress(psutil.NoSuchProcess):
            total += read_cpu_seconds(child)
    return total


def collect_round_metrics(task: Task) -> tuple[dict[int, float], Counter[int]]:
    """Return the worker's CPU clock at each round's tool call, and the bytes that each round stored."""
    clock, stored, round_number = {}, Counter(), 0
    for text in task.steps.order_by("position").values_list("entry", flat=True):
        entry = json.loads(text)
        round_number += entry["kind"] == "replied"
        stored[round_number] += len(text.encode())
        if entry["kind"] == "resolved":
            clock[round_number] = float(entry["text"].split()[5])
    round_number = 0
    for data in task.trace.order_by("id").values_list("data", flat=True):
        round_number = data.get("round", round_number)
        stored[round_number] += len(json.dumps(data))
    for round_number, row in enumerate(task.calls.order_by("id").values_list(), 1):
        stored[round_number] += len(json.dumps(row, default=str))
    return clock, stored
