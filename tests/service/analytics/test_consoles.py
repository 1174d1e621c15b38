import csv
import io
import uuid
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from agents.models import Approval
from analytics.models import SpendCounter
from analytics.reports.rollup import roll_up_calls
from runtime.simulator import Fail
from tests.service.analytics.factories import make_call, make_task
from tests.service.engine import run_task
from tests.service.factories import AgentFactory, TenantFactory

EFFICIENCY_URL = reverse("admin:analytics_cacheefficiency_changelist")
USAGE_URL = reverse("admin:analytics_usage_changelist")
CALLS_URL = reverse("admin:analytics_llmcall_changelist")
UNKNOWN_ID = str(uuid.UUID(int=7))
INVALID_FILTERS = [
    ({"start": "2026-02-30"}, "start", "2026-02-30"),
    ({"end": "0001-01-01"}, "end", "0001-01-01"),
    ({"start": "2026-03-02", "end": "2026-03-01"}, "start", "after its end on 2026-03-01"),
    ({"start": "2020-01-01", "end": "2026-03-01"}, "start", "longer than 366 days"),
    ({"colour": "red"}, "colour", "colour"),
    ({"tenant": "acme"}, "tenant", "is not an id"),
    ({"tenant": UNKNOWN_ID}, "tenant", UNKNOWN_ID),
    ({"agent": UNKNOWN_ID}, "agent", UNKNOWN_ID),
    ({"model": "gpt-0"}, "model", "gpt-0"),
    ({"phase": "lunch"}, "phase", "lunch"),
    ({"sort": "-colour"}, "sort", "colour"),
    ({"model": ["kimi-k3", "kimi-k3"]}, "model", "once"),
]


@pytest.mark.parametrize(
    "url", [EFFICIENCY_URL, USAGE_URL, "/api/v1/internal/cache-efficiency", "/api/v1/internal/usage"], ids=range(4)
)
def test_a_bad_filter_gets_a_message_that_names_it(admin_client, url):
    for query, name, cause in INVALID_FILTERS:
        response = admin_client.get(url, query)
        assert response.status_code == 400, query
        is_api = url.startswith("/api")
        message = response.json()["error"]["message"] if is_api else " ".join(response.context["filters"].error_lines)
        assert name in message
        assert cause in message


def test_the_calls_list_names_an_invalid_filter(admin_client):
    for name, value in [("task", "x"), ("task", UNKNOWN_ID), ("only", "x"), ("before", "x"), ("before", "9" * 30)]:
        response = admin_client.get(CALLS_URL, {name: value})
        assert response.status_code == 400
        assert response.context["filters"].error_lines[0].startswith(f"{name}: ")


@pytest.mark.parametrize("url", [EFFICIENCY_URL, USAGE_URL, CALLS_URL, "/admin/"])
def test_an_empty_period_says_what_to_do_next(admin_client, url):
    assert "run a task with" in admin_client.get(url).text


def test_the_console_reports_the_number_of_excluded_calls(admin_client, agent):
    task = make_task(agent)
    make_call(task)
    make_call(task, status="failed", reason="timeout", billing="unknown")
    make_call(task, cache_metrics=None)
    make_call(task, billing="estimated")
    page = admin_client.get(EFFICIENCY_URL).text
    for expected_text in ("on 1 measured call<", ">1 failed attempt<", "2 calls without measurements"):
        assert expected_text in page


@pytest.mark.parametrize(
    ("url", "query"), [(EFFICIENCY_URL, {}), (USAGE_URL, {}), (USAGE_URL, {"group_by": "day,agent"})], ids=range(3)
)
def test_every_heading_sorts_its_table(admin_client, agent, url, query):
    make_call(make_task(agent))
    page = admin_client.get(url, query).context
    for heading in [*page["label_headings"].values(), *page["headings"]]:
        assert admin_client.get(url, query | {"sort": heading["sort"]}).status_code == 200, heading["title"]


def test_rows_sort_both_ways_with_missing_values_last_and_a_loss_is_negative(admin_client, agent):
    make_call(make_task(agent), model="saves", cost_usd=Decimal(2))
    make_call(make_task(agent), model="loses", cache_read_tokens=0, cost_usd=Decimal(1))
    make_call(make_task(agent, "failed"), model="unfinished", cache_read_tokens=100)

    def get_sorted_models(sort):
        return [row.labels["model"] for row in admin_client.get(EFFICIENCY_URL, {"sort": sort}).context["report"].rows]

    assert get_sorted_models("net_saving_usd") == ["loses", "unfinished", "saves"]
    assert get_sorted_models("completed_task_cost_usd") == ["loses", "saves", "unfinished"]
    assert get_sorted_models("-completed_task_cost_usd") == ["saves", "loses", "unfinished"]
    assert get_sorted_models("-model") == ["unfinished", "saves", "loses"]
    assert "−$0.000100" in admin_client.get(EFFICIENCY_URL).text


