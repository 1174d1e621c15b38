import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Paused
from runtime.simulator import Call, calls
from runtime.tools.base import Effect
from runtime.tools.client import MemoryToolClient, build_client_tool
from tests.runtime.agent.harness import ID_SCHEMA, TaskHarness, get_sent_results

WAITING, DONE = Paused("tool_results"), Completed("Done.")
GET, REFUND = Call("get_order", {"id": 1}), Call("refund", {"id": 1})


def create_task(router, **options):
    task = TaskHarness(router, **options)
    task.tools += [
        build_client_tool("get_order", "Gets an order.", ID_SCHEMA, Effect.READ),
        build_client_tool("refund", "Refunds an order.", ID_SCHEMA, Effect.WRITE),
    ]
    return task


def submit_results(task, content="ok", **options):
    for call in task.tool_client.pending_calls:
        task.tool_client.submit_result(call.id, content, **options)
    return task


def list_pending(task):
    return [(call.name, call.arguments["id"]) for call in task.tool_client.pending_calls]


@pytest.mark.parametrize("model", ["claude-sonnet-5", "gpt-5.6-luna", "kimi-k3"])
def test_the_calls_of_one_reply_wait_together_and_take_their_first_result(router, simulator, model):
    simulator.script(calls(GET, REFUND), "Done.")
    task = create_task(router, model=model)
    assert task.run() == task.run() == WAITING
    assert task.run().awaited == {"task-1.1.0", "task-1.1.1"}
    task.tool_client.submit_result("task-1.1.1", "Declined.", is_error=True)
    task.tool_client.submit_result("task-1.1.1", "Refunded.")
    assert (task.run(), list_pending(task)) == (WAITING, [("get_order", 1)])
    assert submit_results(task, {"total": 5}).run() == DONE
    order, refund = get_sent_results(simulator)
    assert '<untrusted>\n{"total":5}' in order
    assert "Declined." in refund
    assert (task.statuses, len(simulator.requests)) == ([ToolCallStatus.ERROR, ToolCallStatus.OK], 2)


def test_a_later_call_of_another_tool_waits_for_the_client(router, simulator):
    simulator.script(calls(REFUND, Call("mail_send", {"id": 1})), "Done.")
    task = create_task(router).add_tool("mail.send", effect=Effect.WRITE)
    assert (task.run(), task.executed_calls) == (WAITING, [])
    assert (submit_results(task).run(), len(task.executed_calls)) == (DONE, 1)


def test_a_write_that_one_reply_repeats_goes_to_the_client_once(router, simulator):
    simulator.script(calls(REFUND, REFUND), "Done.")
    task = create_task(router)
    assert (task.run(), list_pending(task)) == (WAITING, [("refund", 1)])
    assert (submit_results(task).run(), task.statuses) == (DONE, [ToolCallStatus.OK, ToolCallStatus.REPEATED])


def test_denied_and_invalid_calls_never_reach_the_client(router, simulator):
    simulator.script(calls(Call("get_order", {"id": "one"}), REFUND), "Done.")
    task = create_task(router).set_rules(deny=("refund",))
    assert (task.run(), task.statuses, list_pending(task)) == (DONE, [ToolCallStatus.REFUSED] * 2, [])


def test_a_call_reaches_the_client_only_once_approved(router, simulator):
    simulator.script(calls(GET, REFUND), "Done.")
    task = create_task(router).set_rules(require=("refund",))
    assert (task.run(), list_pending(task)) == (WAITING, [("get_order", 1)])
    assert (submit_results(task).run(), list_pending(task)) == (Paused("approval"), [])
    assert (task.decide_approvals("approved").run(), list_pending(task)) == (WAITING, [("refund", 1)])
    assert (submit_results(task).run(), len(task.approval_requests)) == (DONE, 1)


def test_the_result_of_a_sent_write_counts_after_its_tool_is_denied(router, simulator):
    simulator.script(REFUND, "Done.")
    task = create_task(router)
    task.run()
    assert (submit_results(task).set_rules(deny=("refund",)).run(), task.statuses) == (DONE, [ToolCallStatus.OK])


def test_a_write_that_the_client_lost_is_sent_again_only_with_approval(router, simulator):
    simulator.script(REFUND, REFUND)
    task = create_task(router)
    task.run()
    task.tool_client = MemoryToolClient()
    assert (task.run(), task.statuses, list_pending(task)) == (Paused("approval"), [ToolCallStatus.UNKNOWN], [])


def test_a_script_pauses_at_client_calls(router, simulator):
    code = "orders = await asyncio.gather(get_order(id=1), get_order(id=2))\nawait refund(id=orders[1]['total'])"
    simulator.script(Call("kernel_run_script", {"code": code}), "Done.")
    task = create_task(router, policy={"efficiency": {"scripts": "always"}})
    assert (task.run(), list_pending(task)) == (WAITING, [("get_order", 1), ("get_order", 2)])
    assert (submit_results(task, {"total": 9}).run(), list_pending(task)) == (WAITING, [("refund", 9)])
    assert submit_results(task).run() == DONE


def test_client_tools_are_defined_natively_among_many_tools(router, simulator):
    simulator.script("Done.")
    create_task(router, goal="Refund order 1.").add_filler_tools(45).run()
    conversation = simulator.requests[0].conversation
    assert {"get_order", "refund", "kernel_find_task_tools"} <= set(conversation.tools)
    assert "Refunds an order." not in conversation.turns[0].text
