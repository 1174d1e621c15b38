"""The round in which one tenant does all that could slow, misroute or overcharge another tenant's tasks."""

import signal
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import httpx2

from agents.models import Task
from agents.models.tasks import ACTIVE_STATUSES, TaskStatus
from benchmarks.drill.clients import RetryingClient, TenantClients
from benchmarks.drill.installation import Installation
from benchmarks.drill.servers import wait_until
from benchmarks.drill.workload import IMAGE_URL, PRIMARY_MODEL, ChaosJob, ScriptedModel

_TOOL_SERVER = Path(__file__).with_name("noisy_tool_server.py")
# With the working server, this reaches the limit of MCP servers per tenant.
_HANGING_SERVER_COUNT = 24
# More than the three workers have slots.
_SLOW_TASK_COUNT = 60
_BASELINE_TASK_COUNT = 3
_OVERSIZED_REQUEST_CONCURRENCY = 4
_OVERSIZED_BODY = b'{"goal": "Go.", "context": {"items": [' + b"[]," * 6_900_000 + b"[]]}}"
# Ids in a prompt vary by a few tokens.
_COST_TOLERANCE = Decimal("1.05")


class NoisyTenantRound:
    def __init__(
        self, installation: Installation, clients: TenantClients, model: ScriptedModel, task_count: int
    ) -> None:
        self._installation, self._model, self._task_count = installation, model, task_count
        self._quiet_client = clients.create_tenant("globex", {"clerk": ["http_*"]})
        self._quiet_client.add_server("http", installation.tool_url)
        self._noisy_client = clients.create_tenant(
            "hooli", {"clerk": ["noise_*"], "connector": ["hanging*", "noise_*"]}
        )
        self._oversized_statuses: Counter[int] = Counter()
        self.metrics: dict[str, object] = {}

    def run(self) -> dict[str, int]:
        """Run the round and return its violation counts, each of which must be 0."""
        working_server, working_url = self._installation.start_tool_server("noise", _TOOL_SERVER)
        hanging_server, hanging_url = self._installation.start_tool_server("hanging", _TOOL_SERVER)
        self._noisy_client.add_server("noise", working_url)
        for number in range(_HANGING_SERVER_COUNT):
            self._noisy_client.add_server(f"hanging{number}", hanging_url)
        # The first task also pays for writing the provider's cache.
        _, *baseline = (self._run_quiet_tasks("baseline", [number])[0] for number in range(_BASELINE_TASK_COUNT + 1))
        # The kernel still accepts its connections.
        hanging_server.popen.send_signal(signal.SIGSTOP)
        stopped = threading.Event()
        with ThreadPoolExecutor(_OVERSIZED_REQUEST_CONCURRENCY) as threads:
            try:
                self._start_noisy_tasks()
                senders = [
                    threads.submit(self._send_oversized_requests, stopped)
                    for _ in range(_OVERSIZED_REQUEST_CONCURRENCY)
                ]
                tasks = self._run_quiet_tasks("quiet", range(self._task_count))
                violations = self._audit_round(tasks, max(task.cost_usd for task in baseline))
            finally:
                stopped.set()
        for sender in senders:
            sender.result()
        for task_id in self._find_noisy_tasks().filter(status__in=ACTIVE_STATUSES).values_list("pk", flat=True):
            self._noisy_client.send_request("POST", f"tasks/{task_id}/cancel")
        working_server.kill()
        hanging_server.kill()
        return violations

    def _find_noisy_tasks(self):
        return Task.objects.filter(tenant=self._noisy_client.tenant)

    def _submit_job(self, client: RetryingClient, job: ChaosJob, **fields: object) -> str:
        body = {"goal": job.goal, "synthesize": False, **fields}
        return client.send_request("POST", "tasks", body, **{"Idempotency-Key": job.name})["id"]

    def _start_noisy_tasks(self) -> None:
        """Submit the failing tasks, which put the primary model in cooldown, then slow ones that fill the slots."""
        step_fields = {"bad_image": {"images": [IMAGE_URL]}, "too_large": {}, "server_error": {}, "pattern": {}}
        for step, fields in step_fields.items():
            for number in range(2):
                self._submit_job(self._noisy_client, ChaosJob(f"{step}-{number}", (step,)), **fields)
            wait_until(lambda step=step: self._model.noisy_request_counts[step])
        for number in range(6):
            self._submit_job(
                self._noisy_client,
                ChaosJob(f"connect-{number}", ("slow",)),
                agent=self._noisy_client.agent_ids["connector"],
            )
        for number in range(_SLOW_TASK_COUNT):
            self._submit_job(self._noisy_client, ChaosJob(f"slow-{number}", ("slow",)))
        wait_until(lambda: self._model.noisy_request_counts["slow"] >= 20)

    def _send_oversized_requests(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            reply = self._noisy_client.http.post(
                "tasks", content=_OVERSIZED_BODY, headers={"Content-Type": "application/json"}
            )
            self._oversized_statuses[reply.status_code] += 1
            stopped.wait(1)

    def _run_quiet_tasks(self, name: str, numbers) -> list[Task]:
        task_ids = []
        for number in numbers:
            task_ids.append(self._submit_job(self._quiet_client, ChaosJob(f"{name}-{number}", ("http_order",))))
            time.sleep(1)
        tasks = Task.objects.filter(pk__in=task_ids)
        wait_until(
            lambda: not tasks.filter(status__in=ACTIVE_STATUSES).exists(), timeout_seconds=120, interval_seconds=0.2
        )
        return list(tasks)

    def _audit_round(self, tasks: list[Task], baseline_cost: Decimal) -> dict[str, int]:
        noisy_statuses = Counter(self._find_noisy_tasks().values_list("status", flat=True))
        delays = [(task.started_at - task.created_at).total_seconds() for task in tasks if task.started_at] or [0]
        self.metrics = {
            "Noisy tenant's tasks": noisy_statuses,
            "Noisy tenant's requests": self._model.noisy_request_counts.copy(),
            "Noisy tenant's oversized bodies, by status": self._oversized_statuses.copy(),
            "Quiet tenant's seconds to start": f"median {statistics.median(delays):.2f}, max {max(delays):.2f}",
            "Quiet tenant's highest cost": f"{max(task.cost_usd for task in tasks) / baseline_cost:.3f} of its usual",
        }
        is_noise_complete = (
            noisy_statuses[TaskStatus.QUEUED]
            and len(self._model.noisy_request_counts) == 5
            and self._oversized_statuses[httpx2.codes.BAD_REQUEST]
        )
        return find_disturbed_tasks(tasks, baseline_cost) | {
            "Oversized bodies accepted": self._oversized_statuses[httpx2.codes.ACCEPTED],
            "Kinds of noise not injected": int(not is_noise_complete),
        }


def find_disturbed_tasks(tasks: list[Task], baseline_cost: Decimal) -> dict[str, int]:
    return {
        "Quiet tasks that did not complete": sum(task.status != TaskStatus.COMPLETED for task in tasks),
        "Quiet tasks on another model": sum(task.calls.exclude(model=PRIMARY_MODEL).exists() for task in tasks),
        "Quiet tasks without their server": sum(bool(task.warnings) for task in tasks),
        "Quiet tasks above their usual cost": sum(task.cost_usd > baseline_cost * _COST_TOLERANCE for task in tasks),
    }
