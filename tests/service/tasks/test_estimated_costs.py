"""A cost is the best estimate, and a budget holds the upper bound."""

import threading
from decimal import Decimal

import pytest
from django.urls import reverse
from django.utils import timezone

from agents.models import OutboxEvent, Task
from analytics.models import LlmCall, SpendCounter
from analytics.reports.rollup import roll_up_calls
from routing.cooldowns import read_routing_state
from routing.models import CooldownEntry
from routing.policies import save_policy
from runtime.simulator import NO_USAGE, Call, Disconnect, Garbage, Raw, Say
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, AgentFactory
from tests.service.tasks.test_recovery import expire_leases
from tests.waiting import wait_until


def assert_close_to_bill(cost_usd, held_usd, bill_usd):
    assert bill_usd / 3 < cost_usd < 3 * bill_usd
    assert bill_usd <= cost_usd + held_usd


@pytest.mark.parametrize("provider", ["anthropic", "openai", "xai", "moonshot"])
@pytest.mark.parametrize("is_cache_warm", [False, True], ids=["cold", "warm"])
def test_dropped_connection_costs_about_its_bill(api, simulator, use_providers, provider, is_cache_warm):
    use_providers(provider)
    if is_cache_warm:
        run_task(api, "hi")
    simulator.script(Disconnect())

    task = run_task(api, "hi")

    call = LlmCall.objects.get(billing="unknown")
    assert_close_to_bill(call.cost_usd, call.held_usd, simulator.requests[is_cache_warm].cost)
    assert call.cost_usd + call.held_usd == call.reserved_usd
    assert (Decimal(task["estimated_cost_usd"]), Decimal(task["held_usd"])) == (call.cost_usd, call.held_usd)


def test_estimate_follows_the_length_of_the_agents_earlier_replies(api, simulator):
    long_reply = Say("word " * 3_000)
    simulator.script(long_reply, Disconnect(reply=long_reply))

    run_task(api, "Write an essay.")
    run_task(api, "Write an essay.")

    assert abs(LlmCall.objects.get(billing="unknown").cost_usd / simulator.requests[1].cost - 1) < 0.1


def test_calls_of_a_killed_worker_cost_about_their_bill(run_in_background, api, simulator):
    gate = threading.Event()
    simulator.responder = lambda _: Say("Hello.", gate=gate)
    for _ in range(20):
        api.post("/api/v1/tasks", {"goal": "hi"})
    workers = [run_in_background(run_tasks) for _ in range(20)]
    wait_until(lambda: sum(bool(request.status) for request in simulator.requests) == 20)

    expire_leases()
    totals, bill_usd = api.get("/api/v1/usage").json()["totals"], simulator.bill
    gate.set()
    for worker in workers:
        worker.result()

    assert totals["estimated_cost_usd"] == totals["cost_usd"]
    assert_close_to_bill(Decimal(totals["cost_usd"]), Decimal(totals["held_usd"]), bill_usd)


def test_reply_without_usage_holds_the_reasoning_that_it_may_hide(api, simulator):
    simulator.script(Say("Done.", reasoning_tokens=4_000, usage=NO_USAGE))

    task = run_task(api)

    assert task["estimated_cost_usd"] == task["cost_usd"]
    assert Decimal(task["cost_usd"]) < simulator.bill <= Decimal(task["cost_usd"]) + Decimal(task["held_usd"])


@pytest.mark.parametrize("limit", ["task", "parent task", "day", "month"])
def test_held_amounts_keep_the_bill_within_every_limit(api, tenant, agent, simulator, limit):
    helper = AgentFactory(tenant=tenant, name="helper")
    save_policy(ACTOR, helper, {"loop": {"model": "claude-sonnet-5", "use_tier_fallbacks": False}})
    tenant.daily_cap_usd = Decimal("0.30") if limit == "day" else 100
    tenant.monthly_cap_usd = Decimal("0.30") if limit == "month" else None
    tenant.save()
    simulator.responder = lambda _: Disconnect(reply=Say("word " * 6_000))
    fields = {"max_cost_cents": 30} if "task" in limit else {}
    if limit == "parent task":
        simulator.script(Call("agent_spawn", {"agent": "helper", "goal": "Go.", "wait": False}), "Started.")
    else:
        fields["agent"] = str(helper.pk)

    run_task(api, synthesize=False, **fields)
    for _ in range(8):
        CooldownEntry.objects.all().delete()
        read_routing_state.cache_clear()
        Task.objects.update(run_after=timezone.now())
        run_tasks()

    task = Task.objects.get(agent=helper)
    assert (task.error_code, "is held" in task.error_message) == ("budget_exceeded", True)
    assert task.cost_usd < Decimal("0.10") < simulator.bill <= Decimal("0.30")


def test_usage_caps_callback_and_pages_show_the_same_amounts(api, simulator, admin_client):
    simulator.script(Disconnect())
    task = run_task(api)
    expected = {name: task[name] for name in ("cost_usd", "estimated_cost_usd", "held_usd")}
    assert 0 < Decimal(task["estimated_cost_usd"]) < Decimal(task["cost_usd"])

    before_rollup = api.get("/api/v1/usage").json()
    assert roll_up_calls() == 2
    for usage in (before_rollup, api.get("/api/v1/usage").json()):
        assert usage["totals"].items() >= expected.items()
        assert (usage["caps"][0]["spent_usd"], usage["caps"][0]["held_usd"]) == (task["cost_usd"], task["held_usd"])
    assert OutboxEvent.objects.get().data.items() >= expected.items()
    assert (
        f'id="held">${task["held_usd"]}<'
        in admin_client.get(reverse("admin:agents_task_change", args=[task["id"]])).text
    )


def test_held_amount_of_an_earlier_day_is_not_counted_against_today(api, simulator):
    simulator.script(Disconnect())
    run_task(api)
    SpendCounter.objects.update(day="2020-01-01")

    run_task(api)

    assert SpendCounter.objects.values_list("day_held_usd", "month_held_usd").get() == (0, 0)


@pytest.mark.parametrize("page", [Garbage(), Raw(200, {"status": "maintenance"})], ids=["HTML", "JSON"])
def test_tasks_retry_through_a_maintenance_page_at_no_cost(api, tenant, simulator, use_providers, page):
    use_providers("anthropic", "openai", "xai", "moonshot")
    analyst = AgentFactory(tenant=tenant, role="analyst")
    simulator.responder = lambda _: page
    for _ in range(100):
        api.post("/api/v1/tasks", {"goal": "hi", "agent": str(analyst.pk)})

    run_tasks()

    assert set(Task.objects.values_list("status", "cost_usd", "held_usd")) == {("queued", 0, 0)}
    # The interval between a model's probes doubles from a second, so even a slow run sends few.
    assert len(simulator.requests) <= 5 * 10

    simulator.responder = None
    CooldownEntry.objects.update(next_probe_at=0)
    read_routing_state.cache_clear()
    Task.objects.update(run_after=timezone.now())
    run_tasks()
    assert set(Task.objects.values_list("status", flat=True)) == {"completed"}
