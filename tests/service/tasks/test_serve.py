"""The `kernova` command, as a new user runs it."""

import json
import os
import re
import shlex
import socket
import threading

import httpx2
import pytest

from agents.models import Task
from runtime.agent.loop import Resources, run_agent
from runtime.agent.outcomes import Completed
from runtime.agent.prompt import Assignment
from runtime.catalogue import load_catalogue
from runtime.messages import UserMessage
from runtime.router import Router, Terms
from runtime.tools.output_schema import OutputSchema
from tests.runtime.model_calls import call_model
from tests.runtime.streaming import RecordingListener

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def test_the_demo_prints_a_curl_line_that_changes_a_product(kernova, use_providers, tmp_path):
    use_providers()
    server = kernova("serve", "--demo", "--port", "0", KERNOVA_HOME=str(tmp_path / "home")).wait_until_ready()
    _, _, url, *options = shlex.split(re.search("^curl .*", server.output, re.MULTILINE)[0])
    headers = dict(header.split(": ") for header in options[1:-2:2])

    task = httpx2.post(url, headers=headers, content=options[-1], timeout=90).json()

    assert (task["status"], task["simulated"]) == ("completed", True)
    assert "42.50" in task["result"]
    products = httpx2.get(f"{server.url}/api/v1/products?query=Trail Kettle", headers=headers).json()["results"]
    assert products[0]["price"] == "42.50"
    assert (tmp_path / "home" / "demo" / "kernova.sqlite3").exists()
    assert not Task.objects.exists()


def test_with_a_provider_the_demo_calls_no_model_until_asked(kernova, simulator):
    server = kernova("serve", "--demo", "--port", "0").wait_until_ready()
    client = server.create_client(re.search(r"knv_\w+", server.output)[0])

    task = client.post("/api/v1/tasks?wait=60", json={"goal": "Say hello."}).json()

    assert (task["status"], task["simulated"]) == ("completed", False)
    assert len(simulator.requests) == Task.objects.count() == 1


def test_a_port_in_use_and_a_bad_catalogue_stop_the_start_with_their_cause(kernova, tmp_path):
    (tmp_path / "models.yaml").write_text("providers: {}\nmodels: {}\ntiers: {cheap: [missing]}\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port_conflict = kernova("serve", "--port", str(listener.getsockname()[1]))
        bad_catalogue = kernova("serve", "--port", "0", KERNOVA_MODELS_FILE=str(tmp_path / "models.yaml"))
        assert port_conflict.popen.wait(90) == bad_catalogue.popen.wait(90) == 1

    assert "--port" in port_conflict.output
    assert "models.yaml: tiers.cheap[0]" in bad_catalogue.output
    assert "Traceback" not in port_conflict.output + bad_catalogue.output


@pytest.fixture(params=["chat", "responses", "messages"])
def protocol(request):
    return request.param


@pytest.fixture
def real_model_catalogue(tmp_path, protocol):
    if "KERNOVA_TEST_MODEL_URL" not in os.environ:
        pytest.skip("Set KERNOVA_TEST_MODEL_URL to a local server.")
    base_url = os.environ["KERNOVA_TEST_MODEL_URL"].rstrip("/").removesuffix("/v1")
    model = {
        "provider": "local",
        "provider_model": os.environ.get("KERNOVA_TEST_MODEL", "local"),
        "usd_per_million_tokens": {"input": 0, "output": 0},
        "context_tokens": 8192,
        "max_output_tokens": 200,
        "parallel_tool_calls": False,
    }
    provider = {
        "api": protocol,
        "needs_key": False,
        "structured_output": "without_tools",
        "base_url": base_url if protocol == "messages" else f"{base_url}/v1",
    }
    catalogue = {"providers": {"local": provider}, "models": {"local": model}, "tiers": {"cheap": ["local"]}}
    (tmp_path / "models.yaml").write_text(json.dumps(catalogue))
    return tmp_path / "models.yaml"


def test_a_real_model_streams_and_is_cancelled(real_model_catalogue):
    router, listener = Router(load_catalogue(real_model_catalogue), {}), RecordingListener()
    question = UserMessage("What is the capital of France? Answer in one sentence.")

    expected = call_model(router, "local", question)
    streamed = call_model(router, "local", question, terms=Terms(text_listener=listener))

    assert listener.text == streamed.reply.message.text == expected.reply.message.text
    assert len(listener.chunks) > 2
    assert not listener.discarded_texts
    assert streamed.used.billing == "reported"
    assert streamed.used.usage.input == expected.used.usage.input
    assert streamed.used.usage.output == expected.used.usage.output

    cancellation = threading.Event()
    listener.write_text = lambda _: cancellation.set()
    terms = Terms(text_listener=listener, cancellation=cancellation)
    (attempt,) = call_model(router, "local", UserMessage("Write a long story."), terms=terms).attempts
    assert (attempt.reason, attempt.billing) == ("cancelled", "estimated")


@pytest.mark.parametrize("protocol", ["chat"])
def test_a_real_model_follows_the_output_format(real_model_catalogue):
    """The prompt does not mention JSON, so the reply is valid only if the server applies the format.

    llama.cpp ignores the format on Responses and Messages.
    """
    schema = OutputSchema(CITY_SCHEMA)
    router, question = Router(load_catalogue(real_model_catalogue), {}), UserMessage("What is the capital of France?")
    text = call_model(router, "local", question, output_format=schema.strict_json).reply.message.text
    assert json.loads(schema.parse_answer(text))["city"] == "Paris"


def test_a_real_model_streams_structured_output(real_model_catalogue):
    router, listener = Router(load_catalogue(real_model_catalogue), {}), RecordingListener()
    # Without the example, a small model may repeat the schema if the server ignores the format.
    assignment = Assignment('What is the capital of France? Answer as {"city": "..."}.', output_schema=CITY_SCHEMA)

    outcome = run_agent(assignment, Resources(router, text_listener=listener))

    assert isinstance(outcome, Completed), outcome
    assert (outcome.output["city"], listener.text) == ("Paris", outcome.answer)


def test_a_real_model_completes_a_task(kernova, api, agent, real_model_catalogue, protocol):
    server = kernova("serve", "--port", "0", KERNOVA_MODELS_FILE=str(real_model_catalogue)).wait_until_ready()
    client = server.create_client(api.token)

    def run_goal(goal, allowed):
        client.patch(f"/api/v1/agents/{agent.pk}", json={"tool_policy": {"allow": allowed}})
        return client.post("/api/v1/tasks?wait=300", json={"goal": goal}, timeout=310).json()

    answer = run_goal("What is the capital of France?", [])
    assert answer["status"] == "completed"
    assert "Paris" in answer["result"]
    assert answer["usage"]["output_tokens"] > 0

    # A small model may go on repeating the call instead of answering. The write must still happen only once.
    write = run_goal("Call the function memory_create with the name 'Blue'.", ["memory.create"])
    print(protocol, answer["result"], write["status"], write["error"], write["result"], write["usage"])
    assert write["status"] == "completed" or write["error"]["code"] == "repeated_calls"
    assert len(client.get("/api/v1/memories").json()["results"]) == 1
