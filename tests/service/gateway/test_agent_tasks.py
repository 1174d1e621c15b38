"""`agent/NAME` runs a task."""

import json
import threading

import pytest

from agents.models import Task
from runtime.simulator import BrokenStream, Call, Fail, Say
from tests.service.engine import run_tasks
from tests.service.gateway.conftest import MODELS, build_body, list_settled_calls, use_protocols
from tests.service.gateway.sdk_clients import API_ERRORS
from tests.waiting import wait_until

MODEL = "agent/default"
SEARCH = Call("memory_search", {"query": "colour"})


@pytest.fixture(autouse=True)
def worker(gateway_url, route_to, run_in_background):
    route_to(MODELS["messages"])
    stop = threading.Event()

    def run_until_stopped():
        while not stop.wait(0.05):
            run_tasks()

    future = run_in_background(run_until_stopped)
    yield
    stop.set()
    future.result()


@pytest.mark.parametrize("stream", [False, True])
def test_the_agent_answers_with_its_instructions_tools_and_the_clients_history(sdk, simulator, agent, stream):
    agent.instructions = "Speak for Acme."
    agent.save()
    simulator.script(SEARCH, "It is green.")
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "My bicycle is new.\u2028"},
        {"role": "assistant", "content": "Congratulations."},
        {"role": "user", "content": "Which colour is it?"},
    ]

    result = sdk.send(history, model=MODEL, stream=stream)

    task, conversation = Task.objects.get(), simulator.requests[0].conversation
    assert (result.text, result.calls) == ("It is green.", [])
    assert (task.goal, task.source, task.status) == ("Which colour is it?", "gateway", "completed")
    assert (result.input_tokens, result.output_tokens) == (task.input_tokens, task.output_tokens)
    assert "Speak for Acme." in conversation.system
    assert "Be brief." not in conversation.system
    assert [turn.role for turn in conversation.turns[-2:]] == ["assistant", "user"]
    assert all(message["content"] in conversation.text for message in history)


@use_protocols("chat")
def test_a_draft_that_synthesis_replaces_is_not_streamed(sdk, simulator, route_to):
    route_to(MODELS["messages"], synthesis={"model": "claude-opus-5"}, efficiency={"synthesis": "always"})
    simulator.script(SEARCH, Say("A slow draft of the answer.", chunk_delay=0.15, chunk_characters=4), "The answer.")

    assert sdk.ask(model=MODEL, stream=True).text == "The answer."


@use_protocols("chat")
def test_text_arrives_while_the_task_runs_and_a_disconnect_cancels_it(sdk, http, simulator, route_to):
    route_to(MODELS["messages"], loop={"timeout_seconds": 5})
    simulator.script(BrokenStream("keep_alive", reply=Say("word " * 200)))

    with http.stream("POST", sdk.path, json=build_body(sdk, model=MODEL, stream=True)) as response:
        assert any("word" in line for line in response.iter_lines())

    wait_until(lambda: Task.objects.get(pk=response.headers["x-kernova-task-id"]).status == "cancelled")
    assert len(list_settled_calls()) == 1


@use_protocols("chat")
def test_a_response_format_and_an_output_limit_apply_to_the_answer(sdk, simulator):
    simulator.script("Oslo, I think.", '{"city": "Oslo"}', "word " * 100)

    structured = sdk.ask(model=MODEL, stream=True, user="ada", **sdk.schema_options)
    limited = sdk.ask(model=MODEL, max_tokens=3)

    assert json.loads(structured.text) == {"city": "Oslo"}
    assert (limited.text, limited.finish) == ("word word word", "length")
    assert Task.objects.filter(user="ada").count() == 1


@use_protocols("chat")
def test_a_failure_and_a_pending_approval_are_errors_that_name_the_task(sdk, simulator, agent):
    agent.approval = {"require": ["memory.search"]}
    agent.save()
    for step, status, task_status in [(SEARCH, 409, "waiting_approval"), (Fail("invalid_request"), 502, "failed")]:
        simulator.script(step)

        with pytest.raises(API_ERRORS) as raised:
            sdk.ask(model=MODEL)

        headers = raised.value.response.headers
        assert (raised.value.status_code, headers["x-should-retry"]) == (status, "false")
        assert Task.objects.get(pk=headers["x-kernova-task-id"]).status == task_status


@use_protocols("chat")
def test_a_retry_does_not_run_the_task_again(sdk, http):
    def post(text, headers):
        return http.post(sdk.path, json=build_body(sdk, text, model=MODEL), headers=headers).status_code

    retry = {"X-Stainless-Retry-Count": "1"}

    assert [post("Pay.", {}), post("Pay.", retry), post("Never arrived.", retry)] == [200, 409, 200]
    assert [post("Ship.", {"Idempotency-Key": "k"} | headers) for headers in ({}, retry)] == [200, 200]
    assert Task.objects.count() == 3


def test_a_clients_tools_are_refused(sdk):
    with pytest.raises(API_ERRORS, match="tools: Not supported"):
        sdk.ask(model=MODEL, tools=[sdk.weather_tool])
    assert not Task.objects.exists()
