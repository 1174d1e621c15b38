"""Calls without a task in the caps, the reports, retention and erasure."""

import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from analytics.ledger.abandoned import settle_abandoned_calls
from analytics.misses.job import diagnose_calls
from analytics.models import LlmCall, SeenVersion, SpendCounter, UserSpend, UserTotal
from analytics.reports.rollup import roll_up_calls
from kernova_site.operations.erasure import erase_tenant
from kernova_site.operations.retention import prune_expired_rows
from runtime.billing.attempts import ModelAttempt
from runtime.budget import OverBudget
from runtime.catalogue import load_catalogue
from tenants.models import Tenant
from tests.service.analytics.factories import make_cache_metrics, make_call, make_task
from tests.service.engine import run_task
from tests.service.factories import AgentFactory
from tests.service.gateway_ledger.client_app import ClientApp, advance_time, build_ledger
from tests.service.routing.helpers import get_policy_url
from tests.service.users.test_spend import create_ledger, estimate  # noqa: F401

ERASED_COLUMNS = ("end_user", "request_id", "cache_metrics", "prefix_key", "turn_key")
ERASED_VALUES = ("", "", None, None, None)


@pytest.fixture
def app(simulator, agent):
    return ClientApp(agent, user="alice")


def read_identifiers(call):
    return LlmCall.objects.values_list(*ERASED_COLUMNS).get(pk=call.pk)


def test_one_cap_covers_concurrent_tasks_and_gateway_calls(run_in_background, api, agent, other_tenant, estimate):  # noqa: F811
    ledgers = [ledger for _ in range(4) for ledger in (create_ledger(api, "alice"), build_ledger(agent, "alice"))]
    barrier = threading.Barrier(8)

    def reserve_call(ledger):
        barrier.wait()
        return ledger.reserve(estimate)

    errors = [future.exception() for future in [run_in_background(reserve_call, ledger) for ledger in ledgers]]

    assert sorted(type(error).__name__ for error in errors) == ["BudgetBusy"] * 7 + ["NoneType"]
    assert build_ledger(agent, "bob").reserve(estimate)
    assert build_ledger(AgentFactory(tenant=other_tenant), "alice").reserve(estimate)


def test_an_abandoned_call_is_charged_to_its_user_once(api, agent, estimate):  # noqa: F811
    ledger = build_ledger(agent, "alice")
    reservation = ledger.reserve(estimate)
    LlmCall.objects.update(expires_at=timezone.now())

    settle_abandoned_calls(load_catalogue)
    ledger.settle(reservation, ModelAttempt("model", "provider", cost=reservation.amount), lambda: None)

    spend = UserSpend.objects.get()
    assert (spend.cost_usd + spend.held_usd, SpendCounter.objects.get().reserved_usd) == (reservation.amount, 0)
    with pytest.raises(OverBudget, match="The user's daily cap"):
        create_ledger(api, "alice").reserve(estimate)


def test_an_abandoned_call_is_estimated_without_a_cache_entry_that_has_expired(app, simulator):
    app.send_turn()
    advance_time(simulator, 400)
    call = app.send_turn()
    LlmCall.objects.filter(pk=call.pk).update(status="reserved", expires_at=timezone.now())

    settle_abandoned_calls(load_catalogue)

    assert abs(LlmCall.objects.get(pk=call.pk).cost_usd / call.cost_usd - 1) < Decimal("0.1")


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite runs each statement separately.")
def test_a_call_with_a_user_takes_three_round_trips(transactional_db, agent, estimate):  # noqa: F811
    build_ledger(agent).reserve(estimate)
    ledger = build_ledger(agent, "alice")

    with CaptureQueriesContext(connection) as queries:
        ledger.settle(ledger.reserve(estimate), ModelAttempt("model", "provider"), lambda: None)

    assert len([query for query in queries if query["sql"] != "ROLLBACK"]) == 3


def test_reports_include_gateway_calls_and_keep_them_out_of_task_figures(app, api, internal_api, simulator):
    task_usd = Decimal(run_task(api, user="alice", synthesize=False)["cost_usd"])
    call = app.send_turn()
    assert (call.end_user, call.policy_version, call.request_id[:4]) == ("alice", 3, "req_")

    for _ in range(2):
        (usage,) = api.get("/api/v1/usage?group_by=user").json()["results"]
        assert (usage["user"], Decimal(usage["cost_usd"])) == ("alice", simulator.bill)
        assert Decimal(api.get("/api/v1/usage?phase=gateway").json()["totals"]["cost_usd"]) == call.cost_usd
        rows = {row["phase"]: row for row in internal_api.get("/api/v1/internal/cache-efficiency").json()["results"]}
        assert Decimal(rows["loop"]["completed_task_cost_usd"]) == task_usd
        gateway_row = rows["gateway"]
        assert (gateway_row["completed_task_cost_usd"], gateway_row["prefix_versions"]) == (None, 1)
        assert 'phase="gateway"' in internal_api.get("/metrics").text
        roll_up_calls()


