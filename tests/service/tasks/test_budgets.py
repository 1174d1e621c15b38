import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.db.models import Sum
from django.utils import timezone

from agents.models import OutboxEvent, Task
from agents.models.tasks import ACTIVE_STATUSES
from analytics.ledger.abandoned import settle_abandoned_calls
from analytics.models import LlmCall, SpendCounter
from common.database import release_connection
from routing.policies import save_policy
from runtime.catalogue import load_catalogue
from runtime.simulator import Call, Counts, Fail, Say
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR
from tests.waiting import wait_until

SONNET_POLICY = {"loop": {"model": "claude-sonnet-5"}}


def respond_with_endless_calls(conversation):
    if not conversation.tools:
        return Say("This far I got.")
    return Say("word " * 300, [Call("product_search", {"query": f"item {len(conversation.turns)}"})])


def set_caps(tenant, **caps):
    for name, value in caps.items():
        setattr(tenant, name, Decimal(value))
    tenant.save()


def build_reply_with_usage(output_tokens):
    return Say("Done.", usage=Counts(fresh=0, cache_read=0, cache_write=0, output=output_tokens))


@pytest.mark.parametrize(
    ("policy", "task_cents", "budget"),
    [
        ({}, None, "5"),
        ({}, 10_000, "5"),
        ({"synthesis": {"model": "claude-opus-5"}}, None, "1"),
        ({"max_task_cost_cents": 40}, 25, "0.25"),
        ({"max_task_cost_cents": 40}, 90, "0.4"),
    ],
)
def test_the_stricter_of_policy_and_task_applies(api, agent, simulator, policy, task_cents, budget):
    save_policy(ACTOR, agent, policy)

    assert run_task(api, max_cost_cents=task_cents)["budget_usd"] == budget


def test_a_task_that_exhausts_its_budget_stays_within_it_and_gives_a_partial_answer(api, agent, simulator):
    save_policy(ACTOR, agent, SONNET_POLICY)
    simulator.responder = respond_with_endless_calls

    task = run_task(api, max_cost_cents=8)

    assert (task["status"], task["error"]["code"], task["result"]) == ("failed", "budget_exceeded", "This far I got.")
    assert Decimal("0.03") < Decimal(task["cost_usd"]) == simulator.bill <= Decimal("0.08")
    assert all(request.body["max_tokens"] < 8192 for request in simulator.requests)
    assert Task.objects.get().tree_reserved_usd == SpendCounter.objects.get().reserved_usd == 0


def test_a_tenant_at_its_cap_can_use_a_free_model_but_not_its_paid_fallback(api, agent, simulator, use_providers):
    use_providers("ollama", "anthropic")
    save_policy(ACTOR, agent, {"loop": {"model": "llama3.1"}})
    api.patch(f"/api/v1/agents/{agent.pk}", {"tool_policy": {"allow": []}})
    set_caps(agent.tenant, daily_cap_usd=0)
    simulator.script("For nothing.", Fail("invalid_request"), Fail("invalid_request"))

    assert run_task(api)["result"] == "For nothing."
    error = run_task(api)["error"]

    assert error["code"] == "budget_exceeded"
    assert "daily cap" in error["message"]
    assert {request.provider for request in simulator.requests} == {"ollama"}


def test_daily_and_monthly_caps_apply_and_reset_with_their_period(api, tenant, simulator):
    set_caps(tenant, daily_cap_usd=1, monthly_cap_usd=3)
    today = timezone.now().date()
    counter = SpendCounter.objects.create(tenant=tenant, day=today, day_usd=1, month_usd=1)
    assert "daily cap" in run_task(api)["error"]["message"]

    counter.day_usd, counter.month_usd = 0, 3
    counter.save()
    assert "monthly cap" in run_task(api)["error"]["message"]

    counter.day, counter.day_usd = today - timedelta(days=32), 1
    counter.save()
    task = run_task(api)
    counter.refresh_from_db()
    assert (counter.day, counter.day_usd, counter.month_usd) == (today, *[Decimal(task["cost_usd"])] * 2)


def test_reaching_80_percent_of_a_cap_publishes_one_threshold_event(api, agent, simulator):
    save_policy(ACTOR, agent, SONNET_POLICY)
    set_caps(agent.tenant, daily_cap_usd="0.25")
    threshold_events = OutboxEvent.objects.filter(type="budget.threshold")
    simulator.script(
        build_reply_with_usage(8000),
        build_reply_with_usage(8000),
        build_reply_with_usage(4000),
        build_reply_with_usage(100),
    )

    run_task(api)
    run_task(api)
    assert not threshold_events.exists()
    run_task(api)
    run_task(api)

    assert threshold_events.get().data == {"period": "day", "cap_usd": "0.25", "spent_usd": "0.2", "held_usd": "0"}


