"""Time from launch to the first answers, and installed size, each product in an environment of its own."""

import json
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2

from benchmarks.peers import LITELLM_PROXY, OFFLINE_ENVIRON, Peer
from benchmarks.peers.timed import ANSWER
from benchmarks.speed.harness import KERNOVA, ROOT, check_target, print_measurements, run_process, run_simulator

_MODEL = "grok-4.6"
_PROXY = "LiteLLM proxy"
_FIRST_START = "Kernova, creating its database"
_PROXY_KEY = "sk-benchmark-on-loopback-only"
_START_TIMEOUT_SECONDS = 180


def measure_start_up(repeat_count: int) -> bool:
    # A pin that changes on every run, so that the checkout is reinstalled.
    pins = (str(ROOT), "--reinstall-package=kernova", f"--config-setting=built={time.time()}")
    kernova_bin, proxy_bin = Peer("kernova", "", pins).install().parent, LITELLM_PROXY.install().parent
    sizes = {KERNOVA: _measure_mebibytes(kernova_bin.parent), _PROXY: _measure_mebibytes(proxy_bin.parent)}
    print_measurements("Installed size, without bytecode", sizes, "MiB")
    meets_targets = check_target("Kernova's share", sizes[KERNOVA] / sizes[_PROXY], maximum=0.5)
    ready, answered = defaultdict(list), defaultdict(list)
    with run_simulator() as variables:
        variables = {name: value for name, value in variables.items() if name.startswith("XAI")}
        # The first run writes the bytecode, and does not count.
        for _ in range(1 + repeat_count):
            with TemporaryDirectory() as directory:
                ready[_FIRST_START] += _launch_server(
                    [kernova_bin / "kernova", "serve"], directory, variables, "/readyz"
                )
                for name, launch_product, bin_directory in (
                    (KERNOVA, _launch_kernova, kernova_bin),
                    (_PROXY, _launch_proxy, proxy_bin),
                ):
                    ready_seconds, answer_seconds = launch_product(bin_directory, directory, variables)
                    ready[name].append(ready_seconds)
                    answered[name].append(answer_seconds)
    for title, samples in (("Launch to a successful readiness check", ready), ("Launch to a model's answer", answered)):
        seconds = {name: statistics.median(times[1:]) for name, times in samples.items()}
        print_measurements(title, seconds, "s")
        for name in [name for name in seconds if name != _PROXY]:
            meets_targets &= check_target(f"Share of {name}", seconds[name] / seconds[_PROXY], maximum=1 / 3)
    return meets_targets


def _measure_mebibytes(directory: Path) -> float:
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    # `lstat` leaves out the interpreter, which is a link.
    return sum(path.lstat().st_size for path in files) / 2**20


def _launch_kernova(bin_directory: Path, directory: str, variables: dict[str, str]) -> list[float]:
    command = [bin_directory / "kernova", "create_tenant", "wholesaler"]
    printed = subprocess.run(
        command, cwd=directory, env=OFFLINE_ENVIRON, check=True, capture_output=True, text=True
    ).stdout
    key = next(word for word in printed.replace('"', " ").split() if word.startswith("knv_"))
    request = "/api/v1/tasks?wait=60", {"goal": "Say that you are done."}, key
    return _launch_server([bin_directory / "kernova", "serve"], directory, variables, "/readyz", request)


def _launch_proxy(bin_directory: Path, directory: str, variables: dict[str, str]) -> list[float]:
    model = {"model": f"openai/{_MODEL}", "api_base": variables["XAI_BASE_URL"], "api_key": variables["XAI_API_KEY"]}
    config = Path(directory, "proxy.yaml")
    config.write_text(json.dumps({"model_list": [{"model_name": _MODEL, "litellm_params": model}]}))
    command = [bin_directory / "litellm", "--config", config, "--telemetry", "False"]
    body = {"model": _MODEL, "messages": [{"role": "user", "content": "Say that you are done."}]}
    request = "/v1/chat/completions", body, _PROXY_KEY
    return _launch_server(command, directory, {"LITELLM_MASTER_KEY": _PROXY_KEY}, "/health/readiness", request)


def _launch_server(
    command: list[Any],
    directory: str,
    variables: dict[str, str],
    health_path: str,
    request: tuple[str, Any, str] | None = None,
) -> list[float]:
    """Start `command`, and return the seconds until `health_path` succeeds and until `request` is answered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    log = Path(directory, "server.log")
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=_START_TIMEOUT_SECONDS) as client,
        log.open("w") as out,
    ):
        command, started = [*command, "--host", "127.0.0.1", "--port", str(port)], time.monotonic()
        with run_process(*command, cwd=directory, env=OFFLINE_ENVIRON | variables, stdout=out, stderr=out) as server:
            while not is_healthy(client, health_path):
                if server.poll() is not None or time.monotonic() - started > _START_TIMEOUT_SECONDS:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.02)
            seconds = [time.monotonic() - started]
            if request:
                path, body, key = request
                reply = client.post(path, json=body, headers={"Authorization": f"Bearer {key}"})
                if ANSWER not in reply.text:
                    sys.exit(f"{command[0]} answered {reply.text}")
                seconds.append(time.monotonic() - started)
            return seconds


def is_healthy(client: httpx2.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx2.TransportError:
        return False
