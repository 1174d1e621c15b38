"""Runs every operation that locks a task tree concurrently, to detect deadlocks."""

import random
import threading
from contextlib import suppress

import pytest
from django.db import connection

from agents.execution.leases import renew_leases
from agents.lifecycle import approvals, transitions
from agents.models import Approval, Task
from agents.models.approvals import ApprovalStatus
from agents.models.tasks import ACTIVE_STATUSES
from analytics.models import SpendCounter
from common.errors import Conflict
from kernova_site.wiring import recover_tasks_and_reservations
from runtime.simulator import Call
from runtime.simulator.steps import calls
from tests.service.engine import run_tasks
from tests.service.factories import ACTOR, AgentFactory
from tests.service.tools.helpers import update_fields
from tests.waiting import wait_until


def respond_with_spawns_and_writes(conversation):
    if conversation.results or not conversation.tools:
        return "Done."
    if "Write it." in conversation.text:
        return calls(Call("memory_create", {"name": "Note"}), Call("product_create", {"name": "Kettle"}))
    return calls(*[Call("agent_spawn", {"agent": "helper", "goal": "Write it."})] * 3)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has one lock.")
def test_spending_spawning_approving_cancelling_and_renewing_never_deadlock(
    run_in_background, api, agent, simulator, caplog
):
    simulator.responder, rng, done = respond_with_spawns_and_writes, random.Random(1), threading.Event()
    update_fields(AgentFactory(tenant=agent.tenant, name="helper"), approval={"require": ["product.create"]})
    for _ in range(8):
        api.post("/api/v1/tasks", {"goal": "Delegate.", "synthesize": False})

    def approve_or_cancel():
        for approval in Approval.objects.filter(status="pending").order_by("?")[:1]:
            if rng.random() < 0.7:
                approvals.decide_approval(ACTOR, approval, ApprovalStatus.APPROVED)
            else:
                transitions.cancel_task(ACTOR, rng.choice([approval.task, approval.task.parent]))

    def repeat(action):
        while not done.wait(0.02):
            with suppress(Conflict):
                action()

    futures = [
        run_in_background(repeat, action)
        for action in [run_tasks] * 6 + [approve_or_cancel] * 2 + [renew_leases, recover_tasks_and_reservations]
    ]
    try:
        wait_until(
            lambda: any(future.done() for future in futures) or not Task.objects.filter(status__in=ACTIVE_STATUSES),
            timeout_seconds=120,
        )
    finally:
        done.set()

    assert [future.result() for future in futures]
    # A worker retries after a deadlock, so only the log shows one.
    assert "DeadlockDetected" not in caplog.text
    assert set(Task.objects.values_list("status", flat=True)) == {"completed", "cancelled"}
    assert SpendCounter.objects.get().reserved_usd == 0
