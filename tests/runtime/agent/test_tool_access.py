"""Which tools are offered and may run, on every path by which a model can reach one."""

import re

import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Paused
from runtime.simulator import Call
from runtime.tools.base import Effect
from runtime.tools.executor import ToolExecutor
from tests.runtime.agent.harness import TaskHarness, get_sent_results

READER, FINDER, CALLER = "kernel_read_task_evidence", "kernel_find_task_tools", "kernel_call_task_tool"
SCRIPT = "kernel_run_script"


def build_delegated_call(name, **arguments):
    return Call(CALLER, {"name": name, "arguments": arguments})


def get_offered_names(simulator):
    return list(simulator.requests[0].conversation.tools)


def get_listed_signatures(simulator):
    return re.findall(r"^[\w.]+\(.*", simulator.requests[0].conversation.last_user_text, re.MULTILINE)


@pytest.mark.parametrize(
    "call",
    [
        Call("payroll_get"),
        Call("payroll.get"),
        build_delegated_call("payroll.get"),
        build_delegated_call("payroll_get"),
    ],
)
@pytest.mark.parametrize("rules", [{"deny": ("payroll.*",)}, {"deny": ("get_pay",)}, {"allow": ("filler.*",)}])
def test_a_forbidden_tool_is_not_listed_found_or_run(router, simulator, call, rules):
    task = (
        TaskHarness(router, "Use payroll.get")
        .add_filler_tools(41)
        .add_tool("payroll.get", unprefixed_name="get_pay")
        .set_rules(**rules)
    )
    simulator.script(Call(FINDER, {"query": "payroll.get"}), call, "Done.")
    task.run()
    assert (task.executed_calls, task.statuses) == ([], [ToolCallStatus.OK, ToolCallStatus.REFUSED])
    assert "payroll" not in str(
        [get_offered_names(simulator), get_listed_signatures(simulator), get_sent_results(simulator)[0]]
    )


def test_an_empty_allow_list_offers_and_runs_nothing(router, simulator):
    task = TaskHarness(router).add_tool("read").set_rules(allow=())
    simulator.script(Call("read"), "Done.")
    task.run()
    assert (get_offered_names(simulator), task.executed_calls) == ([], [])


@pytest.mark.parametrize(("allow", "runs"), [(None, False), (("*",), False), (("http-fetch",), True)])
def test_an_opt_in_tool_needs_its_exact_name_in_the_allow_list(router, simulator, allow, runs):
    task = TaskHarness(router).add_tool("http-fetch", opt_in=True).set_rules(allow=allow)
    simulator.script(Call("http-fetch"), "Done.")
    task.run()
    assert ("http-fetch" in get_offered_names(simulator), bool(task.executed_calls)) == (runs, runs)


def test_denied_kernel_tools_are_neither_offered_nor_run_and_every_schema_is_sent(router, simulator):
    task = TaskHarness(router).add_filler_tools(41).set_rules(deny=("kernel.*",))
    through_kernel = Call("kernel.call_task_tool", {"name": "filler.tool01"})
    simulator.script(Call("kernel.read_task_evidence", {"id": "e1"}), through_kernel, "Done.")
    task.run()
    assert get_offered_names(simulator) == [f"filler_tool{number:02}" for number in range(41)]
    assert (task.executed_calls, task.statuses) == ([], [ToolCallStatus.REFUSED] * 2)


def test_a_delegated_call_needs_approval_but_a_search_does_not(router, simulator):
    task = TaskHarness(router).add_filler_tools(41).set_rules(require=("*",))
    simulator.script(Call(FINDER, {"query": "filler"}), build_delegated_call("filler.tool40", id=3), "Done.")
    assert task.run() == Paused("approval")
    assert [(request.tool, request.arguments) for request in task.approval_requests.values()] == [
        ("filler.tool40", '{"id":3}')
    ]
    assert task.decide_approvals("approved").run() == Completed("Done.")
    assert task.executed_calls == [("filler.tool40", {"id": 3})]


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "filler.tool01", "arguments": {"id": "x"}},
        '{"name": "filler.tool01", "id": 3}',
        {"name": "filler.tool01", "arguments": "id=1"},
        {"name": "kernel.call_task_tool", "arguments": {"name": "filler.tool01"}},
        {},
    ],
)
def test_a_malformed_delegation_runs_nothing(router, simulator, arguments):
    task = TaskHarness(router).add_filler_tools(41)
    simulator.script(Call(CALLER, arguments), "Done.")
    task.run()
    assert not task.executed_calls
    assert get_sent_results(simulator)[0].startswith("Error: ")


def test_a_later_tool_cannot_take_the_name_of_an_earlier_or_a_kernel_tool(router):
    task = (
        TaskHarness(router).add_tool("read").add_tool("read", effect=Effect.WRITE).add_tool("kernel.read_task_evidence")
    )
    assert ToolExecutor(task.tools).get_permitted_tools() == task.tools[:1]


@pytest.mark.parametrize(("count", "schemas"), [(40, "focused"), (41, "all")])
def test_up_to_forty_tools_or_on_request_every_schema_is_offered_in_order(router, simulator, count, schemas):
    task = TaskHarness(router, policy={"efficiency": {"tool_schemas": schemas}}).add_filler_tools(count)
    task.tools.reverse()
    task.run()
    assert get_offered_names(simulator) == [*(f"filler_tool{number:02}" for number in range(count)), READER, SCRIPT]
    assert not get_listed_signatures(simulator)


def test_of_forty_one_tools_the_best_24_are_listed(router, simulator):
    TaskHarness(router, "Refund the invoice").add_filler_tools(40).add_tool(
        "zeta.pay", description="Refunds an invoice."
    ).run()
    assert get_offered_names(simulator) == [CALLER, FINDER, READER, "kernel_run_script"]
    assert len(get_listed_signatures(simulator)) == 24
    assert "zeta.pay" in get_listed_signatures(simulator)[0]


def test_tools_that_the_goal_names_are_listed_in_addition_to_the_24(router, simulator):
    names = [f"filler.tool{number}" for number in range(30, 60)]
    TaskHarness(router, f"Run {', '.join(names)}.").add_filler_tools(60).run()
    assert sorted(line.partition("(")[0] for line in get_listed_signatures(simulator)) == names


def test_an_unlisted_tool_is_found_and_called_while_the_schemas_stay_fixed(router, simulator):
    task = TaskHarness(router).add_filler_tools(50).add_tool("zeta.pay", "refunded", description="Refunds an invoice.")
    simulator.script(Call(FINDER, {"query": "refund"}), build_delegated_call("zeta.pay", id=4), "Done.")
    task.run()
    assert "zeta.pay" not in str(get_listed_signatures(simulator))
    assert "zeta.pay(" in get_sent_results(simulator)[0]
    assert task.executed_calls == [("zeta.pay", {"id": 4})]
    assert len({str(request.body["tools"]) for request in simulator.requests}) == 1