def test_the_stored_versions_of_client_prompts_are_bounded(agent, monkeypatch):
    monkeypatch.setattr("analytics.reports.measures._GATEWAY_DIGEST_LENGTH", 1)
    task = make_task(agent)
    for index in range(40):
        make_call(task, phase="gateway", cache_metrics=make_cache_metrics(prefix=str(index), tools=None))
    LlmCall.objects.update(task=None)

    assert roll_up_calls() == 40
    assert 10 < SeenVersion.objects.count() <= 16


def test_the_pages_show_calls_without_a_task(app, agent, admin_client, internal_api):
    call, embedding = app.send_turn(), make_call(make_task(agent), phase="embedding", cache_metrics=None)
    LlmCall.objects.update(task=None)
    diagnose_calls(load_catalogue())

    for name in ("llmcall", "cachemiss"):
        assert f"?request_id={call.request_id}" in admin_client.get(reverse(f"admin:analytics_{name}_changelist")).text
    urls = [reverse("admin:analytics_llmcall_change", args=[row.pk]) for row in (call, embedding)]
    urls += [reverse(f"admin:analytics_{name}_changelist") for name in ("usage", "cacheefficiency")]
    assert [admin_client.get(url).status_code for url in [*urls, reverse("admin:index")]] == [200] * 5
    (miss,) = internal_api.get("/api/v1/internal/cache-misses?phase=gateway").json()["results"]
    assert (miss["task_id"], miss["request_id"]) == (None, call.request_id)


def test_a_request_id_finds_its_calls_in_any_period(app, simulator, admin_client):
    call = app.send_turn()
    advance_time(simulator, 90 * 86_400)
    app.send_turn()

    page = admin_client.get(reverse("admin:analytics_llmcall_changelist"), {"request_id": f" {call.request_id} "})

    assert page.context["calls"] == [call]


def test_the_cost_preview_states_the_gateway_spend_that_it_omits(app, api, agent, internal_api):
    call = app.send_turn()
    task_usd = Decimal(run_task(api)["cost_usd"])
    roll_up_calls()

    preview = internal_api.post(f"{get_policy_url(agent)}/preview", {}).json()

    assert (preview["tasks"], Decimal(preview["saved"]["cost_usd"])) == (1, task_usd)
    assert (preview["gateway_calls"], Decimal(preview["gateway_cost_usd"])) == (1, call.cost_usd)


def test_erasing_a_user_covers_settled_calls_and_calls_in_flight(app, api, agent, other_tenant, estimate):  # noqa: F811
    Tenant.objects.update(user_daily_cap_usd=None)
    call, other_call = app.send_turn(), ClientApp(AgentFactory(tenant=other_tenant), user="alice").send_turn()
    ledger = build_ledger(agent, "alice")
    reservation = ledger.reserve(estimate)
    roll_up_calls()

    assert api.delete("/api/v1/users/alice").status_code == 204
    ledger.settle(reservation, ModelAttempt("model", "provider", cost=reservation.amount), lambda: None)
    roll_up_calls()
    diagnose_calls(load_catalogue())

    assert (read_identifiers(call), read_identifiers(other_call)[0]) == (ERASED_VALUES, "alice")
    for model in (UserSpend, UserTotal):
        assert set(model.objects.values_list("tenant", flat=True)) == {other_tenant.pk}
    (usage,) = api.get("/api/v1/usage?group_by=user").json()["results"]
    assert (usage["user"], Decimal(usage["cost_usd"])) == (None, call.cost_usd + reservation.amount)
    assert api.delete("/api/v1/users/alice").status_code == 404


def test_erasing_a_tenant_keeps_only_the_costs_of_its_calls(app, tenant, other_tenant):
    call, other_call = app.send_turn(), ClientApp(AgentFactory(tenant=other_tenant)).send_turn()

    erase_tenant(tenant)

    assert read_identifiers(call) == ERASED_VALUES
    assert LlmCall.objects.get(pk=call.pk).cost_usd == call.cost_usd
    assert read_identifiers(other_call)[1] == other_call.request_id


def test_prompt_hashes_expire_with_the_history(app, simulator, settings):
    old_call = app.send_turn()
    advance_time(simulator, timedelta(settings.KERNOVA_HISTORY_DAYS + 1).total_seconds())
    new_call = app.send_turn()
    assert prune_expired_rows()["gateway_prompt_hashes"] == 0
    roll_up_calls()
    diagnose_calls(load_catalogue())

    assert prune_expired_rows()["gateway_prompt_hashes"] == 1
    assert read_identifiers(old_call) == ("alice", old_call.request_id, None, None, None)
    assert read_identifiers(new_call)[2] == new_call.cache_metrics
