import threading

import pytest

from runtime.agent.journal import ToolCallStatus, WriteIntentRecorded
from runtime.agent.outcomes import Completed, Interrupted, Paused
from runtime.simulator import Call, calls
from runtime.tools.approvals import Verdict
from runtime.tools.base import Effect, OutcomeUnknown, ToolError
from tests.runtime.agent.harness import TaskHarness, get_sent_results
from tests.waiting import wait_until

DELETE, SEND = Call("product_delete", {"id": 7}), Call("mail_send", {"id": 1})
WAITING, DONE = Paused("approval"), Completed("Done.")


@pytest.fixture
def task(router):
    return TaskHarness(router).add_tool("product.delete", effect=Effect.DESTRUCTIVE)


def test_a_destructive_call_waits_and_runs_once_when_approved(task, simulator):
    simulator.script(DELETE, "Done.")
    assert task.run() == task.run() == WAITING
    [request] = task.approval_requests.values()
    assert (request.tool, request.arguments, request.in_doubt, task.executed_calls) == (
        "product.delete",
        '{"id":7}',
        False,
        [],
    )
    assert task.decide_approvals("approved").run() == task.run() == DONE
    assert (len(task.executed_calls), len(simulator.requests)) == (1, 2)


def test_pause_carries_the_keys_of_the_pending_approvals(task, simulator):
    simulator.script(Call("product_get"), calls(DELETE, Call("product_get"), Call("product_delete", {"id": 8})))
    assert task.add_tool("product.get").run().awaited == task.approval_requests.keys() == {"2.0.0", "2.2.0"}

    task.verdicts["2.2.0"] = Verdict("approved")

    assert task.run().awaited == {"2.0.0"}


def test_an_approval_does_not_cover_the_same_call_made_again(task, simulator):
    simulator.script(DELETE, DELETE)
    task.run()
    assert task.decide_approvals("approved").run() == WAITING
    assert (len(task.executed_calls), len(task.approval_requests)) == (1, 2)


def test_the_model_sees_why_a_call_was_denied(task, simulator):
    simulator.script(DELETE, "Done.")
    task.run()
    assert task.decide_approvals("denied", "It is still on sale.").run() == DONE
    assert not task.executed_calls
    assert "It is still on sale." in get_sent_results(simulator)[0]


def test_a_pending_approval_still_applies_after_its_rule_is_removed(task, simulator):
    simulator.script(DELETE, "Done.")
    task.run()
    assert task.set_rules(skip=("*",)).run() == WAITING
    assert task.decide_approvals("denied").run() == DONE
    assert not task.executed_calls


def test_policy_is_checked_again_after_an_approval(task, simulator):
    simulator.script(DELETE, "Done.")
    task.run()
    assert task.decide_approvals("approved").set_rules(deny=("product.*",)).run() == DONE
    assert (task.executed_calls, task.statuses) == ([], [ToolCallStatus.REFUSED])
    assert simulator.requests[0].body["tools"] == simulator.requests[1].body["tools"]


def test_no_approval_is_requested_for_an_invalid_call_or_one_in_the_skip_list(task, simulator):
    simulator.script(Call("product_delete", {"id": "x"}), "Done.")
    assert task.run() == DONE
    skipping = (
        TaskHarness(task.router).add_tool("product.delete", effect=Effect.DESTRUCTIVE).set_rules(skip=("product.*",))
    )
    simulator.script(DELETE, "Done.")
    assert (skipping.run(), len(skipping.executed_calls), task.approval_requests, skipping.approval_requests) == (
        DONE,
        1,
        {},
        {},
    )


def test_approvals_of_a_round_are_requested_together_and_the_calls_run_in_order(task, simulator):
    task.add_tool("read")
    later_calls = [Call("product_delete", {"id": 8}), Call("read", {"id": 2})]
    simulator.script(calls(Call("read", {"id": 1}), DELETE, *later_calls), "Done.")
    assert task.run() == WAITING
    first_key, _ = task.approval_requests
    first_verdict = task.decide_approvals("approved").verdicts.pop(first_key)
    assert task.run() == WAITING
    assert task.executed_calls == [("read", {"id": 1})]
    task.verdicts[first_key] = first_verdict
    assert task.run() == DONE
    assert [arguments["id"] for _, arguments in task.executed_calls] == [1, 7, 8, 2]


