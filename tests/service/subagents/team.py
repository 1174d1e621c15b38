"""A scripted model for a whole tree of agents."""

import json
import re
from datetime import timedelta

import pytest
from django.db.models import F

from agents.execution.runner import run_claimed_task
from agents.models import Task
from kernova_site.wiring import SERVICES
from runtime.simulator import Call, Say
from tests.service.engine import claim_next_task
from tests.service.factories import AgentFactory


def build_spawn_call(goal, agent="researcher", **options):
    return Call("agent_spawn", {"agent": agent, "goal": goal, **options})


def extract_goal(conversation):
    return conversation.last_user_text.rpartition("Task:\n")[2]


def extract_task_ids(conversation):
    return re.findall(r'"id":"([\w-]{36})"', "".join(conversation.results))


def run_next_task():
    """Run the next task until it ends or waits."""
    run_claimed_task(claim_next_task(), SERVICES)


def advance_time(seconds):
    """Move every `deadline_at` and `clock_stopped_at` back by `seconds`."""
    offset = timedelta(seconds=seconds)
    Task.objects.update(deadline_at=F("deadline_at") - offset, clock_stopped_at=F("clock_stopped_at") - offset)


def read_trajectory(api, task_id):
    return [json.loads(line) for line in api.get(f"/api/v1/tasks/{task_id}/trajectory").getvalue().splitlines()]


class TaskTreeResponder:
    """`script_task(goal, *turns)` scripts the task with that goal. After its turns it answers with its tool results.

    A turn is a simulator step, a list of calls, or a function of the conversation that gives one of these.
    """

    def __init__(self):
        self._turns = {}
        self.conversations = {}

    def script_task(self, goal, *turns):
        self._turns[goal] = list(turns)

    def respond(self, conversation):
        if "Draft answer:" in conversation.last_user_text:
            return "Synthesised."
        goal = extract_goal(conversation)
        self.conversations[goal] = conversation
        if not self._turns.get(goal):
            return " ".join([f"Did {goal}.", *conversation.results])
        turn = self._turns[goal].pop(0)
        turn = turn(conversation) if callable(turn) else turn
        return Say("", turn) if isinstance(turn, list) else turn


@pytest.fixture
def team(simulator, tenant):
    """A `TaskTreeResponder`. The tenant gets the agents "researcher" and "writer" in addition to its default agent."""
    AgentFactory(tenant=tenant, name="researcher", description="Finds facts.")
    AgentFactory(tenant=tenant, name="writer", description="Writes copy.")
    team = TaskTreeResponder()
    simulator.responder = team.respond
    return team
