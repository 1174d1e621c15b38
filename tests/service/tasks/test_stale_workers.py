"""A worker that has lost its lease changes nothing, and one that holds it loses nothing."""

import threading
from datetime import timedelta
from unittest import mock

import pytest
from django.db import connection
from django.utils import timezone

from agents.execution.leases import hold_lease, renew_leases
from agents.execution.recovery import MAX_LOST_LEASES, run_recovery
from agents.execution.runner import run_claimed_task
from agents.lifecycle import transitions
from agents.models import Product, Step, Task, TraceEvent
from agents.models.tasks import TaskStatus
from analytics.ledger.abandoned import settle_abandoned_calls
from analytics.models import LlmCall
from kernova_site.wiring import SERVICES
from runtime.catalogue import load_catalogue
from runtime.simulator import Call, Fail, Say
from tests.service.engine import claim_next_task, run_task, run_tasks
from tests.service.tasks.test_outages import inject_disconnect, open_session, requires_postgresql, terminate_own_session
from tests.service.tasks.test_recovery import expire_leases
from tests.waiting import wait_until


def test_a_worker_that_stalled_as_it_resumed_sends_no_call_and_leaves_the_new_claim_alone(api, simulator):
    simulator.script(Fail("overloaded"), Fail("rate_limit"), "Done.")
    run_task(api)
    Task.objects.update(run_after=timezone.now())
    stale, request_count = claim_next_task(), len(simulator.requests)
    expire_leases()
    current = claim_next_task()

    run_claimed_task(stale, SERVICES)
    assert len(simulator.requests) == request_count

    run_claimed_task(current, SERVICES)
    assert Task.objects.get().result == "Done."


def test_a_stalled_worker_cannot_end_a_task_that_another_has_claimed(api, simulator):
    api.post("/api/v1/tasks", {"goal": "Go."})
    stale = claim_next_task()
    expire_leases()
    current = claim_next_task()
    # This makes the run fail before any fenced journal write or reservation.
    stale.agent.config = None

    run_claimed_task(stale, SERVICES)

    assert Task.objects.values_list("status", "lease_token").get() == ("running", current.lease_token)


def test_a_task_ends_only_once(api, simulator):
    run_task(api)

    transitions.finish_task(Task.objects.get(), TaskStatus.CANCELLED, code="erased")

    assert (Task.objects.get().status, TraceEvent.objects.filter(type="finished").count()) == ("completed", 1)


def test_a_stalled_worker_does_not_renew_another_workers_lease(api):
    api.post("/api/v1/tasks", {"goal": "Go."})
    with hold_lease(claim_next_task()):
        expire_leases()
        claim_next_task()
        Task.objects.update(lease_expires_at=(expired_at := timezone.now()))
        renew_leases()

    assert Task.objects.get().lease_expires_at == expired_at


def test_recovery_keeps_a_lease_that_was_renewed_after_its_detection(api):
    api.post("/api/v1/tasks", {"goal": "Go."})
    task = claim_next_task()

    run_recovery(mock.Mock(find_expired_tasks=lambda: [task]))

    assert Task.objects.values_list("status", "lease_token").get() == ("running", task.lease_token)


@pytest.mark.parametrize("concurrent_event", ["cancelled", "lease overdue"])
def test_a_live_workers_call_is_billed_as_reported(run_in_background, api, simulator, concurrent_event):
    gate = threading.Event()
    simulator.script(Say("Done.", gate=gate))
    running = run_in_background(run_task, api)
    wait_until(lambda: simulator.requests)
    if concurrent_event == "cancelled":
        api.post(f"/api/v1/tasks/{Task.objects.get().pk}/cancel")
    else:
        Task.objects.update(lease_expires_at=timezone.now() - timedelta(seconds=1))

    settle_abandoned_calls(load_catalogue)
    gate.set()
    running.result()

    assert LlmCall.objects.values_list("billing", "cost_usd").get() == ("reported", simulator.bill)


def test_a_task_that_makes_progress_survives_any_number_of_worker_crashes(run_in_background, api, simulator):
    crash_count = MAX_LOST_LEASES + 1

    def die_in_every_other_call(conversation):
        if len(conversation.results) == crash_count:
            return "Done."
        if len(simulator.requests) % 2 == 0:
            run_in_background(expire_leases).result()
        return Call("product_create", {"name": f"Pot {len(conversation.results)}"})

    simulator.responder = die_in_every_other_call
    run_task(api, synthesize=False)
    run_tasks()

    assert (Task.objects.get().result, Product.objects.count()) == ("Done.", crash_count)
    assert LlmCall.objects.filter(reason="worker_lost").count() == MAX_LOST_LEASES


@requires_postgresql
def test_another_workers_step_is_not_mistaken_for_an_unacknowledged_commit(transactional_db, api, simulator):
    simulator.script(Call("product_create", {"name": "Stale"}))
    statements = []

    def simulate_takeover():
        terminate_own_session()
        with open_session() as session:
            session.execute("UPDATE agents_task SET lease_token = -1")
            session.execute("INSERT INTO agents_step (task_id, position, entry) SELECT id, 1, '{}' FROM agents_task")

    def record_statement(execute, sql, params, many, context):
        statements.append(f"{sql} {params}")
        return execute(sql, params, many, context)

    with (
        inject_disconnect("agents_step", '"kind":"replied"', disconnect=simulate_takeover),
        connection.execute_wrapper(record_statement),
    ):
        run_task(api, synthesize=False)

    assert (Step.objects.count(), Product.objects.count()) == (2, 0)
    assert not any('INSERT INTO "agents_product"' in statement for statement in statements)
