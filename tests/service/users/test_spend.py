"""The daily cap of each user, and usage by user."""

import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from agents.models import Task
from analytics.ledger.abandoned import settle_abandoned_calls
from analytics.ledger.reservations import DatabaseLedger
from analytics.ledger.scope import BudgetScope
from analytics.models import LlmCall, UserSpend
from analytics.reports.rollup import roll_up_calls
from kernova_site.operations.retention import prune_expired_rows
from runtime.billing.attempts import ModelAttempt
from runtime.budget import BudgetBusy, CostEstimate, OverBudget
from runtime.catalogue import load_catalogue
from tenants.models import AuditEntry, Tenant
from tests.service.analytics.factories import make_call, make_task
from tests.service.engine import claim_next_task, run_task
from tests.service.factories import AgentFactory, create_api_client
from tests.service.subagents.team import build_spawn_call
from tests.service.tools.helpers import run_scripted_task

CALL_USD = Decimal("0.00202")


@pytest.fixture
def estimate(tenant):
    """An estimate whose worst case fits once, but not twice, in the cap of each user."""
    estimate = CostEstimate(load_catalogue().models["claude-sonnet-5"], "loop", 1_000, 100, 100, timeout_seconds=60)
    Tenant.objects.update(user_daily_cap_usd=estimate.compute_max_cost(100) * Decimal("1.5"))
    return estimate


def create_ledger(client, user):
    client.post("/api/v1/tasks", {"goal": "Go.", "user": user})
    task = claim_next_task()
    Task.objects.update(budget_usd=1)
    return DatabaseLedger(BudgetScope.from_task(task))


def read_costs(client, query, path="/api/v1/usage"):
    rows = client.get(f"{path}?{query}").json()["results"]
    return [(row.get("user"), Decimal(row["cost_usd"]) / CALL_USD) for row in rows]


def test_a_tenant_sets_only_its_user_cap(api, tenant):
    path = "/api/v1/organisation"

    assert api.patch(path, {"user_daily_cap_usd": "0.5"}).status_code == 200
    assert Decimal(api.get(path).json()["user_daily_cap_usd"]) == Decimal("0.5")
    assert AuditEntry.objects.filter(object_type="tenants.tenant", action="updated").count() == 1
    for body in ({"user_daily_cap_usd": "-1"}, {"daily_cap_usd": "1000"}, {"paused": False}):
        assert api.patch(path, body).status_code == 400
    assert create_api_client(tenant, scopes=["submit"]).patch(path, {"user_daily_cap_usd": None}).status_code == 403
    assert api.patch(path, {"user_daily_cap_usd": None}).json()["user_daily_cap_usd"] is None


def test_the_cap_covers_the_whole_day_and_sub_agents_and_stops_only_that_user(api, team):
    team.script_task("Lead", build_spawn_call("Help"))
    spent_usd = run_task(api, "Lead", user="alice")["tree_cost_usd"]
    assert UserSpend.objects.get().cost_usd == Decimal(spent_usd)
    UserSpend.objects.update(cost_usd=1)
    api.patch("/api/v1/organisation", {"user_daily_cap_usd": "1"})

    error = run_task(api, user="alice")["error"]

    assert error["code"] == "budget_exceeded"
    assert error["message"].startswith("The user's daily cap of $1")
    assert [run_task(api, user=user)["status"] for user in ("bob", None)] == ["completed"] * 2
    UserSpend.objects.update(day=F("day") - timedelta(1))
    assert run_task(api, user="alice")["status"] == "completed"
    UserSpend.objects.filter(day__lt=timezone.now().date()).update(day=F("day") - timedelta(1))
    prune_expired_rows()
    assert list(UserSpend.objects.values_list("day", flat=True)) == [timezone.now().date()]


