import html
import re
import uuid

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from playwright.sync_api import expect

from agents.lifecycle.trajectory import EVENT_BATCH_SIZE
from agents.models import Agent, Approval, Product, Task, TraceEvent
from runtime.simulator import Call, Fail
from tenants.models import AuditEntry
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ProductFactory
from tests.service.subagents.team import build_spawn_call

MARKUP = "<img src=x onerror=alert(1)>"


def build_admin_url(page, *arguments):
    return reverse(f"admin:agents_task_{page}", args=arguments)


def extract_poll_url(response):
    match = re.search(r'id="poll" hx-get="([^"]+)"', response.text)
    return match and html.unescape(match[1])


def test_markup_is_escaped_on_every_task_page(api, admin_client, team):
    Agent.objects.filter(name="writer").update(name=MARKUP, approval={"require": ["*"]})
    team.script_task(MARKUP, [Call("product_create", {"name": MARKUP}), build_spawn_call(f"{MARKUP}!", MARKUP)])
    team.script_task(f"{MARKUP}!", Call("product_create", {"name": MARKUP}))
    root = run_task(api, MARKUP, conversation_id=MARKUP)["id"]
    for page in (
        build_admin_url("changelist"),
        build_admin_url("add"),
        build_admin_url("change", root),
        build_admin_url("live", root) + "?after=0",
    ):
        text = admin_client.get(page).text
        assert (MARKUP in text, html.escape(MARKUP) in text) == (False, True), page


@pytest.mark.parametrize(("name", "is_unredacted"), [("pay-the-stranger", True), ("token=pay-the-stranger", False)])
def test_only_a_page_that_shows_a_call_in_full_can_approve_it(api, admin_client, team, name, is_unredacted):
    Agent.objects.update(approval={"require": ["*"]})
    team.script_task("Add it", Call("product_create", {"name": name, "description": "Café\u202e01"}))
    task = run_task(api, "Add it")["id"]
    panel = (
        admin_client.get(build_admin_url("change", task)).text.partition('id="approvals"')[2].partition("</form>")[0]
    )
    approval_url = reverse("admin:agents_approval_change", args=[Approval.objects.get().pk])
    assert (name in panel, ">Approve<" in panel, approval_url in panel) == (
        is_unredacted,
        is_unredacted,
        not is_unredacted,
    )
    approval_page_text = admin_client.get(approval_url).text
    assert (name in approval_page_text, ">Approve<" in approval_page_text) == (True, True)
    assert ("Café\\u202e01" in panel, "Café\\u202e01" in approval_page_text) == (True, True)


def test_a_poll_returns_only_new_events_and_polling_stops_at_the_end(api, admin_client, team):
    task = api.post("/api/v1/tasks", {"goal": "a"}).json()["id"]
    poll = extract_poll_url(admin_client.get(build_admin_url("change", task)))
    assert admin_client.get(poll).status_code == 204
    run_tasks()
    updates = admin_client.get(poll)
    assert re.findall(r'data-type="(\w+)"', updates.text) == ["started", "model_request", "finished"]
    assert extract_poll_url(updates) is None


def test_a_long_timeline_loads_in_batches(api, admin_client, team):
    task = run_task(api)["id"]
    TraceEvent.objects.bulk_create(TraceEvent(task_id=task, type="note") for _ in range(2 * EVENT_BATCH_SIZE))
    next_url, counts = build_admin_url("change", task), []
    while next_url:
        response = admin_client.get(next_url)
        next_url, counts = extract_poll_url(response), [*counts, response.text.count("data-type=")]
    assert counts == [EVENT_BATCH_SIZE, EVENT_BATCH_SIZE, 5]


def test_the_list_takes_as_many_queries_for_thirty_tasks_as_for_one(admin_client, tenant, agent):
    counts = []
    for added_count in (1, 29):
        Task.objects.bulk_create(Task(tenant=tenant, agent=agent, goal="a", simulated=True) for _ in range(added_count))
        with CaptureQueriesContext(connection) as queries:
            assert admin_client.get(build_admin_url("changelist")).text.count(">simulated<") == Task.objects.count()
        counts.append(len(queries))
    assert counts[0] == counts[1]
    response = admin_client.get(build_admin_url("changelist"), {"q": Task.objects.first().pk})
    assert response.context["cl"].result_count == 1


