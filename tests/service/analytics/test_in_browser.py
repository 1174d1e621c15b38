import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from agents.models.agent import get_or_create_default_agent
from tests.service.analytics.factories import make_cache_metrics, make_call, make_task

CHART_DATA_SCRIPT = (
    "Chart.getChart(document.querySelector('canvas[data-chart]'))?.data.datasets.map(set => set.data.at(-1))"
)


@pytest.fixture
def calls(admin_page, agent, other_tenant):
    make_call(make_task(agent), model="kimi-k3", cost_usd=Decimal(3), input_tokens=2000)
    make_call(make_task(agent), cost_usd=Decimal(2))
    make_call(make_task(get_or_create_default_agent(other_tenant)), cost_usd=Decimal(4))


def wait_for_rows(page, count):
    page.locator(f"#rows tbody:has(tr:nth-child({count}):last-child)").wait_for()
    page.locator(".htmx-request, .htmx-settling").first.wait_for(state="detached")


def test_the_efficiency_console_filters_sorts_exports_and_drills_down(admin_page, calls, tenant):
    page = admin_page
    page.goto("/admin/")
    page.locator(".kn-headlines").get_by_role("link", name="Cache Efficiency").click()
    wait_for_rows(page, 3)
    # The rows show before the page's scripts have run.
    page.wait_for_load_state()
    page.evaluate("window.notReloaded = true")

    page.select_option("#filter-tenant", label="Acme")
    wait_for_rows(page, 2)
    assert f"tenant={tenant.pk}" in page.url
    assert "model=" not in page.url
    assert page.evaluate(CHART_DATA_SCRIPT) == [0.006, 0.00404]

    page.get_by_role("link", name=re.compile("^Hit rate")).click()
    page.locator("#rows tbody tr:first-child", has_text="claude-sonnet-5").wait_for()
    assert "sort=-hit_rate" in page.url
    assert page.evaluate("window.notReloaded")

    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 3

    page.go_back()
    page.locator("#rows tbody tr:first-child", has_text="kimi-k3").wait_for()
    page.locator("#rows tbody a").first.click()
    page.locator("#calls").wait_for()
    assert page.locator("#calls tbody tr").count() == 1
    page.locator("#calls a.kn-id").click()
    page.wait_for_url("**/agents/task/**")


def test_the_efficiency_console_shows_the_tokens_that_scripts_and_encoding_saved(admin_page, agent):
    for script_tokens in (0, 9_000):
        metrics = make_cache_metrics("p1", "t1", script_tokens=script_tokens, encoded_tokens=350)
        make_call(make_task(agent), cache_metrics=metrics)
    admin_page.goto("/admin/analytics/cacheefficiency/")
    expect(admin_page.locator("#script-tokens")).to_have_text("9,000")
    expect(admin_page.locator("#encoded-tokens")).to_have_text("700")


def test_the_usage_page_regroups_names_a_bad_period_and_fits_a_phone(admin_page, calls):
    page = admin_page
    page.goto("/admin/analytics/usage/")
    assert page.inner_text("#spend") == "$9.00"

    page.get_by_label("Grouping").get_by_role("link", name="Day").click()
    wait_for_rows(page, 1)
    assert page.evaluate(CHART_DATA_SCRIPT) == [6, 3]

    page.set_viewport_size({"width": 375, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator(".kn-sortable thead tr").evaluate("links => links.scrollWidth <= links.clientWidth")

    page.fill("#filter-start", "2999-01-01")
    page.click("#filter-apply")
    assert "after its end" in page.inner_text("#filter-errors")


def test_an_expired_session_redirects_to_the_login_page(admin_page, calls):
    admin_page.goto("/admin/analytics/usage/")
    admin_page.context.clear_cookies()
    admin_page.get_by_role("link", name="7 days").click()
    admin_page.wait_for_url("**/admin/login/**")


@pytest.mark.parametrize("fail", [lambda route: route.abort(), lambda route: route.fulfill(status=502, body="Down")])
def test_a_failed_request_keeps_the_figures_and_marks_them_as_stale(admin_page, calls, fail):
    page = admin_page
    page.goto("/admin/analytics/usage/")
    page.route("**/usage/?*", fail, times=1)
    page.get_by_role("link", name="7 days").click()
    expect(page.locator("#report-failed")).to_be_visible()
    assert (page.inner_text("#spend"), page.url.partition("?")[2]) == ("$9.00", "")

    page.get_by_role("link", name="7 days").click()
    expect(page.locator("#report-failed")).to_be_hidden()
    assert all(re.search("Failed to (load resource|fetch)", problem) for problem in page.errors)
    page.errors.clear()
