"""A script pauses, survives a crash at any point, and repeats no write."""

from collections import Counter
from dataclasses import replace

import pytest

from runtime.agent.journal import ScriptCallsAwaited, WriteIntentRecorded
from runtime.agent.outcomes import Completed, Paused
from runtime.simulator import Call, Say
from runtime.tools.base import Deferred, Effect
from tests.runtime.agent.harness import StoredJournal
from tests.runtime.agent.test_scripts import build_script_reply, build_task

# Its calls depend on the clock, on random numbers and on the order in which coroutines continue.
CODE = """
import random, time
order_log = []
async def settle(n):
    order = await order_get(id=n)
    order_log.append(n)
    await order_cancel(id=order["total"] + random.randrange(10**6) * 100)
    return n
await asyncio.gather(*[settle(n) for n in {3, 1, 2}])
await order_delete(id=int(time.time()))
order_log"""


def build_deleting_task(router):
    return build_task(router).add_tool("order.delete", effect=Effect.DESTRUCTIVE)


def run_approving_all(task, clock):
    while (outcome := task.run()) == Paused("approval"):
        clock.advance(2 * 86_400)
        task.decide_approvals("approved")
    return outcome


def test_script_resumed_at_any_entry_makes_exactly_the_remaining_calls(router, simulator, clock):
    simulator.script(build_script_reply(CODE), "Done.")
    original = build_deleting_task(router)
    assert run_approving_all(original, clock) == Completed("Done.")
    entries, last_body = original.journal.stored_entries, simulator.requests[-1].raw
    assert original.results[-1].text == "[3,1,2]\nWrites done: order.cancel (3), order.delete (1)"
    kinds = [entry.kind for entry in entries]
    for entry_count in range(kinds.index("awaited") + 1, len(kinds) - kinds[::-1].index("resolved")):
        task = build_deleting_task(router)
        task.journal = StoredJournal(entries[:entry_count])
        completed_count = len(task.results)
        simulator.script("Done.")

        assert run_approving_all(task, clock) == Completed("Done.")

        assert simulator.requests[-1].raw == last_body
        remaining_writes = [call for call in original.executed_calls[completed_count:] if call[0] != "order.get"]
        assert [call for call in task.executed_calls if call[0] != "order.get"] == remaining_writes
        assert len(task.executed_calls) == len(original.executed_calls) - completed_count
        is_interrupted_write = isinstance(entries[entry_count - 1], WriteIntentRecorded)
        assert Counter(request.in_doubt for request in task.approval_requests.values())[True] == is_interrupted_write


def test_gathered_approvals_are_requested_together_and_a_denial_raises(router, simulator):
    task = build_deleting_task(router)
    code = "await asyncio.gather(order_delete(id=1), order_delete(id=2))"
    simulator.script(Say(calls=[Call("kernel_run_script", {"code": code}), Call("order_delete", {"id": 3})]), "Done.")

    assert task.run().awaited == {"1.0.0.0", "1.0.1.0", "1.1.0"}
    assert task.decide_approvals("denied", "Keep them.").run() == Completed("Done.")

    assert task.executed_calls == []
    assert "RuntimeError: The call was not approved. Keep them." in task.results[-2].text


def test_script_waits_for_a_deferred_call(router, simulator):
    answers = []

    def get_answer(arguments):
        if not answers:
            raise Deferred
        return answers[0]

    task = build_task(router).add_tool("spawn", get_answer, Effect.WRITE, local=True, repeatable=True)
    simulator.script(
        build_script_reply("await order_cancel(id=1)\nsum(await asyncio.gather(spawn(), spawn()))"), "Done."
    )

    pause = task.run()
    answers.append(21)

    assert (pause.waits_for, pause.awaited) == ("children", {"task-1.1.0.1", "task-1.1.0.2"})
    assert task.run() == Completed("Done.")
    assert task.results[-1].text.startswith("42\n")
    assert task.executed_calls.count(("order.cancel", {"id": 1})) == 1


@pytest.fixture
def paused_task(router, simulator):
    task = build_deleting_task(router)
    code = "await order_cancel(id=1)\nawait order_delete(id=1)\nawait order_get(id=2)\n'Finished.'"
    simulator.script(build_script_reply(code), "Done.")
    assert task.run() == Paused("approval")
    return task.decide_approvals("approved")


def test_replay_does_not_need_a_tool_that_was_removed(paused_task):
    paused_task.tools = [tool for tool in paused_task.tools if tool.name != "order.cancel"]

    paused_task.run()

    assert paused_task.results[-1].text.startswith("Finished.\n")


def test_replay_that_differs_from_the_journal_stops_the_script(paused_task):
    entries = paused_task.journal.stored_entries
    index = entries.index(paused_task.get_entries(ScriptCallsAwaited)[0])
    entries[index] = replace(entries[index], calls=(replace(entries[index].calls[0], arguments='{"id":9}'),))

    paused_task.run()

    assert "did not repeat its earlier calls exactly" in paused_task.results[-1].text
    assert [name for name, _ in paused_task.executed_calls] == ["order.cancel", "order.delete"]


def test_script_forbidden_while_paused_reports_its_calls(paused_task):
    paused_task.set_rules(deny=("kernel.run_script",)).run()

    assert paused_task.statuses == ["ok", "refused"]
    assert 'e1.1 order.cancel {"id":1}: ok\ne1.2 order.delete {"id":1}: not run' in paused_task.results[-1].text


def test_deadline_stops_a_script_between_calls(router, simulator, clock):
    task = build_task(router).add_tool("slow", lambda _: clock.advance(100))
    task.deadline = clock.now() + 50
    simulator.script(build_script_reply("await slow()\nawait order_cancel(id=1)"))

    assert task.run().code == "deadline_exceeded"
    assert task.executed_calls == [("slow", {})]