def interrupt_task_during_write(router, simulator, *later_steps, result="sent"):
    task = TaskHarness(router)

    def send(arguments):
        if len(task.executed_calls) == 1:
            task.journal.capacity = len(task.journal.stored_entries)
        elif isinstance(result, Exception):
            raise result
        return "sent"

    simulator.script(SEND, *later_steps)
    with pytest.raises(Interrupted):
        task.add_tool("mail.send", send, Effect.WRITE).run()
    assert isinstance(task.journal.stored_entries[-1], WriteIntentRecorded)
    del task.journal.capacity
    return task


def test_an_interrupted_write_is_resent_only_after_approval(router, simulator):
    task = interrupt_task_during_write(router, simulator, "Done.")
    assert task.run() == WAITING
    assert [request.in_doubt for request in task.approval_requests.values()] == [True]
    assert len(task.executed_calls) == 1
    assert task.decide_approvals("approved").run() == DONE
    assert len(task.executed_calls) == 2


def test_the_approval_that_sent_an_interrupted_write_does_not_send_it_again(task, simulator):
    simulator.script(DELETE)
    task.run()
    task.journal.capacity = len(task.journal.stored_entries) + 1
    with pytest.raises(Interrupted):
        task.decide_approvals("approved").run()
    del task.journal.capacity
    assert (task.run(), len(task.executed_calls), len(task.approval_requests)) == (WAITING, 1, 2)


def test_a_model_cannot_bypass_a_denied_resend_by_calling_again(router, simulator):
    task = interrupt_task_during_write(router, simulator, SEND)
    task.run()
    assert task.decide_approvals("denied").run() == WAITING
    assert "may already have happened" in get_sent_results(simulator)[0]
    assert len(task.executed_calls) == 1


def test_a_failed_resend_leaves_the_first_outcome_unknown(router, simulator):
    task = interrupt_task_during_write(router, simulator, SEND, result=ToolError("Busy."))
    task.run()
    assert (task.decide_approvals("approved").run(), len(task.executed_calls)) == (WAITING, 2)


def test_an_unknown_outcome_persists_when_the_tool_is_removed_and_restored(router, simulator):
    task = interrupt_task_during_write(router, simulator, Call("wait"), SEND)
    mail = task.tools.pop()
    assert task.add_tool("wait", effect=Effect.DESTRUCTIVE).run() == WAITING
    assert "may have taken effect" in get_sent_results(simulator)[0]
    task.tools.append(mail)
    assert task.decide_approvals("denied").run() == WAITING
    assert len(task.executed_calls) == 1


@pytest.mark.parametrize("failure", [OutcomeUnknown("The line went dead."), ConnectionError(), "hang"])
def test_after_an_unknown_outcome_a_write_with_other_arguments_needs_approval(router, simulator, failure):
    release = threading.Event()
    result = (lambda _: release.wait(10)) if failure == "hang" else failure
    task = TaskHarness(router).add_tool("mail.send", result, Effect.WRITE, timeout_seconds=0.01)
    simulator.script(SEND, Call("mail_send", {"id": 2}))
    assert task.run() == WAITING
    release.set()
    wait_until(lambda: task.executed_calls)
    assert (task.statuses, len(task.executed_calls)) == ([ToolCallStatus.UNKNOWN], 1)
    assert "may or may not have happened" in get_sent_results(simulator)[0]


def test_another_writes_success_does_not_clear_an_unknown_outcome(router, simulator):
    task = TaskHarness(router).add_tool("mail.send", lambda arguments: 1 / (arguments["id"] - 1), Effect.WRITE)
    simulator.script(SEND, Call("mail_send", {"id": 2}), Call("mail_send", {"id": 3}), SEND)
    task.run()
    assert task.decide_approvals("approved").run() == WAITING
    assert [arguments["id"] for _, arguments in task.executed_calls] == [1, 2, 3]


def test_a_write_that_failed_with_a_tool_error_can_be_retried(router, simulator):
    task = TaskHarness(router).add_tool("mail.send", ToolError("Busy."), Effect.WRITE)
    simulator.script(SEND, SEND, "Done.")
    assert (task.run(), len(task.executed_calls)) == (DONE, 2)
