"""Fixtures that run tasks: in this process, or in real `kernova` processes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
import yaml
from django.conf import settings
from django.db import connection

from agents.execution.claim_loop import run_ready_tasks
from agents.execution.leases import claim_into_slot
from agents.execution.slots import SlotPool
from kernova_site.wiring import SERVICES
from routing.catalogue import reset_router
from runtime.catalogue.loading import SHIPPED_FILE
from runtime.simulator import Simulator
from tests.waiting import wait_until

MANAGE_PY_PATH = Path(__file__).parents[2] / "manage.py"


def run_tasks():
    """Run, on this thread, every task that is ready."""
    run_ready_tasks(SERVICES)


def claim_next_task():
    """Claim the next ready task, ignoring slot limits, and return its claim if there is one."""
    claimed = claim_into_slot(SlotPool())
    return claimed and claimed[0]


def run_task(client, goal="Do the work.", **fields):
    """Submit `goal` through the API, run every ready task, and return the task's API representation."""
    accepted = client.post("/api/v1/tasks", {"goal": goal, **fields})
    assert accepted.status_code == 202, accepted.json()
    run_tasks()
    return client.get(f"/api/v1/tasks/{accepted.json()['id']}").json()


@pytest.fixture(scope="session")
def simulator_server():
    # Imported now: inside a test's transaction, the slow import could exceed PostgreSQL's idle transaction timeout.
    for sdk in ("anthropic", "openai"):
        import_module(sdk)
    with Simulator() as server:
        yield server


@pytest.fixture
def use_providers(simulator_server, monkeypatch):
    """Point the named providers at the simulator, and leave every other one unset."""

    def configure_providers(*names):
        for variable in simulator_server.environ():
            monkeypatch.delenv(variable, raising=False)
        for variable, value in simulator_server.environ(*names).items() if names else ():
            monkeypatch.setenv(variable, value)
        reset_router()

    yield configure_providers
    reset_router()


@pytest.fixture
def simulator(simulator_server, use_providers):
    """The simulator, configured as the only provider, Anthropic. A rejected request fails the test."""
    simulator_server.reset()
    use_providers("anthropic")
    yield simulator_server
    assert not [f"{rejection.model}: {rejection.error}" for rejection in simulator_server.rejections]


@pytest.fixture
def edit_catalogue(settings, tmp_path):
    """`edit_catalogue(mutate)` calls `mutate` on a copy of the shipped catalogue, and reloads the router from it."""

    def apply_edit(mutate):
        data = yaml.safe_load(SHIPPED_FILE.read_text())
        mutate(data)
        settings.KERNOVA_MODELS_FILE = tmp_path / "models.yaml"
        settings.KERNOVA_MODELS_FILE.write_text(yaml.safe_dump(data, sort_keys=False))
        reset_router()

    yield apply_edit
    reset_router()


@pytest.fixture
def run_in_background(transactional_db):
    """Run a function on a thread with its own database connection, and return its future."""

    def run_and_close_connection(function, *arguments):
        try:
            return function(*arguments)
        finally:
            connection.close()

    with ThreadPoolExecutor(64) as pool:
        yield lambda function, *arguments: pool.submit(run_and_close_connection, function, *arguments)


class KernovaProcess:
    def __init__(self, arguments, environ, log_path):
        self.log_path = log_path
        with log_path.open("w") as output:
            self.popen = subprocess.Popen(
                [sys.executable, *arguments], env=environ, stdout=output, stderr=output, cwd=log_path.parent
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_until_ready(self):
        wait_until(
            lambda: self.popen.poll() is not None or re.search("is at|is ready", self.output), timeout_seconds=90
        )
        assert self.popen.poll() is None, self.output
        return self

    @property
    def url(self):
        return re.search(r"http://[\d.]+:\d+", self.output)[0]

    def create_client(self, token):
        return httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=90)

    def read_json_output(self):
        assert self.popen.wait(90) == 0, self.output
        return json.loads(self.output)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


def get_test_database_url():
    name = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        return f"sqlite:///{name}"
    return urlsplit(os.environ["KERNOVA_TEST_DATABASE_URL"])._replace(path=f"/{name}").geturl()


@pytest.fixture
def kernova(transactional_db, simulator, tmp_path):
    """`kernova("serve", "--port", "0", NAME="value")` starts a real process on the test's database and simulator."""
    processes = []

    def start_process(*arguments, program=(MANAGE_PY_PATH,), **variables):
        environ = os.environ | {
            "DJANGO_SETTINGS_MODULE": "kernova_site.settings",
            "DATABASE_URL": get_test_database_url(),
            "KERNOVA_HOME": str(settings.KERNOVA_HOME),
            "KERNOVA_LEASE_SECONDS": "3",
            **variables,
        }
        environ = {name: value for name, value in environ.items() if value is not None}
        processes.append(KernovaProcess([*program, *arguments], environ, tmp_path / f"process-{len(processes)}.log"))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