def test_a_missed_threshold_event_is_published_by_the_next_call_and_again_for_a_raised_cap(api, tenant, simulator):
    set_caps(tenant, daily_cap_usd=10)
    threshold_events = OutboxEvent.objects.filter(type="budget.threshold").order_by("pk")
    SpendCounter.objects.create(tenant=tenant, day=timezone.now().date(), day_usd=8)
    run_task(api)

    set_caps(tenant, daily_cap_usd=20)
    run_task(api)
    SpendCounter.objects.update(day_usd=16)
    run_task(api)

    assert [(event.data["cap_usd"], event.data["spent_usd"]) for event in threshold_events] == [
        ("10", "8"),
        ("20", "16"),
    ]


@pytest.mark.parametrize(
    ("counter_day", "charged"),
    [("2030-01-30", (True, True)), ("2030-01-31", (False, True)), ("2030-02-01", (False, False))],
)
def test_a_call_is_charged_to_the_day_and_month_in_which_it_was_reserved(api, simulator, counter_day, charged):
    task = run_task(api)
    reservation_fields = {"created_at": datetime(2030, 1, 30, 23, 59, tzinfo=UTC), "reserved_usd": 1}
    LlmCall.objects.filter(task=task["id"]).update(status="reserved", **reservation_fields)
    SpendCounter.objects.update(day=counter_day, day_usd=0, month_usd=0, reserved_usd=1)

    settle_abandoned_calls(load_catalogue)
    settle_abandoned_calls(load_catalogue)

    counter = SpendCounter.objects.get()
    charged_amounts = counter.day_usd + counter.day_held_usd, counter.month_usd + counter.month_held_usd
    assert (charged_amounts, counter.reserved_usd) == (charged, 0)


def test_a_cost_above_the_reservation_is_recorded_in_full_and_flagged(api, simulator):
    simulator.script(Say("Done.", usage=Counts(fresh=90_000, cache_read=0, cache_write=0, output=10)))

    run_task(api)

    call = LlmCall.objects.get()
    assert call.over_reservation
    assert call.cost_usd == simulator.bill == SpendCounter.objects.get().day_usd


@pytest.mark.parametrize("paused", ["tenant", "agent"])
def test_a_pause_stops_a_task_before_its_next_call_and_pauses_its_deadline(
    run_in_background, api, agent, simulator, paused
):
    rows = type({"tenant": agent.tenant, "agent": agent}[paused]).objects.all()
    gate = threading.Event()
    simulator.script(Say("", [Call("product_search", {})], gate=gate), "Done.")
    task = run_in_background(lambda: run_task(api, synthesize=False, timeout_seconds=60))
    wait_until(lambda: simulator.requests)
    rows.update(paused=True)
    gate.set()
    assert (task.result()["status"], len(simulator.requests)) == ("queued", 1)

    hour_ago = timezone.now() - timedelta(hours=1)
    Task.objects.update(clock_stopped_at=hour_ago, deadline_at=hour_ago + timedelta(seconds=50))
    rows.update(paused=False)
    run_tasks()

    assert (Task.objects.get().result, len(simulator.requests)) == ("Done.", 2)


def test_a_call_blocked_only_by_another_reservation_waits_and_keeps_its_full_output_limit(
    run_in_background, api, agent, simulator
):
    save_policy(ACTOR, agent, SONNET_POLICY)
    set_caps(agent.tenant, daily_cap_usd="0.15")
    gate = threading.Event()
    simulator.script(Say("First.", gate=gate), "Second.")
    api.post("/api/v1/tasks", {"goal": "One."})
    first = run_in_background(run_tasks)
    wait_until(lambda: simulator.requests)

    assert run_task(api)["status"] == "queued"
    assert len(simulator.requests) == 1
    gate.set()
    first.result()
    Task.objects.update(run_after=timezone.now())
    run_tasks()

    assert [request.body["max_tokens"] for request in simulator.requests] == [8192, 8192]


def test_32_concurrent_tasks_never_exceed_a_small_cap(run_in_background, api, agent, simulator):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5", "max_output_tokens": 600}})
    set_caps(agent.tenant, daily_cap_usd="0.2")
    simulator.responder = respond_with_endless_calls
    for number in range(32):
        api.post("/api/v1/tasks", {"goal": f"Task {number}."})

    def run_and_check_all_finished():
        run_tasks()
        all_finished = not Task.objects.filter(status__in=ACTIVE_STATUSES).exists()
        # Release the connection as an idle worker does, because there are more threads than pooled connections.
        release_connection()
        time.sleep(0.2)
        return all_finished

    for worker in [run_in_background(wait_until, run_and_check_all_finished, 120) for _ in range(32)]:
        worker.result()

    counter = SpendCounter.objects.get()
    assert Decimal("0.15") < simulator.bill <= Decimal("0.2")
    assert simulator.bill == counter.day_usd == LlmCall.objects.aggregate(total=Sum("cost_usd"))["total"]
    assert counter.reserved_usd == 0
    assert set(Task.objects.values_list("error_code", flat=True)) == {"budget_exceeded"}
