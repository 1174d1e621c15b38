import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Paused
from runtime.simulator import Call, calls
from runtime.tools.base import Effect, ToolError
from tests.runtime.agent.harness import TaskHarness, get_sent_results

GET = Call("product_get", {"id": 7})
REFRESH = Call("product_get", {"id": 7, "force_refresh": True})


def build_task(router, **settings):
    task = TaskHarness(router, **settings)
    return task.add_tool("product.get", lambda _: f"version {len(task.executed_calls)}", reusable=True, local=True)


def get_reuse_flags(task):
    return [result.reused for result in task.results if result.tool == "product.get"]


@pytest.mark.parametrize(("seconds", "is_reused"), [(59.9, True), (60, False)])
def test_a_reusable_read_is_cached_for_sixty_seconds(router, simulator, clock, seconds, is_reused):
    def respond(conversation):
        clock.advance(seconds)
        return GET if len(conversation.results) < 2 else "Done."

    task, simulator.responder = build_task(router), respond
    task.run()
    assert get_reuse_flags(task) == [False, is_reused]
    assert (get_sent_results(simulator)[0] == get_sent_results(simulator)[1]) is is_reused
    assert [metrics["reused_reads"] for metrics in task.metrics] == [0, 0, is_reused]


def test_other_arguments_and_other_tasks_miss_the_cache(router, simulator):
    for task in (build_task(router), build_task(router)):
        simulator.script(GET, Call("product_get", {"id": 8}), "Done.")
        task.run()
        assert len(task.executed_calls) == 2


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(("effect", "result"), [(Effect.WRITE, "ok"), (Effect.WRITE, ToolError()), (Effect.READ, "ok")])
def test_writes_and_non_reusable_reads_clear_the_cache(router, simulator, effect, result, local):
    task = build_task(router).add_tool("other", result, effect, local=local)
    simulator.script(calls(GET, Call("other"), GET), "Done.")
    task.run()
    assert get_reuse_flags(task) == [False, False]


def test_force_refresh_is_offered_bypasses_the_cache_and_never_reaches_the_tool(router, simulator):
    task = build_task(router)
    simulator.script(GET, REFRESH, GET, "Done.")
    task.run()
    assert [result.text for result in task.results] == ["version 1", "version 2", "version 2"]
    assert task.executed_calls == [("product.get", {"id": 7})] * 2
    assert "force_refresh" in str(simulator.requests[0].body["tools"])


def test_a_failure_is_not_cached_and_evicts_the_previous_result(router, simulator):
    task = TaskHarness(router)
    task.add_tool("product.get", lambda _: b"" if len(task.executed_calls) == 2 else "ok", reusable=True)
    simulator.script(GET, REFRESH, GET, "Done.")
    task.run()
    assert (task.statuses, len(task.executed_calls)) == (
        [ToolCallStatus.OK, ToolCallStatus.ERROR, ToolCallStatus.OK],
        3,
    )


def test_a_live_read_is_never_reused_and_the_policy_can_switch_reuse_off(router, simulator):
    for task in (
        TaskHarness(router).add_tool("product.get"),
        build_task(router, policy={"efficiency": {"reuse_reads": False}}),
    ):
        simulator.script(GET, GET, "Done.")
        task.run()
        assert len(task.executed_calls) == 2


@pytest.mark.parametrize("rule", ["deny", "require"])
def test_a_rule_added_after_the_first_read_applies_to_the_second(router, simulator, rule):
    task = build_task(router)

    def respond(conversation):
        if conversation.results:
            task.set_rules(**{rule: ("product.*",)})
        return GET if len(conversation.results) < 2 else "Done."

    simulator.responder = respond
    outcome = task.run()
    assert (outcome == Paused("approval")) is (rule == "require")
    assert task.statuses == [ToolCallStatus.OK, ToolCallStatus.REFUSED][: 2 if rule == "deny" else 1]
