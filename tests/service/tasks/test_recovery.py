"""No task is lost and no write is repeated, whichever worker dies or stalls."""

import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
from django.db import OperationalError, connection, transaction
from django.utils import timezone

from agents.execution.leases import renew_leases
from agents.execution.recovery import MAX_LOST_LEASES
from agents.lifecycle import dispatch
from agents.lifecycle.submission import Submission, submit_task
from agents.models import JobTurn, Product, Step, Task, TraceEvent
from analytics.models import LlmCall, SpendCounter
from kernova_site.wiring import recover_tasks_and_reservations
from runtime.simulator import Call, Fail, Say
from tests.service.engine import claim_next_task, run_task, run_tasks
from tests.waiting import wait_until


def expire_leases():
    Task.objects.exclude(lease_token=None).update(lease_expires_at=timezone.now() - timedelta(seconds=1))
    recover_tasks_and_reservations()
    Task.objects.update(run_after=timezone.now())


def test_a_worker_that_resumes_after_its_lease_expired_writes_nothing(run_in_background, api, simulator):
    gate = threading.Event()
    stale = Say("", [Call("product_create", {"name": "Stale"})], gate=gate)
    simulator.script(Call("product_create", {"name": "Kettle"}), stale, "Done.")
    api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False})
    stalled_worker = run_in_background(run_tasks)
    # A request has a status once it has consumed its script step.
    wait_until(lambda: len(simulator.requests) == 2 and simulator.requests[1].status)

    expire_leases()
    run_tasks()
    stored = [list(model.objects.values()) for model in (Task, Step, TraceEvent, LlmCall, SpendCounter, Product)]
    gate.set()
    stalled_worker.result()

    assert stored == [
        list(model.objects.values()) for model in (Task, Step, TraceEvent, LlmCall, SpendCounter, Product)
    ]
    assert (Task.objects.get().result, Product.objects.get().name) == ("Done.", "Kettle")
    assert simulator.requests[1].raw == simulator.requests[2].raw
    lost_call = LlmCall.objects.get(reason="worker_lost")
    assert (lost_call.billing, lost_call.cost_usd + lost_call.held_usd) == ("unknown", lost_call.reserved_usd)
    assert SpendCounter.objects.get().reserved_usd == Task.objects.get().tree_reserved_usd == 0


def test_a_late_reply_is_dropped_even_if_no_other_worker_has_claimed_the_task(run_in_background, api, simulator):
    def reply_late(conversation):
        simulator.responder = lambda _: "Done."
        run_in_background(expire_leases).result()
        return "Stale."

    simulator.responder = reply_late

    assert run_task(api)["result"] == "Done."
    assert "Stale." not in str(list(Step.objects.values("entry")))


def test_a_lease_is_renewed_while_a_call_is_in_flight(run_in_background, api, simulator):
    gate = threading.Event()
    simulator.script(Say("Done.", gate=gate))
    task = run_in_background(run_task, api)
    wait_until(lambda: simulator.requests)
    Task.objects.update(lease_expires_at=timezone.now())

    renew_leases()
    recover_tasks_and_reservations()
    gate.set()

    assert task.result()["result"] == "Done."
    assert LlmCall.objects.get().billing == "reported"


def test_a_built_in_write_commits_with_its_journal_entry_or_not_at_all(transactional_db, api, simulator):
    simulator.script(Call("product_create", {"name": "Kettle"}), "Done.")

    def fail_to_journal_the_result(execute, sql, params, many, context):
        if "agents_step" in str(sql) and '"kind":"resolved"' in str((sql, params)):
            raise OperationalError("The connection was lost.")
        return execute(sql, params, many, context)

    with connection.execute_wrapper(fail_to_journal_the_result), pytest.raises(OperationalError):
        run_task(api, synthesize=False)
    assert not Product.objects.exists()
    expire_leases()
    run_tasks()

    assert (Task.objects.get().result, Product.objects.count(), len(simulator.requests)) == ("Done.", 1, 2)


def test_the_cost_is_recorded_when_the_reply_cannot_be_stored(transactional_db, api, simulator):
    def fail_to_journal_the_reply(execute, sql, params, many, context):
        if "agents_step" in str(sql) and '"kind":"replied"' in str((sql, params)):
            raise OperationalError("The disk is full.")
        return execute(sql, params, many, context)

    with connection.execute_wrapper(fail_to_journal_the_reply), pytest.raises(OperationalError):
        run_task(api)

    assert LlmCall.objects.get().cost_usd == Task.objects.get().cost_usd == simulator.bill


def test_a_task_that_keeps_killing_workers_fails_with_a_reason(api):
    api.post("/api/v1/tasks", {"goal": "Go."})

    for _ in range(MAX_LOST_LEASES):
        assert claim_next_task() is not None
        expire_leases()

    assert (Task.objects.get().status, Task.objects.get().error_code) == ("failed", "worker_lost")


def test_a_worker_is_woken_only_once_the_task_has_committed(transactional_db, tenant):
    with mock.patch.object(dispatch, "_get_outgoing_queue", wraps=dispatch._get_outgoing_queue) as get_queue:
        with transaction.atomic():
            submit_task(tenant, Submission("Go."), source="api")
            assert not get_queue.called
        assert get_queue.call_count == 1


def test_an_outage_of_every_model_postpones_the_task_and_frees_its_worker(api, simulator):
    simulator.script(Fail("overloaded"), Fail("rate_limit"), "Back again.")

    assert run_task(api)["status"] == "queued"
    assert Task.objects.get().run_after > timezone.now()
    Task.objects.update(run_after=timezone.now())
    run_tasks()

    assert Task.objects.get().result == "Back again."


def test_only_one_worker_claims_a_due_periodic_job(run_in_background):
    def claim_job():
        return JobTurn.claim_if_due("tidy", timedelta(hours=1), timedelta(0))

    assert sorted(future.result() for future in [run_in_background(claim_job) for _ in range(8)]) == [False] * 7 + [
        True
    ]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_serve_resumes_a_task_after_a_restart_without_repeating_its_write(kernova, api, simulator, stop_signal):
    gate = threading.Event()
    second_round = Say("", [Call("product_search", {})], gate=gate)
    simulator.script(Call("product_create", {"name": "Kettle"}), second_round, "Done.")
    server = kernova("serve", "--port", "0").wait_until_ready()
    task_id = (
        server.create_client(api.token).post("/api/v1/tasks", json={"goal": "Go.", "synthesize": False}).json()["id"]
    )
    wait_until(lambda: len(simulator.requests) == 2, timeout_seconds=90)

    server.popen.send_signal(stop_signal)
    wait_until(lambda: server.popen.poll() is not None or "Stopping" in server.output)
    gate.set()
    server.popen.wait(60)
    assert len(simulator.requests) == 2
    restarted = kernova("serve", "--port", "0").wait_until_ready()
    task = restarted.create_client(api.token).get(f"/api/v1/tasks/{task_id}?wait=60").json()

    assert (task["status"], task["result"], Product.objects.count()) == ("completed", "Done.", 1)
    reasons = list(LlmCall.objects.order_by("id").values_list("reason", flat=True))
    assert reasons == ["", "worker_lost" if stop_signal == signal.SIGKILL else "", ""]
