import json

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from agents.mcp.settings import build_server_config
from agents.models import Approval, McpServer
from runtime.simulator import Call, Say
from tests.service.tools.helpers import (
    build_http_transport,
    get_tool_results,
    list_pending_approvals,
    resume_task,
    run_scripted_task,
    update_fields,
)

MARKUP = "<img src=x onerror=alert(1)>"
APPROVALS_URL = "/admin/agents/approval/"


@pytest.fixture
def waiting_task(api, agent, simulator):
    update_fields(agent, approval={"require": ["product.create"]})
    calls = [Call("product_create", {"name": name, "price": 30}) for name in ("Kettle", MARKUP)]
    return run_scripted_task(api, simulator, Say(calls=calls), goal=f"Add the spring range. {MARKUP}")


@pytest.mark.parametrize(
    ("next_url", "expected_url"),
    [
        ("/admin/agents/task/?a=1", "/admin/agents/task/?a=1"),
        ("//example.com/", APPROVALS_URL),
        ("logout", APPROVALS_URL),
        ("", APPROVALS_URL),
    ],
)
def test_a_decision_redirects_only_to_this_site(waiting_task, api, admin_client, next_url, expected_url):
    url = reverse("admin:agents_approval_approve", args=[list_pending_approvals(api)[0]["id"]])
    assert admin_client.post(url, {"next": next_url}).url == expected_url
    assert Approval.objects.get(status="approved").decided_by == "operator"
    assert "already approved" in admin_client.post(url, follow=True).text


def test_a_get_or_an_overlong_reason_decides_nothing(waiting_task, api, admin_client):
    url = reverse("admin:agents_approval_deny", args=[list_pending_approvals(api)[0]["id"]])
    assert admin_client.get(url).status_code == 405
    assert "Nothing was decided" in admin_client.post(url, {"reason": "x" * 2001}, follow=True).text
    assert len(list_pending_approvals(api)) == 2
    assert (
        "Kettle"
        in admin_client.get(reverse("admin:agents_approval_change", args=[list_pending_approvals(api)[0]["id"]])).text
    )


def test_staff_decide_on_the_approvals_page(admin_page, waiting_task, simulator):
    admin_page.goto("/admin/agents/agent/")
    admin_page.locator("#nav-sidebar").get_by_role("link", name="Approvals").click()
    cards = admin_page.locator("article")
    expect(cards.last).to_contain_text(MARKUP)
    cards.last.get_by_label("Reason").fill("That is no product name.")
    cards.last.get_by_role("button", name="Deny").click()
    expect(cards).to_have_count(1)
    cards.get_by_role("button", name="Approve").click()
    expect(admin_page.get_by_text("No call is waiting for approval.")).to_be_visible()
    admin_page.get_by_role("link", name="Past").click()
    expect(cards.first).to_contain_text("Denied by operator")
    assert resume_task(waiting_task).status == "completed"
    assert "That is no product name." in get_tool_results(simulator)[1]


def test_staff_register_a_server_and_see_what_an_agent_may_do_with_it(admin_page, notes, agent):
    update_fields(agent, tool_policy={"deny": ["leak"]})
    admin_page.goto(f"/admin/agents/mcpserver/add/?tenant={agent.tenant_id}")
    admin_page.get_by_label("Name").fill("Notes")
    admin_page.get_by_label("Tool prefix").fill("notes_")
    admin_page.get_by_label("Transport").fill(
        json.dumps(build_http_transport(notes, Authorization="Bearer plantedquartz"))
    )
    admin_page.get_by_role("button", name="Save", exact=True).click()
    admin_page.get_by_role("button", name="Connect", exact=True).click()
    admin_page.get_by_role("heading", name="Connected", exact=True).wait_for()
    expect(admin_page.get_by_role("row", name="notes_wipe")).to_contain_text("destructive")
    assert "plantedquartz" not in admin_page.content()
    server_page = admin_page.url

    admin_page.goto("/admin/agents/agent/")
    admin_page.get_by_role("link", name="Tool permission diagnostics").click()
    admin_page.get_by_label("Tool name contains").fill("notes")
    admin_page.get_by_role("button", name="Check").click()
    expect(admin_page.get_by_role("row", name="notes_leak")).to_contain_text("The agent policy denies 'leak'.")
    expect(admin_page.get_by_role("row", name="notes_wipe")).to_contain_text("Needs approval")

    admin_page.goto(server_page)
    admin_page.get_by_role("button", name="Disconnect").click()
    expect(admin_page.get_by_role("heading", name="Not connected")).to_be_visible()


@pytest.mark.parametrize(
    ("field", "value", "expected_error"),
    [
        ("transport", "", "type: should be"),
        ("transport", '{"type": "http", "headers": {"X-Key": "plantedquartz"}}', "url: is required"),
        ("transport", '{"plantedquartz', "not valid JSON"),
        ("availability", '{"anyOf": [{}]}', "anyOf[0].kind"),
    ],
)
def test_an_invalid_form_names_the_error_and_echoes_no_secret(admin_client, tenant, field, value, expected_error):
    form = {"tenant": tenant.pk, "name": "New", "transport": '{"type": "stdio", "command": "plantedquartz"}'}
    response = admin_client.post(reverse("admin:agents_mcpserver_add"), form | {field: value})
    assert expected_error in response.context["adminform"].form.errors[field][0]
    assert "plantedquartz" not in response.text


def test_editing_keeps_the_transport_unless_a_new_one_is_given(server, notes, admin_client):
    page = reverse("admin:agents_mcpserver_change", args=[McpServer.objects.get().pk])
    admin_client.post(page, {"name": "Renamed", "enabled": "on"})
    stored = McpServer.objects.get()
    assert (stored.name, stored.managed, stored.connected) == ("Renamed", False, True)
    admin_client.post(page, {"name": "Renamed", "transport": json.dumps(build_http_transport(notes, Key="new"))})
    assert build_server_config(McpServer.objects.get()).transport.headers == {"Key": "new"}
    admin_client.post(reverse("admin:agents_mcpserver_delete", args=[stored.pk]), {"post": "yes"})
    assert not McpServer.objects.exists()