@pytest.mark.parametrize("url", [EFFICIENCY_URL, USAGE_URL])
def test_names_are_escaped_in_html_and_in_csv(admin_client, tenant, url):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", '<b>é";=1']
    for name in names:
        make_call(make_task(AgentFactory(tenant=tenant, name=name)), cache_read_tokens=0)
    assert "<b>" not in admin_client.get(url).text
    rows = list(csv.DictReader(io.StringIO(admin_client.get(url, {"format": "csv"}).content.decode("utf-8-sig"))))
    assert {row["agent"] for row in rows} == {*(f"'{name}" for name in names[:-1]), names[-1]}
    column, expected_value = ("net_saving_usd", "-0.0001") if url == EFFICIENCY_URL else ("cost_usd", "0.00202")
    assert {row[column] for row in rows} == {expected_value}


def test_pages_and_the_export_contain_every_row_once(admin_client, agent):
    task = make_task(agent)
    for number in range(55):
        make_call(task, model=f"model-{number}")
    pages = [admin_client.get(EFFICIENCY_URL, {"page": page}) for page in (1, 2, 3)]
    assert len({row.labels["model"] for page in pages for row in page.context["report"].rows}) == 55
    assert [len(page.context["report"].rows) for page in pages] == [50, 5, 0]
    assert "There is no page 3" in pages[2].text
    assert len(admin_client.get(EFFICIENCY_URL, {"format": "csv", "page": 2}).text.splitlines()) == 56


def test_the_number_of_queries_does_not_grow_with_the_rows(admin_client):
    apis = ["/api/v1/internal/usage", "/api/v1/internal/cache-efficiency"]
    urls = [
        EFFICIENCY_URL,
        USAGE_URL,
        f"{EFFICIENCY_URL}?format=csv",
        f"{USAGE_URL}?format=csv",
        CALLS_URL,
        "/admin/",
        *apis,
    ]

    def add_tenants(count):
        for number in range(count):
            agent = AgentFactory()
            make_call(make_task(agent), created_at=timezone.now() - timedelta(number))
            waiting = make_task(agent, "waiting_approval")
            make_call(waiting, model=f"model-{number}")
            Approval.objects.create(tenant=agent.tenant, task=waiting, arguments={}, expires_at=timezone.now())
            SpendCounter.objects.create(tenant=agent.tenant, day=timezone.now().date(), day_usd=Decimal(90))
        roll_up_calls()

    def count_queries(url):
        with CaptureQueriesContext(connection) as captured:
            assert admin_client.get(url).status_code == 200
        return len(captured)

    add_tenants(2)
    # The first request of a process also loads the model catalogue.
    count_queries("/admin/")
    baseline_counts = {url: count_queries(url) for url in urls}
    add_tenants(12)
    assert {url: count_queries(url) for url in urls} == baseline_counts


def test_the_overview_shows_spend_tasks_providers_approvals_and_warnings(admin_client, api, agent, simulator):
    simulator.script(Fail("overloaded"), "Done.")
    task = run_task(api)
    waiting = make_task(agent, "waiting_approval")
    Approval.objects.create(tenant=agent.tenant, task=waiting, tool="x.delete", arguments={}, expires_at=timezone.now())
    make_call(waiting, status="failed", billing="unknown", cost_usd=Decimal(1), reserved_usd=Decimal(1))
    SpendCounter.objects.update(day_usd=Decimal(85))

    response = admin_client.get("/admin/")

    assert response.context["today"]["cost_usd"] == Decimal(task["cost_usd"]) + 1
    assert {status: n for status, n in response.context["task_counts"] if n} == {"completed": 1, "waiting_approval": 1}
    for expected_text in (
        "1 cooldown",
        "x.delete",
        "Acme has used 85% of its cap today",
        "1 attempt had an unknown outcome",
    ):
        assert expected_text in response.text


def test_the_overview_warns_of_a_refused_key_and_not_of_an_erased_organisation(admin_client, api, simulator):
    simulator.script(Fail("auth"), "Done.")
    run_task(api)
    TenantFactory(paused=True, erasure_started_at=timezone.now())

    warnings = [notice.message for notice in admin_client.get("/admin/").context["warnings"]]

    assert any("is being skipped" in message for message in warnings)
    assert not any("paused" in message for message in warnings)


def test_the_overview_warns_when_no_provider_is_set_up(admin_client, use_providers):
    use_providers()
    assert "No provider is set up, so tasks fail" in admin_client.get("/admin/").text


@pytest.mark.parametrize("simulated", [True, False])
def test_every_admin_page_says_when_it_is_simulated(admin_client, client, settings, agent, simulated):
    settings.KERNOVA_SIMULATED = simulated
    urls = ["/admin/", USAGE_URL, "/admin/routing/agentrouting/", "/admin/agents/agent/", "/admin/agents/agent/add/"]
    urls.append(reverse("admin:agents_task_change", args=[make_task(agent).pk]))
    for response in [client.get("/admin/login/"), *map(admin_client.get, urls)]:
        assert ("Replies and costs are not real" in response.text) == simulated, response.request["PATH_INFO"]
