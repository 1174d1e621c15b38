import ast
import http.client
import json
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from decimal import Decimal
from pathlib import Path

import httpx2
import openai
import pytest

import runtime.simulator
from runtime.simulator import Simulator
from tests.runtime.simulator.clients import Clients, build_user_message

PACKAGE = Path(runtime.simulator.__file__).parent
OLLAMA_PATH = "/ollama/v1/chat/completions"
REQUEST = {"model": "llama3", "messages": [build_user_message("Hi")]}


def test_many_requests_are_in_flight_at_once(simulator):
    count = 300  # both ends share this process's limit on open files
    barrier = threading.Barrier(count, timeout=30)
    simulator.responder = lambda _: str(barrier.wait())
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", simulator.port))) for _ in range(count)
        ]
        for connection in connections:
            connection.request("POST", OLLAMA_PATH, json.dumps(REQUEST))
        replies = [json.load(connection.getresponse()) for connection in connections]
    assert len({reply["choices"][0]["message"]["content"] for reply in replies}) == count


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"{", b'{"model":"\\ud800"}', b'{"model":' + b"[" * 500 + b"]" * 500 + b"}"], ids=range(5)
)
def test_a_body_that_is_not_a_json_object_is_a_400(api, raw):
    assert api.http.post(OLLAMA_PATH, content=raw).status_code == 400


def test_an_endpoint_that_the_provider_lacks_is_a_404(api):
    assert api.http.post("/ollama/v1/responses", json=REQUEST).status_code == 404
    assert api.http.get("/").status_code == 404


def test_stopping_ends_kept_alive_connections():
    with Simulator() as simulator, Clients(simulator) as api:
        api.send_responses()
        simulator.stop()
        with pytest.raises(openai.APIConnectionError):
            api.send_responses()


def test_without_bodies_the_totals_are_still_kept():
    with Simulator(keep_bodies=False) as simulator, Clients(simulator) as api:
        usage = api.send_responses().usage
        totals = api.http.get("/control").json()
    (exchange,) = simulator.requests
    assert (exchange.raw, exchange.body, exchange.conversation) == (b"", {}, None)
    assert (totals["requests"], totals["usage"]["output"]) == (1, usage.output_tokens)
    assert Decimal(totals["bill"]) == exchange.cost > 0


def test_it_runs_in_its_own_process_with_a_named_responder(tmp_path):
    (tmp_path / "echo.py").write_text("def answer(conversation):\n    return conversation.last_user_text * 2\n")
    command = [sys.executable, "-m", "runtime.simulator", "--responder", "echo:answer"]
    environment = {"PYTHONPATH": str(PACKAGE.parent.parent)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as process:
        try:
            with httpx2.Client(base_url=json.loads(process.stdout.readline())["url"]) as client:
                assert client.post(OLLAMA_PATH, json=REQUEST).json()["choices"][0]["message"]["content"] == "HiHi"
                assert client.get("/control").json()["requests"] == 1
                assert client.post("/control/reset").json()["requests"] == 0
        finally:
            process.terminate()


def test_it_imports_nothing_from_the_rest_of_the_runtime():
    nodes = [node for path in PACKAGE.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {".".join(name.split(".")[:2]) for name in modules if name.startswith("runtime")} == {"runtime.simulator"}