def test_one_of_eight_concurrent_first_calls_of_a_user_is_admitted(run_in_background, api, other_api, estimate):
    ledgers, barrier = [create_ledger(api, "alice") for _ in range(8)], threading.Barrier(8)

    def reserve_call(ledger):
        barrier.wait()
        return ledger.reserve(estimate)

    errors = [future.exception() for future in [run_in_background(reserve_call, ledger) for ledger in ledgers]]

    assert sorted(type(error).__name__ for error in errors) == ["BudgetBusy"] * 7 + ["NoneType"]
    Tenant.objects.update(user_daily_cap_usd=estimate.compute_max_cost(100))
    assert create_ledger(api, "bob").reserve(estimate)
    assert create_ledger(other_api, "alice").reserve(estimate)


def test_settling_frees_the_unused_part_of_a_reservation(api, estimate):
    ledger = create_ledger(api, "alice")
    reservation = ledger.reserve(estimate)
    with pytest.raises(BudgetBusy):
        ledger.reserve(estimate)

    ledger.settle(reservation, ModelAttempt("model", "provider", cost=reservation.amount / 4), lambda: None)

    assert ledger.reserve(estimate)


def test_an_abandoned_call_is_charged_to_its_user_once(api, estimate):
    ledger = create_ledger(api, "alice")
    reservation = ledger.reserve(estimate)
    LlmCall.objects.update(expires_at=timezone.now())

    settle_abandoned_calls(load_catalogue)
    ledger.settle(reservation, ModelAttempt("model", "provider", cost=reservation.amount), lambda: None)

    spend = UserSpend.objects.get()
    assert spend.cost_usd + spend.held_usd == reservation.amount
    with pytest.raises(OverBudget, match="The user's daily cap"):
        ledger.reserve(estimate)


@pytest.mark.parametrize("user", ["alice", None])
def test_only_a_task_with_a_user_runs_the_caps_statements(api, simulator, estimate, user):
    with CaptureQueriesContext(connection) as queries:
        run_scripted_task(api, simulator, user=user)

    assert any("analytics_userspend" in query["sql"] for query in queries) is bool(user)


def test_usage_by_user_adds_up_before_and_after_the_rollup(api, internal_api, agent, other_tenant):
    other_agent = AgentFactory(tenant=agent.tenant)
    calls = [(agent, "alice", 0), (agent, "alice", 20), (other_agent, "alice", 1), (agent, "alice", 40)]
    calls += [(agent, "bob", 0), (agent, "", 0), (agent, "", 3), (AgentFactory(tenant=other_tenant), "alice", 0)]

    for repeat_count in (1, 2):
        for owner, user, age_days in calls:
            make_call(make_task(owner, user=user), created_at=timezone.now() - timedelta(age_days))
        for _ in range(2):
            expected = [(user, count * repeat_count) for user, count in (("alice", 3), (None, 2), ("bob", 1))]
            assert read_costs(api, "group_by=user&sort=-cost_usd") == expected
            assert read_costs(api, "group_by=user&sort=-cost_usd&limit=1&cursor=2") == expected[2:]
            assert read_costs(api, f"group_by=user&agent={other_agent.pk}") == [("alice", repeat_count)]
            assert len(read_costs(api, "group_by=user,day")) == 6
            assert read_costs(api, "group_by=user&user=alice") == expected[:1]
            assert api.get("/api/v1/usage?user=bob").json()["totals"]["calls"] == repeat_count
            assert len(read_costs(internal_api, "group_by=user", "/api/v1/internal/usage")) == 4
            roll_up_calls()

    assert "user" not in api.get("/api/v1/usage").json()["results"][0]


@pytest.mark.parametrize("query", ["group_by=day,user", "user=alice"])
def test_a_key_with_a_tool_policy_cannot_read_usage_by_user(tenant, query):
    client = create_api_client(tenant, tool_policy={"deny": ["brand.*"]})

    assert (client.get(f"/api/v1/usage?{query}").status_code, client.get("/api/v1/usage").status_code) == (403, 200)
