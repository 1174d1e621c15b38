"""A failed task continues from its journal with new limits, and repeats no write."""

import json
import math
from dataclasses import replace

import pytest

from runtime.agent.outcomes import Completed, Interrupted, Paused
from runtime.agent.retry import retry_agent
from runtime.agent.spending import spent
from runtime.policy import RoutingPolicy
from runtime.simulator import Call, Fail, Say
from runtime.tools.approvals import Verdict
from runtime.tools.base import Effect, Tool
from tests.runtime.agent.harness import ID_SCHEMA, TaskHarness, get_sent_results, restrict_providers
from tests.runtime.agent.test_defective_replies import ONLY_REASONING
from tests.runtime.model_calls import generate_prose

MODEL = "claude-sonnet-5"
WRITE, READ = Call("order_refund", {"id": 1}), Call("order_get", {"id": 1})
ANSWER = '{"total":5}'
OUTPUT_SCHEMA = {"type": "object", "required": ["total"]}


def create_task(router, **options):
    task = TaskHarness(restrict_providers(router, "anthropic"), model=MODEL, **options)
    return task.add_tool("order.refund", "Refunded.", Effect.WRITE).add_tool("order.get", "Open.")


def retry_task(task, **policy):
    return retry_agent(task.build_resources(), RoutingPolicy.parse(policy) if policy else None)


@pytest.mark.parametrize(
    ("code", "options", "steps"),
    [
        ("round_limit", {"policy": {"max_rounds": 2}}, [READ]),
        ("repeated_calls", {}, [READ] * 6),
        ("invalid_tool_calls", {}, [Call("order_get", {"id": str(index) + "x"}) for index in range(6)]),
        ("incomplete_output", {}, [Say("")] * 3),
        ("invalid_output", {"output_schema": OUTPUT_SCHEMA}, ["{}"] * 3),
        ("budget_exceeded", {"policy": {"max_task_cost_cents": 3}}, [generate_prose("mugs", 2_000)]),
        (
            "provider_error",
            {"policy": {"loop": {"model": MODEL, "use_tier_fallbacks": False}}},
            [Fail("content_filter")],
        ),
    ],
)
def test_a_retry_gets_new_limits_and_keeps_the_write(router, simulator, code, options, steps):
    task = create_task(router, **options)
    simulator.script(WRITE, *steps)
    assert task.run().code == code
    task.executed_calls.clear()
    simulator.script(READ, ANSWER)

    assert retry_task(task) == Completed(ANSWER)

    assert task.executed_calls == [("order.get", {"id": 1})]
    assert "Refunded." in get_sent_results(simulator)[0]
    assert spent(task.journal) == simulator.bill
    assert task.run() == Completed(ANSWER)


def test_the_new_limits_hold_too(router, simulator):
    task = create_task(router, policy={"max_rounds": 2})
    simulator.responder = lambda conversation: Call("order_get", {"id": len(conversation.turns)})

    outcomes = [task.run(), retry_task(task), task.run(), retry_task(task, max_rounds=3)]

    assert ({outcome.code for outcome in outcomes}, len(simulator.requests)) == ({"round_limit"}, 7)


def test_a_model_that_repeats_the_last_write_is_refused(router, simulator):
    task = create_task(router, policy={"max_rounds": 1})
    simulator.script(WRITE, WRITE, "Done.")
    task.run()

    assert (retry_task(task, max_rounds=5), len(task.executed_calls)) == (Completed("Done."), 1)


def test_a_new_policy_changes_models_and_limits_but_not_how_the_history_is_rendered(router, simulator):
    task = TaskHarness(router, generate_prose("mugs", 200), policy={"efficiency": {"context_tokens": 1_000}})
    task.add_tool("order.get", result := generate_prose("order", 40))
    simulator.script(READ, "Done.")
    assert task.run().code == "context_budget_exceeded"

    assert retry_task(task, loop={"model": MODEL}, efficiency={"result_tokens": 100}) == Completed("Done.")

    assert simulator.requests[-1].model == MODEL
    assert result in get_sent_results(simulator)[0]


def test_a_retry_asks_again_after_a_reply_of_only_reasoning(router, simulator):
    task = TaskHarness(router, policy={"loop": {"model": "kimi-k3", "max_output_tokens": 900}})
    simulator.script(ONLY_REASONING, "Done.")

    assert (task.run().code, retry_task(task)) == ("incomplete_output", Completed("Done."))


def test_a_retry_synthesises_again_instead_of_returning_the_short_answer(router, simulator):
    task = create_task(router, policy={"max_rounds": 1, "efficiency": {"synthesis": "always"}}, synthesize=True)
    simulator.script(READ, "In part.", "Draft.", "Whole.")

    assert (task.run().partial_answer, retry_task(task)) == ("In part.", Completed("Whole."))


def test_an_interrupted_write_needs_approval_and_keeps_its_call_key(router, simulator):
    task, call_keys = TaskHarness(router), []
    task.tools.append(
        Tool("order.refund", "", ID_SCHEMA, lambda _, context: call_keys.append(context.call_key), Effect.WRITE)
    )
    simulator.script(WRITE, "Done.")
    # The start, two charges, the reply and the intent fit.
    task.journal.capacity = 5
    with pytest.raises(Interrupted):
        task.run()
    task.journal.capacity, task.context = math.inf, replace(task.context, task_id="task-2")

    assert (retry_task(task), call_keys) == (Paused("approval"), ["task-1.1.0"])
    assert [request.in_doubt for request in task.approval_requests.values()] == [True]
    assert (task.decide_approvals("approved").run(), call_keys) == (Completed("Done."), ["task-1.1.0"] * 2)


def test_an_edit_is_kept_but_must_be_approved_again(router, simulator):
    task = create_task(router).set_rules(require=("order.refund",))
    simulator.script(WRITE)
    task.run()
    task.verdicts = dict.fromkeys(task.approval_requests, Verdict("approved", arguments={"id": 2}))
    task.journal.capacity = len(task.journal.entries()) + 1
    with pytest.raises(Interrupted):
        task.run()
    task.journal.capacity, task.verdicts, task.approval_requests = math.inf, {}, {}

    assert (retry_task(task), task.executed_calls) == (Paused("approval"), [])
    assert [json.loads(request.arguments) for request in task.approval_requests.values()] == [{"id": 2}]


def test_an_empty_or_completed_journal_is_not_retried(router, simulator):
    task = create_task(router)
    with pytest.raises(ValueError, match="no task"):
        retry_task(task)
    simulator.script("Done.")
    task.run()
    with pytest.raises(ValueError, match="completed"):
        retry_task(task)
