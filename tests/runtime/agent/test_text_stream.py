"""What a run writes to its text listener."""

import threading
from dataclasses import replace

import pytest

from runtime.agent.loop import run_agent
from runtime.agent.outcomes import Interrupted, Paused
from runtime.simulator import BrokenStream, Call, Say
from runtime.tools.base import Effect
from tests.runtime.agent.harness import TaskHarness
from tests.runtime.model_calls import ONE_PER_API
from tests.runtime.streaming import RecordingListener

GET_CALL = Call("product_get", {"id": 7})
ANSWER = "Product 7 costs twelve dollars."


@pytest.fixture
def listener():
    return RecordingListener()


def run_task(task, listener, **resources):
    return run_agent(task.assignment, replace(task.build_resources(), text_listener=listener, **resources))


@pytest.mark.parametrize("model", ONE_PER_API)
def test_round_text_stays_until_the_next_text(router, simulator, listener, model):
    texts_during_calls = []
    task = TaskHarness(router, model=model).add_tool("product.get", lambda _: texts_during_calls.append(listener.text))
    simulator.script(Say("Let me check.", [GET_CALL]), Call("product_get", {"id": 8}), ANSWER)

    assert run_task(task, listener).answer == listener.text == ANSWER
    assert texts_during_calls == ["Let me check."] * 2
    assert listener.discarded_texts == ["Let me check."]
    assert len(listener.chunks) > 3


def test_synthesis_replaces_the_draft(router, simulator, listener):
    task = TaskHarness(router, policy={"efficiency": {"synthesis": "always"}}, synthesize=True).add_tool("product.get")
    simulator.script(GET_CALL, "Draft.", ANSWER)
    assert run_task(task, listener).answer == listener.text == ANSWER
    assert listener.discarded_texts == ["Draft."]


def test_draft_is_restored_after_a_broken_synthesis(router, simulator, listener):
    policy = {"synthesis": {"model": "kimi-k3", "use_tier_fallbacks": False}}
    task = TaskHarness(router, policy=policy, synthesize=True).add_tool("product.get")
    simulator.script(GET_CALL, "Draft.", BrokenStream("content_filter"))
    assert run_task(task, listener).answer == listener.text == "Draft."
    assert listener.discarded_texts == ["Draft.", "This is a"]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_broken_stream_runs_no_tool_call(router, simulator, listener, model):
    task = TaskHarness(router, model=model).add_tool("product.get")
    # Every event of the call arrives. On Chat Completions, the finish reason is the third event from the end.
    simulator.script(BrokenStream("close", -3 if model.startswith("grok") else -1, reply=Say(calls=[GET_CALL])), ANSWER)
    assert run_task(task, listener).answer == listener.text == ANSWER
    assert task.executed_calls == []


def test_tool_call_written_as_text_is_reset_at_once(router, simulator, listener):
    text_call, texts_at_requests = '{"name": "product_get", "arguments": {"id": 7}}', []
    steps = iter([text_call, ANSWER])
    simulator.responder = lambda _: texts_at_requests.append(listener.text) or next(steps)
    run_task(TaskHarness(router).add_tool("product.get"), listener)
    assert (texts_at_requests, listener.discarded_texts, listener.text) == (["", ""], [text_call], ANSWER)


def test_resumed_run_replaces_the_text_of_the_paused_one(router, simulator, listener):
    task = TaskHarness(router).add_tool("order.refund", effect=Effect.WRITE).set_rules(require=("order.*",))
    simulator.script(Say("I will refund it.", [Call("order_refund", {"id": 7})]), ANSWER)
    assert isinstance(run_task(task, listener), Paused)
    assert listener.text == "I will refund it."
    assert run_task(task.decide_approvals("approved"), listener).answer == listener.text == ANSWER

    new_listener = RecordingListener()
    assert run_task(task, new_listener).answer == new_listener.text == ANSWER


def test_failed_run_leaves_its_partial_answer(router, simulator, listener):
    task = TaskHarness(router, policy={"max_rounds": 1}).add_tool("product.get")
    simulator.script(Say("Let me check.", [GET_CALL]))
    assert run_task(task, listener).partial_answer == listener.text != "Let me check."


def test_unstreamed_reply_is_written_in_one_piece(router, simulator, listener):
    simulator.script(ANSWER)
    run_task(TaskHarness(router), listener, should_stream=lambda _: False)
    assert (listener.chunks, simulator.requests[0].body.get("stream")) == ([ANSWER], None)


def test_cancelled_run_is_interrupted_and_can_resume(router, simulator, listener):
    task, cancellation = TaskHarness(router), threading.Event()
    listener.write_text = lambda _: cancellation.set()
    simulator.script(BrokenStream("stall"), ANSWER)
    with pytest.raises(Interrupted):
        run_task(task, listener, cancellation=cancellation)
    assert task.ledger.spent > 0
    assert task.ledger.budget_limit.reserved == 0
    assert task.run().answer == ANSWER