def test_a_truncated_list_links_to_older_tasks(admin_client, tenant, agent, monkeypatch):
    monkeypatch.setattr("common.admin.large_tables.MAX_LISTED_ROWS", 60)
    oldest, *_ = Task.objects.bulk_create(Task(tenant=tenant, agent=agent, goal="a") for _ in range(70))
    older = re.search(r'href="([^"]+)">Go on', admin_client.get(build_admin_url("changelist")).text)[1]
    older_page = admin_client.get(build_admin_url("changelist") + html.unescape(older))
    assert (oldest in older_page.context["cl"].result_list, "Go on" in older_page.text) == (True, False)


@pytest.mark.parametrize(
    ("path_suffix", "status"),
    [("?q=%00", 200), ("?p=999", 200), ("x/change/", 404), (f"{uuid.UUID(int=1)}/live/?after=x", 400)],
)
def test_a_malformed_url_causes_no_server_error(admin_client, path_suffix, status):
    assert admin_client.get(build_admin_url("changelist") + path_suffix).status_code == status


def test_the_form_starts_one_task_for_a_double_click_and_keeps_the_goal_when_refused(admin_client, tenant, agent):
    form = {"agent": agent.pk, "goal": "Count the teapots", "priority": 1, "submission_token": uuid.uuid4()}
    assert admin_client.post(build_admin_url("add"), form).url == admin_client.post(build_admin_url("add"), form).url
    assert Task.objects.values_list("tenant", "source", "priority").get() == (tenant.pk, "admin", 1)
    tenant.max_queued_tasks = 1
    tenant.save()
    error_page = admin_client.post(build_admin_url("add"), form | {"goal": "Count the cups"}).text
    assert ("in its queue" in error_page, "Count the cups" in error_page) == (True, True)


def test_staff_start_a_task_and_control_its_tree_from_its_page(admin_page, team, tenant, use_providers):
    page = admin_page
    use_providers("openai", "anthropic")
    kept_product, deleted_product = (ProductFactory(tenant=tenant, name=name) for name in ("Kept", "Doomed"))
    team.script_task(
        "Tidy up", Fail("rate_limit"), build_spawn_call("Prune"), Call("product_delete", {"id": kept_product.pk})
    )
    team.script_task(
        "Prune", Call("product_delete", {"id": kept_product.pk}), Call("product_delete", {"id": deleted_product.pk})
    )
    page.goto(build_admin_url("add"))
    page.get_by_label("Agent").select_option(label="Acme: default")
    page.get_by_label("Goal").fill("Tidy up")
    page.get_by_role("button", name="Start").click()
    page.locator("summary", has_text="goal").click()
    root = Task.objects.get()

    run_tasks()
    expect(page.get_by_text("failed: rate_limit")).to_be_visible()
    expect(page.get_by_role("navigation", name="Sub-agents")).to_contain_text("waiting approval")
    expect(page.locator("[data-type=submitted] pre")).to_be_visible()
    expect(page.get_by_role("link", name="Ledger", exact=True)).to_have_attribute("href", re.compile(f"task={root.pk}"))
    page.get_by_label("Reason").fill("We still sell it.")
    TraceEvent.objects.create(task=root, type="warning", data={"message": "Meanwhile."})
    expect(page.locator("[data-type=warning]")).to_be_visible()
    page.get_by_role("button", name="Deny").click()
    assert Approval.objects.get().reason == "We still sell it."

    run_tasks()
    page.get_by_role("button", name="Approve").click()
    run_tasks()
    expect(page.locator("#summary")).to_contain_text("waiting approval")
    assert list(Product.objects.all()) == [kept_product]
    assert page.locator("#cost").inner_text() != page.locator("#tree-cost").inner_text()
    page.get_by_role("button", name="Cancel task").click()
    expect(page.locator("#summary")).to_contain_text("Cancelled by operator.")
    expect(page.locator("#poll")).to_have_count(0)
    assert AuditEntry.objects.filter(object_id=root.pk, action="cancelled").exists()


def test_an_open_page_stops_polling_once_its_task_has_ended(admin_page, api, simulator):
    admin_page.goto(build_admin_url("change", api.post("/api/v1/tasks", {"goal": "a"}).json()["id"]))
    expect(admin_page.locator("#poll")).to_be_visible()
    run_tasks()
    expect(admin_page.locator("#poll")).to_have_count(0)
    expect(admin_page.locator("#timeline > li")).to_have_count(TraceEvent.objects.count())


def test_a_page_reports_an_expired_session(admin_page, api):
    admin_page.goto(build_admin_url("change", api.post("/api/v1/tasks", {"goal": "a"}).json()["id"]))
    admin_page.context.clear_cookies()
    expect(admin_page.locator("#offline")).to_be_visible()
    expect(admin_page.locator("[name=password]")).to_have_count(0)
