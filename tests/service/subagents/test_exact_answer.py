"""Another model reads a task's answer from its journal, without the masks of `Task.result`."""

import pytest

from agents.execution.answers import read_unredacted_answer
from agents.models import Task
from routing.policies import save_policy
from runtime.simulator import Call, Say
from tests.service.engine import run_task
from tests.service.factories import ACTOR

SECRET = "plum-orchard-7731"
ANSWER = f"It is {SECRET}."
SEARCH = Call("product_search", {"query": "mug"})


@pytest.fixture
def run_steps(api, simulator):
    api.post("/api/v1/secrets", {"name": "crm", "value": SECRET})

    def run(*steps):
        simulator.script(*steps)
        task = Task.objects.get(pk=run_task(api, "Write a report.")["id"])
        assert task.result == "It is [redacted]."
        return task

    return run


@pytest.mark.parametrize(
    "steps",
    [[ANSWER], [SEARCH, "Draft.", ANSWER], [SEARCH, ANSWER, Say("Half", stop="length")]],
    ids=["direct", "synthesis", "truncated synthesis"],
)
def test_answer_is_the_same_with_and_without_the_final_entry(run_steps, steps):
    task = run_steps(*steps)
    assert read_unredacted_answer(task) == ANSWER

    final_step = task.steps.latest("position")
    assert '"final":true' in final_step.entry
    final_step.delete()

    assert read_unredacted_answer(task) == ANSWER


def test_partial_answer_of_a_failed_task_stays_redacted(run_steps, agent):
    save_policy(ACTOR, agent, {"max_rounds": 1})

    task = run_steps(SEARCH, ANSWER)

    assert (task.error_code, read_unredacted_answer(task)) == ("round_limit", task.result)
    assert "[redacted]" in task.result
