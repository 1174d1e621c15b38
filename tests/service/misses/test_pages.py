"""The cache-miss panel, list and endpoint, and the cost preview in the routing form."""

from decimal import Decimal

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from analytics.models import CacheMiss
from analytics.templatetags.figures import dollars
from kernova_site.tasks import diagnose_cache_misses
from routing.policies import save_policy
from tenants import audit
from tests.service.factories import ACTOR, StaffFactory
from tests.service.misses.test_job import make_cold_call
from tests.service.misses.workload import Workload, generate_text
from tests.service.routing.helpers import get_editor_url

PANEL_URL, LIST_URL = reverse("analytics-cache-misses"), reverse("admin:analytics_cachemiss_changelist")
API_URL = "/api/v1/internal/cache-misses"


@pytest.fixture
def workload(simulator, api, agent):
    """A first use, and then a miss after an edit."""
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5"}})
    workload = Workload(simulator, api, agent)
    workload.run(synthesize=False)
    audit.update_instance(ACTOR, workload.playbook, {"name": "<b>Refunds</b>", "content": generate_text(1500, 9)})
    workload.run(synthesize=False)
    return workload


def test_only_internal_admins_see_misses(client, api):
    client.force_login(StaffFactory())
    assert [client.get(url).status_code for url in (PANEL_URL, LIST_URL)] == [302, 302]
    assert api.get(API_URL).status_code == 403


def test_the_endpoint_gives_totals_and_pages_of_misses_with_their_edits(workload, internal_api, other_tenant):
    assert internal_api.get(API_URL).json()["pending_calls"] == 6
    diagnose_cache_misses.run()
    first = internal_api.get(API_URL, {"limit": 1}).json()
    second = internal_api.get(first["next"]).json()
    (changed,), (cold,) = first["results"], second["results"]
    assert (changed["cause"], changed["edit"]["object_name"]) == ("reference_changed", "<b>Refunds</b>")
    assert (cold["cause"], cold["edit"], second["next"]) == ("first_use", None, None)
    assert [total["cause"] for total in first["causes"]] == ["first_use", "reference_changed"]
    assert Decimal(first["totals"]["cost_usd"]) == Decimal(changed["cost_usd"]) + Decimal(cold["cost_usd"]) > 0
    assert internal_api.get(API_URL, {"cause": "first_use"}).json()["results"] == [cold]
    assert internal_api.get(API_URL, {"tenant": other_tenant.pk}).json()["causes"] == []


@pytest.mark.parametrize(
    "query",
    [{"start": "May"}, {"start": "2027-01-02", "end": "2027-01-01"}, {"cause": "luck"}, {"sort": "x"}, {"cursor": "x"}],
)
def test_a_wrong_filter_is_named(internal_api, query):
    response = internal_api.get(API_URL, query)
    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, list(query)[:1])


def test_the_panel_takes_the_consoles_query_string(admin_client):
    assert "No misses in this period" in admin_client.get(PANEL_URL, {"sort": "-calls", "page": 2}).text
    assert "start: &#x27;May&#x27; is not a date" in admin_client.get(PANEL_URL, {"start": "May"}).text


def test_pagination_lists_every_miss_once(admin_client, agent, django_assert_max_num_queries):
    calls = [make_cold_call(agent) for _ in range(60)]
    diagnose_cache_misses.run()
    with django_assert_max_num_queries(15):
        first = admin_client.get(LIST_URL).context
    second = admin_client.get(LIST_URL, {"before": first["next_cursor"]}).context
    assert sorted(miss.call_id for miss, _ in first["misses"] + second["misses"]) == [call.pk for call in calls]


def test_the_list_keeps_its_edit_when_another_filter_changes(admin_page, workload):
    diagnose_cache_misses.run()
    admin_page.goto(f"{LIST_URL}?edit={CacheMiss.objects.get(cause='reference_changed').edit_id}")
    admin_page.select_option("#filter-phase", "loop")
    admin_page.wait_for_url("**phase=loop*")
    expect(admin_page.locator("#misses tbody tr")).to_have_count(1)


def test_the_console_links_a_cause_to_its_call_and_its_edit(admin_page, workload):
    page = admin_page
    page.goto(reverse("admin:analytics_cacheefficiency_changelist"))
    expect(page.locator("#pending-misses")).to_contain_text("6 recent calls are not included yet")
    diagnose_cache_misses.run()
    expect(page.locator("#pending-misses")).to_be_hidden(timeout=15_000)
    page.get_by_role("link", name="Business reference changed").click()
    expect(page.locator("#misses tbody tr")).to_have_count(1)
    page.get_by_role("link", name="test updated playbook “<b>Refunds</b>”").click()
    expect(page.locator("#content")).to_contain_text("agents.playbook")


def test_the_routing_form_reprices_as_it_is_edited(admin_page, workload):
    page, spent = admin_page, workload.simulator.bill
    page.goto(get_editor_url(workload.agent))
    total = page.locator("#repricing .kn-total td")
    expect(total).to_have_text([dollars(spent)] * 2)
    page.get_by_role("group", name="Task execution").get_by_label("Model", exact=True).select_option("claude-opus-5")
    expect(page.locator("#repricing")).to_contain_text("claude-sonnet-5 → claude-opus-5")
    expect(page.locator("#repricing .kn-badge")).to_contain_text("+1")
    page.get_by_label("Task budget (USD)").fill("0.02")
    expect(page.locator("#tasks-at-budget td")).to_have_text(["0", "2"])
    assert workload.simulator.bill == spent
