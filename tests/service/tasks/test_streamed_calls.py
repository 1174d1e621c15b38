"""Which of a task's model calls are streamed, and how a worker closes one."""

from decimal import Decimal

import pytest

from agents.deltas.bus import get_publisher
from agents.execution.leases import cancel_lost_claims, hold_lease
from agents.models import Task
from analytics.models import LlmCall
from kernova_site.wiring import create_worker_timers
from routing.models import CooldownEntry
from runtime.simulator import BrokenStream, Call
from tests.service.engine import claim_next_task, run_task, run_tasks
from tests.service.tasks.test_recovery import expire_leases
from tests.waiting import wait_until

SEARCH_CALL = Call("product_search", {"query": "boots"})


@pytest.mark.parametrize("is_watched", [False, True])
def test_later_calls_are_streamed_only_while_the_task_is_watched(api, simulator, is_watched):
    def respond(conversation):
        if is_watched:
            get_publisher()._mark_watched(list(get_publisher()._buffers))
        return "None found." if len(conversation.turns) > 2 else SEARCH_CALL

    simulator.responder = respond
    assert run_task(api)["status"] == "completed"
    first_call, *later_calls = (bool(request.body.get("stream")) for request in simulator.requests)
    assert first_call
    assert set(later_calls) == {is_watched}


def test_every_call_of_a_task_with_client_tools_is_streamed(api, simulator):
    simulator.script(SEARCH_CALL, "None found.")
    tool = {"name": "refund", "description": "Refund an order.", "parameters": {"type": "object"}}
    assert run_task(api, tools=[tool])["status"] == "completed"
    assert {request.body.get("stream") for request in simulator.requests} == {True}


@pytest.fixture
def stalled_run(run_in_background, api, simulator):
    simulator.script(BrokenStream("stall"))
    api.post("/api/v1/tasks", {"goal": "Go."})
    run = run_in_background(run_tasks)
    wait_until(lambda: any(buffer.draft for buffer in get_publisher()._buffers.copy().values()))
    return run


def test_cancelling_a_task_closes_its_silent_stream_and_settles_the_call(stalled_run, api, simulator):
    api.post(f"/api/v1/tasks/{Task.objects.get().pk}/cancel")

    assert cancel_lost_claims in [timer.function for timer in create_worker_timers()]
    cancel_lost_claims()

    stalled_run.result(30)
    wait_until(lambda: simulator.requests[0].client_disconnected)
    call, task = LlmCall.objects.get(), Task.objects.get()
    assert (call.status, call.reason, call.billing) == ("failed", "cancelled", "estimated")
    assert Decimal(0) < call.cost_usd <= simulator.bill <= call.cost_usd + call.held_usd
    assert (task.status, task.cost_usd, task.tree_reserved_usd) == ("cancelled", call.cost_usd, 0)
    assert not CooldownEntry.objects.exists()


def test_a_cancelled_calls_held_amount_counts_against_its_users_cap(run_in_background, api, simulator):
    simulator.script(BrokenStream("stall"))
    task_id = api.post("/api/v1/tasks", {"goal": "Go.", "user": "ada"}).json()["id"]
    run = run_in_background(run_tasks)
    wait_until(lambda: any(buffer.draft for buffer in get_publisher()._buffers.copy().values()))
    api.post(f"/api/v1/tasks/{task_id}/cancel")
    cancel_lost_claims()
    run.result(30)

    call = LlmCall.objects.get()
    api.patch("/api/v1/organisation", {"user_daily_cap_usd": str(round(call.cost_usd + call.held_usd, 6))})
    assert run_task(api, user="ada")["error"]["message"].startswith("The user's daily cap")
    assert run_task(api, user="bob")["status"] == "completed"


def test_losing_the_lease_closes_the_stream_and_leaves_the_new_claim_running(stalled_run, simulator):
    expire_leases()
    with hold_lease(claim_next_task()) as new_cancellation:
        cancel_lost_claims()
        stalled_run.result(30)

    assert not new_cancellation.is_set()
    assert Task.objects.get().status == "running"
    wait_until(lambda: simulator.requests[0].client_disconnected)
