"""`adaptive` synthesis returns the draft of a look-up that one read answered."""

import pytest

from runtime.agent.outcomes import Completed
from runtime.simulator import Call, calls
from runtime.tools.base import Effect, ToolError
from tests.runtime.agent.harness import DEFAULT_LOOP_MODEL, TaskHarness, get_requested_models
from tests.runtime.model_calls import generate_prose

GET = Call("product_get", {"id": 7})


def build_lookup_task(router, result="price 12", effect=Effect.READ, **settings):
    return TaskHarness(router, synthesize=True, **settings).add_tool("product.get", result, effect)


@pytest.mark.parametrize("steps", [[GET], [Call("kernel_find_task_tools", {"query": "product"}), GET]])
def test_one_read_returns_the_draft(router, simulator, steps):
    task = build_lookup_task(router).add_filler_tools(60)
    simulator.script(*steps, "It costs 12.")
    assert task.run() == task.run() == Completed("It costs 12.")
    assert get_requested_models(simulator) == [DEFAULT_LOOP_MODEL] * (len(steps) + 1)
    assert "synthesis_skipped" in dict(task.journal.events)


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": {"efficiency": {"synthesis": "always"}}},
        {"policy": {"synthesis": {"model": "kimi-k3"}}},
        {"policy": {"synthesis": {"fallbacks": ["kimi-k3"]}}},
        {"result": ToolError("No such product.")},
        {"result": generate_prose("mugs", 900)},
        {"effect": Effect.WRITE},
        {"attachment": "A webhook's body."},
        {"goal": "Give me a report on product 7"},
        {"goal": "Draft an email about product 7"},
        {"goal": "Look up product 7 and archive it"},
    ],
    ids=lambda settings: str(settings)[:60],
)
def test_anything_but_a_successful_whole_lookup_keeps_synthesis(router, simulator, settings):
    simulator.script(GET, "Draft.", "Final.")
    assert build_lookup_task(router, **settings).run() == Completed("Final.")


@pytest.mark.parametrize(
    "steps",
    [
        [GET, "Draft. " * 100],
        [calls(GET, Call("product_get", {"id": 8})), "Draft."],
        [Call("kernel_run_script", {"code": "await product_get(id=7)"}), "Draft."],
        [Call("kernel_run_script", {"code": "6 * 2"}), "Draft."],
    ],
    ids=["long draft", "two reads", "script with a read", "script without calls"],
)
def test_a_long_draft_several_reads_or_a_script_keep_synthesis(router, simulator, steps):
    task = build_lookup_task(router, policy={"efficiency": {"scripts": "always"}})
    simulator.script(*steps, "Final.")
    assert task.run() == Completed("Final.")
    assert set(task.statuses) == {"ok"}


def test_a_read_that_needed_approval_keeps_synthesis(router, simulator):
    task = build_lookup_task(router).set_rules(require=("*",))
    simulator.script(GET, "Draft.", "Final.")
    task.run()
    assert task.decide_approvals("approved").run() == Completed("Final.")
