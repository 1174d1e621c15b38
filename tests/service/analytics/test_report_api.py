from datetime import timedelta
from decimal import Decimal

from django.utils import timezone

from agents.models.agent import get_or_create_default_agent
from analytics.models import SpendCounter
from analytics.reports.rollup import roll_up_calls
from runtime.simulator import Call, Fail
from tests.service.analytics.factories import make_call, make_task
from tests.service.engine import run_task
from tests.service.factories import create_api_client

USAGE_URL, EFFICIENCY_URL = "/api/v1/internal/usage", "/api/v1/internal/cache-efficiency"


def test_the_usage_of_real_tasks_adds_up_to_the_simulators_bill(api, other_api, internal_api, simulator):
    simulator.script(Fail("overloaded"), Call("product_search", {"query": "kettle"}))
    own_task = run_task(api)
    roll_up_calls()
    run_task(other_api)

    global_report, tenant_report = internal_api.get(USAGE_URL).json(), api.get("/api/v1/usage").json()

    totals = global_report["totals"]
    assert (
        sum(Decimal(row["cost_usd"]) for row in global_report["results"])
        == Decimal(totals["cost_usd"])
        == simulator.bill
    )
    assert (totals["calls"], totals["failed_attempts"]) == (len(simulator.requests), 1)
    assert totals["fallbacks"] > 0
    assert tenant_report["totals"]["cost_usd"] == tenant_report["caps"][0]["spent_usd"] == own_task["cost_usd"]
    assert internal_api.get(EFFICIENCY_URL).json()["totals"]["calls"] == totals["calls"] - 1


def test_a_price_change_leaves_the_figures_as_they_were(api, internal_api, simulator, edit_catalogue):
    def raise_prices(catalogue):
        for model in catalogue["models"].values():
            # A retired id has the prices of the model that serves it.
            if not model.get("served_as"):
                model["usd_per_million_tokens"] = {"input": 70, "output": 90}

    first = run_task(api)
    before = internal_api.get(EFFICIENCY_URL).json()
    edit_catalogue(raise_prices)
    roll_up_calls()
    assert internal_api.get(EFFICIENCY_URL).json() == before
    assert Decimal(run_task(api)["cost_usd"]) > 10 * Decimal(first["cost_usd"])


def test_a_tenant_reads_only_its_own_usage(api, agent, other_tenant):
    other_agent = get_or_create_default_agent(other_tenant)
    make_call(make_task(agent))
    make_call(make_task(other_agent), cost_usd=Decimal(9))
    roll_up_calls()
    make_call(make_task(other_agent), cost_usd=Decimal(9))
    for grouping in ("day", "model", "tenant", ""):
        response = api.get("/api/v1/usage", {"group_by": grouping})
        body = response.json()
        assert [body["totals"]["cost_usd"], *(row["cost_usd"] for row in body["results"])] == ["0.00202"] * 2
        assert "Globex" not in response.text
    for query in ({"tenant": other_tenant.pk}, {"agent": other_agent.pk}):
        assert list(api.get("/api/v1/usage", query).json()["error"]["fields"]) == list(query)
    assert create_api_client(agent.tenant, scopes=["approve"]).get("/api/v1/usage").status_code == 403


def test_following_next_gives_every_row_once(internal_api, agent):
    for days_ago in range(5):
        make_call(make_task(agent), created_at=timezone.now() - timedelta(days_ago))
    days, url = [], f"{USAGE_URL}?limit=2&group_by=day"
    while url:
        body = internal_api.get(url).json()
        days += [row["day"] for row in body["results"]]
        url = body["next"]
    assert days == [str(timezone.now().date() - timedelta(days_ago)) for days_ago in range(4, -1, -1)]


def test_yesterdays_spend_uses_none_of_todays_cap(api, tenant):
    SpendCounter.objects.create(tenant=tenant, day=timezone.now().date() - timedelta(1), day_usd=Decimal(99))
    (cap,) = api.get("/api/v1/usage").json()["caps"]
    assert (cap["period"], cap["cap_usd"], cap["spent_usd"], cap["share"]) == ("day", "100", "0", 0)
