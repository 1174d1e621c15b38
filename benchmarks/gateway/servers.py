"""Starts each gateway in its own processes, in front of the simulator."""

import ctypes
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import psutil

from benchmarks.drill.servers import find_free_port, wait_until
from benchmarks.gateway.client import Endpoint
from benchmarks.gateway.protocols import PROTOCOLS, Protocol
from benchmarks.peers import LITELLM_PROXY, OFFLINE_ENVIRON
from benchmarks.speed.harness import ROOT, run_process
from benchmarks.speed.start_up import is_healthy

_LITELLM_KEY = "sk-benchmark-on-loopback-only"
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Server(Endpoint):
    process: psutil.Process


def read_tree_cpu_seconds(root: psutil.Process) -> float:
    """Return the CPU time of `root` and all its descendants, including those that have exited."""
    total_seconds, clock_id = 0.0, ctypes.c_int()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, OSError):
            # A process's CPU clock counts nanoseconds, whereas `cpu_times` counts ticks of 10 ms.
            if _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock_id)) == 0:
                times = process.cpu_times()
                total_seconds += time.clock_gettime(clock_id.value) + times.children_user + times.children_system
    return total_seconds


def get_provider_endpoint(provider_variables: Mapping[str, str], protocol: Protocol) -> Endpoint:
    base_url, api_key = _get_credentials(provider_variables, protocol)
    return Endpoint(base_url.removesuffix("/v1") + "/v1", api_key)


def _get_credentials(provider_variables: Mapping[str, str], protocol: Protocol) -> tuple[str, str]:
    prefix = protocol.provider.upper()
    return provider_variables[f"{prefix}_BASE_URL"], provider_variables[f"{prefix}_API_KEY"]


def run_kernova(provider_variables: Mapping[str, str], api_key: str) -> AbstractContextManager[Server]:
    """Run `kernova web` on this process's database."""
    return _run_server(
        [sys.executable, ROOT / "manage.py", "web"], os.environ | provider_variables, "/healthz", api_key
    )


@contextmanager
def run_litellm(provider_variables: Mapping[str, str], *, rust_first: bool) -> Iterator[Server]:
    """Run LiteLLM's proxy with one worker, its master key and no database."""
    models = []
    for protocol in PROTOCOLS.values():
        base_url, api_key = _get_credentials(provider_variables, protocol)
        parameters = {"model": f"{protocol.provider}/{protocol.model}", "api_base": base_url, "api_key": api_key}
        models.append({"model_name": protocol.model, "litellm_params": parameters})
    with TemporaryDirectory() as directory:
        config = Path(directory, "proxy.yaml")
        # The Rust gateway forwards every request to Python unless the master key is in this file.
        config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": _LITELLM_KEY}}))
        command = [LITELLM_PROXY.install().with_name("litellm"), "--config", config, "--telemetry", "False"]
        environ = OFFLINE_ENVIRON | {"LITELLM_LOG": "ERROR", "LITELLM_RUST_FIRST": str(rust_first)}
        with _run_server(command, environ, "/health/readiness", _LITELLM_KEY) as server:
            yield server


@contextmanager
def _run_server(
    command: list[str | Path], environ: Mapping[str, str], health_path: str, api_key: str
) -> Iterator[Server]:
    port = find_free_port()
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with TemporaryDirectory() as directory, (log := Path(directory, "server.log")).open("w") as output:
        options = {"cwd": directory, "env": environ, "stdout": output, "stderr": subprocess.STDOUT}
        with run_process(*command, **options) as child, httpx2.Client(base_url=url) as client:
            process = psutil.Process(child.pid)
            try:
                wait_until(lambda: child.poll() is not None or is_healthy(client, health_path), interval_seconds=0.2)
                if not is_healthy(client, health_path):
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
                yield Server(f"{url}/v1", api_key, process)
            finally:
                for descendant in process.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
