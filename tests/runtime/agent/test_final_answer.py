"""Every run that ends with an answer journals it once."""

from unittest import mock

import pytest

from runtime.agent import model_calls
from runtime.agent.history import History
from runtime.agent.journal import AnswerProduced
from runtime.agent.outcomes import Completed
from runtime.simulator import Call, Say
from runtime.tools.base import Effect
from tests.runtime.agent.harness import StoredJournal, TaskHarness

GET, UPDATE = Call("product_get", {"id": 7}), Call("product_update", {"id": 7})


@pytest.fixture
def create_task(router):
    def create(**settings):
        task = TaskHarness(router, "Update product 7.", synthesize=True, **settings).add_tool("product.get", "price 12")
        return task.add_tool("product.update", {"status": "updated", "id": 7}, Effect.WRITE)

    return create


def get_final_entries(task):
    return [(entry.text, entry.complete) for entry in task.get_entries(AnswerProduced) if entry.final]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param(["Direct."], "Direct.", id="direct"),
        pytest.param([GET, "Draft.", "Final."], "Final.", id="synthesis"),
        pytest.param([GET, "Draft.", Say("Half", stop="length")], "Draft.", id="truncated synthesis"),
        pytest.param([UPDATE, "Draft."], "Updated product 7.", id="acknowledgement"),
    ],
)
def test_completed_answer_is_journaled_once(create_task, simulator, steps, expected):
    task = create_task()
    simulator.script(*steps)

    assert task.run() == task.run() == Completed(expected)
    assert (get_final_entries(task), len(simulator.requests)) == ([(expected, True)], len(steps))


@pytest.mark.parametrize(
    ("short_answer", "expected"),
    [("It costs 12.", "It costs 12."), (Say(""), "Calls that succeeded before the task stopped: product.get.")],
    ids=["short answer", "progress report"],
)
def test_partial_answer_is_journaled_once(create_task, simulator, short_answer, expected):
    task = create_task(policy={"max_rounds": 1})
    simulator.script(GET, short_answer)

    assert task.run().partial_answer == task.run().partial_answer == expected
    assert get_final_entries(task) == [(expected, False)]


def test_failed_task_that_resumes_replaces_its_partial_answer(create_task, simulator, clock):
    task = create_task()
    task.add_tool("slow", lambda _: clock.advance(10)).deadline = clock.now() + 5
    simulator.script(Call("slow"), "Draft.", "Final.")
    assert task.run().partial_answer

    task.deadline += 100

    assert task.run() == Completed("Final.")
    assert History(task.journal.entries()).final_answer.text == "Final."


def test_journal_without_a_final_entry_gives_the_same_answer(create_task, simulator):
    task = create_task()
    simulator.script(GET, "Draft.", "Final.")
    task.run()
    task.journal = StoredJournal(task.journal.stored_entries[:-1])
    assert not get_final_entries(task)

    assert (task.run(), len(simulator.requests)) == (Completed("Final."), 3)


def test_reply_is_checked_for_a_text_call_once(create_task, simulator):
    simulator.script("Direct.")
    with mock.patch.object(model_calls, "is_text_call", wraps=model_calls.is_text_call) as is_text_call:
        create_task().run()

    assert is_text_call.call_count == 1
