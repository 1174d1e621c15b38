"""Identical calls are polling when time passes between them, and a loop when none does."""

from contextlib import suppress
from itertools import count

import pytest

from runtime.agent import tool_invoker
from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Interrupted
from runtime.simulator import Call, calls
from runtime.tools.base import Effect, ToolError
from tests.runtime.agent.harness import TaskHarness

ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
STATUS = Call("status")


@pytest.fixture(autouse=True)
def use_fake_clock(monkeypatch, clock):
    monkeypatch.setattr(tool_invoker, "monotonic", clock.now)


def build_task(router, clock, seconds, effect=Effect.READ, polls=8, **options):
    """`status` reports "running" for the first `polls` calls, and each call of `sleep` takes `seconds`."""
    poll_numbers = count(1)
    task = TaskHarness(router, **options).add_tool(
        "status", lambda _: "running" if next(poll_numbers) <= polls else "finished"
    )
    return task.add_tool("sleep", lambda _: clock.advance(seconds) or "ok", effect, ANY_ARGUMENTS)


def repeat_until_finished(simulator, *steps):
    def respond(conversation):
        round_count = sum(turn.role == "tool" for turn in conversation.turns)
        return (
            "Done." if any("finished" in result for result in conversation.results) else steps[round_count % len(steps)]
        )

    simulator.responder = respond


@pytest.mark.parametrize(
    ("arguments", "seconds", "effect"),
    [
        ({}, 1, Effect.READ),
        ({"reason": "the export is running"}, 30, Effect.READ),
        ({"seconds": 0.25}, 0.25, Effect.READ),
        ({"duration_ms": 500}, 0.5, Effect.READ),
        ({"seconds": 2}, 2, Effect.WRITE),
    ],
)
@pytest.mark.parametrize("same_round", [False, True])
def test_polling_with_a_wait_tool_continues(router, simulator, clock, arguments, seconds, effect, same_round):
    task, sleep = build_task(router, clock, seconds, effect), Call("sleep", arguments)
    repeat_until_finished(simulator, *([calls(sleep, STATUS)] if same_round else [STATUS, sleep]))
    assert task.run() == Completed("Done.")
    assert set(task.statuses) == {ToolCallStatus.OK}


def test_a_long_poll_continues_until_the_round_limit(router, simulator, clock):
    task = build_task(router, clock, 30, policy={"max_rounds": 12})
    repeat_until_finished(simulator, Call("sleep"))
    assert (task.run().code, len(task.executed_calls)) == ("round_limit", 12)


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [([STATUS], 0), ([STATUS, Call("sleep")], 0.3), ([STATUS, Call("sleep", {"seconds": 5})], 0), ([Call("sleep")], 2)],
)
def test_a_loop_without_a_wait_stops(router, simulator, clock, steps, seconds):
    task = build_task(router, clock, seconds)
    repeat_until_finished(simulator, *steps)
    respond = simulator.responder
    # The model's latency is not a wait.
    simulator.responder = lambda conversation: clock.advance(10) or respond(conversation)
    assert (task.run().code, len(task.executed_calls)) == ("repeated_calls", 3 * len(steps))


def test_a_slow_failure_is_not_a_wait(router, simulator, clock):
    def fail_slowly(arguments):
        clock.advance(30)
        raise ToolError("The upstream request timed out.")

    task = TaskHarness(router).add_tool("status", fail_slowly)
    repeat_until_finished(simulator, STATUS)
    assert (task.run().code, len(task.executed_calls)) == ("repeated_calls", 3)


@pytest.mark.parametrize("arguments", [{"amount": 2}, {"to": "ann", "timeout": 2}])
def test_a_slow_write_is_not_repeated_between_unchanged_polls(router, simulator, clock, arguments):
    task, write = build_task(router, clock, 2, Effect.WRITE), Call("sleep", arguments)
    simulator.script(write, STATUS, write, STATUS, write, "Done.")
    task.run()
    assert task.statuses[-1] is ToolCallStatus.REPEATED


def test_polling_continues_across_a_resume_after_every_round(router, simulator, clock):
    # Each interrupted call keeps its reservation, so the model must be one whose reservations are small.
    task = build_task(router, clock, 1, model="gpt-6-luna")
    repeat_until_finished(simulator, STATUS, Call("sleep"))
    outcome, resume_count = None, 0

    def interrupt_after_one_result():
        if len(task.results) > resume_count:
            raise Interrupted

    task.journal.checkpoint = interrupt_after_one_result
    while outcome is None:
        with suppress(Interrupted):
            outcome = task.run()
        resume_count += 1
    assert resume_count > 16
    assert outcome == Completed("Done.")
    assert set(task.statuses) == {ToolCallStatus.OK}


@pytest.mark.parametrize(("arguments", "seconds"), [({"duration": 120}, 0.15), ({"seconds": 2}, 2)])
def test_a_write_whose_only_argument_is_a_duration_is_not_repeated(router, simulator, clock, arguments, seconds):
    task = build_task(router, clock, 0).add_tool("book", lambda _: clock.advance(seconds), Effect.WRITE, ANY_ARGUMENTS)
    repeat_until_finished(simulator, Call("book", arguments), STATUS)
    task.run()
    assert [name for name, _ in task.executed_calls].count("book") == 2


def test_alternating_slow_calls_of_one_tool_stop(router, simulator, clock):
    task = build_task(router, clock, 1)
    repeat_until_finished(simulator, Call("sleep", {"query": "a"}), Call("sleep", {"query": "b"}))
    assert (task.run().code, len(task.executed_calls)) == ("repeated_calls", 6)
