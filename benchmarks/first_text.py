"""python -m benchmarks.first_text [--tasks N]

Measures the time that Kernova adds before a client receives an answer's first text. It needs PostgreSQL and Redis
installed: temporary servers are started for the run.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2

from benchmarks.drill.servers import ROOT, Postgres, Process, Redis, find_free_port
from runtime.simulator import Conversation, Say, Simulator

TARGET_MS = 50
_PROVIDER_DELAY_SECONDS = 0.3
# Outlasts the full garbage collection that each process runs once after start-up.
_WARM_UP_TASK_COUNT = 15
_ANSWER = "Your order left the warehouse on Monday and should arrive within two working days."
_MANAGE_COMMAND = sys.executable, ROOT / "manage.py"


class TimedResponder:
    """Delays each reply of `simulator`, and records when its request arrived and when the delay ended."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self.request_time = self.reply_time = 0.0

    def __call__(self, conversation: Conversation) -> Say:
        self.request_time = self._simulator.requests[-1].received_at
        time.sleep(_PROVIDER_DELAY_SECONDS)
        self.reply_time = time.perf_counter()
        return Say(_ANSWER, chunk_characters=4, chunk_delay=0.01)


def time_task(client: httpx2.Client, responder: TimedResponder) -> tuple[float, float]:
    """Return the milliseconds to the first `text_delta`: from the provider's, and from submission less its delay."""
    submission_time = time.perf_counter()
    task = client.post("/api/v1/tasks", json={"goal": "Where is my order?"}).raise_for_status().json()
    deltas = []
    with client.stream("GET", f"/api/v1/tasks/{task['id']}/events?deltas=true") as response:
        lines = response.iter_lines()
        for line in lines:
            if line == "event: text_delta":
                deltas.append((time.perf_counter(), json.loads(next(lines).removeprefix("data: "))["text"]))
    if "".join(text for _, text in deltas) != _ANSWER:
        sys.exit(f"The deltas of task {task['id']} do not join to its answer.")
    delivery_seconds = deltas[0][0] - responder.reply_time
    return 1_000 * delivery_seconds, 1_000 * (responder.request_time - submission_time + delivery_seconds)


def measure_installation(
    name: str, commands: list[str], directory: Path, responder: TimedResponder, task_count: int
) -> None:
    """Start one process for each of `commands`, time `task_count` tasks in sequence, and print the results."""
    subprocess.run([*_MANAGE_COMMAND, "migrate"], check=True, stdout=subprocess.DEVNULL)
    api_key = json.loads(subprocess.check_output([*_MANAGE_COMMAND, "create_tenant", "shop"]))["api_key"]
    port, generator, samples = find_free_port(), random.Random(1), []
    with ExitStack() as cleanup:
        for command in commands:
            ready_text, options = ("is ready", []) if command == "worker" else ("Kernova is at", ["--port", port])
            process = Process(directory / f"{command}.log", ready_text, *_MANAGE_COMMAND, command, *options)
            cleanup.callback(process.kill)
            process.wait_until_ready()
        headers = {"Authorization": f"Bearer {api_key}"}
        client = cleanup.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60))
        for _ in range(_WARM_UP_TASK_COUNT + task_count):
            # A random pause, so that submissions are not in phase with any polling interval.
            time.sleep(generator.uniform(0.05, 0.3))
            samples.append(time_task(client, responder))
    measures = "provider's first text to client", "submission to first text, less the provider's delay"
    for measure, values in zip(measures, zip(*samples[_WARM_UP_TASK_COUNT:], strict=True), strict=True):
        median, percentile_95 = statistics.median(values), statistics.quantiles(values, n=20, method="inclusive")[-1]
        verdict = "met" if percentile_95 <= TARGET_MS else "missed"
        print(f"| {name} | {measure} | {median:.0f} ms | {percentile_95:.0f} ms | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--tasks", type=int, default=60, help="Timed tasks for each installation, at least 2.")
    task_count = max(parser.parse_args().tasks, 2)
    # Exclude the developer's own installation and every real provider.
    for name in list(os.environ):
        if name.startswith("KERNOVA_") or name.endswith(("_API_KEY", "_BASE_URL")):
            del os.environ[name]
    with Simulator() as simulator, tempfile.TemporaryDirectory(prefix="kernova-first-text-") as directory_name:
        simulator.responder = responder = TimedResponder(simulator)
        directory = Path(directory_name)
        os.environ.update(simulator.environ("anthropic"), KERNOVA_ENV_FILE=os.devnull, KERNOVA_HOME=directory_name)
        print(f"| Installation | Measure | Median | 95th percentile | Target {TARGET_MS} ms |\n|---|---|---|---|---|")
        os.environ.update(DATABASE_URL="", REDIS_URL="")
        measure_installation("`serve` on SQLite", ["serve"], directory, responder, task_count)
        with Postgres(directory) as postgres, Redis(directory) as redis:
            os.environ.update(DATABASE_URL=postgres.url, REDIS_URL=redis.url)
            name = "`web` and `worker` on PostgreSQL and Redis"
            measure_installation(name, ["web", "worker"], directory, responder, task_count)


if __name__ == "__main__":
    main()
