import uuid

import pytest
from playwright.sync_api import expect

from agents.models import Product, Task
from runtime.catalogue.pricing import format_usd
from runtime.simulator import BrokenStream, Call, Say
from tenants.models import AuditEntry
from tests.service.conftest import open_page
from tests.service.engine import run_tasks
from tests.service.factories import ProductFactory

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page_url(admin_client, agent):
    return admin_client.get("/admin/playground/", {"agent": agent.pk, "user": "ada & co"}).url


def test_messages_are_audited_tasks_of_one_conversation_and_a_double_click_sends_one(admin_client, page_url, simulator):
    first_message = {"message": "One.", "submission_token": uuid.uuid4()}
    for message in (first_message, first_message, {"message": "Two."}):
        assert admin_client.post(page_url, message).context["new_turn"]["goal"] == message["message"]
    first, second = Task.objects.order_by("created_at")
    assert (first.goal, first.user, first.conversation_id) == ("One.", "ada & co", second.conversation_id)
    assert AuditEntry.objects.filter(action="started", object_id=str(second.pk)).exists()


def test_a_turn_shows_its_calls_cost_and_text_without_markup(admin_client, page_url, simulator):
    simulator.script(Say(f"Looking {MARKUP}", [Call("product_search", {"query": MARKUP})]), MARKUP, MARKUP)
    admin_client.post(page_url, {"message": MARKUP})
    run_tasks()
    html = admin_client.get(page_url).text
    assert MARKUP not in html
    assert html.index("Looking &lt;img") < html.index("product.search") < html.index("data-result>&lt;img")
    assert f"${format_usd(Task.objects.get().cost_usd)}" in html


def test_a_turn_is_sent_again_only_after_it_changes(admin_client, page_url):
    admin_client.post(page_url, {"message": "One."})
    [turn] = admin_client.get(page_url).context["turns"]
    turn_url = f"/admin/playground/{turn['task'].pk}/?digest={turn['digest']}"
    assert admin_client.get(turn_url).status_code == 204
    assert admin_client.post(f"/admin/agents/task/{turn['task'].pk}/cancel/", {"next": page_url}).url == page_url
    assert "Cancelled by" in admin_client.get(turn_url).text


def test_a_conversation_shows_no_task_of_another_organisation(admin_client, page_url, other_api):
    other_api.post("/api/v1/tasks", {"goal": "Theirs.", "conversation_id": page_url.rpartition("=")[2]})
    assert admin_client.get(page_url).context["turns"] == []


@pytest.mark.parametrize("query", [{"agent": "x"}, {"user": ".."}, {"conversation": "x"}])
def test_an_invalid_query_is_reported_and_starts_nothing(admin_client, agent, query):
    valid_query = {"agent": agent.pk, "conversation": uuid.uuid4()}
    response = admin_client.post("/admin/playground/", {"message": "One."}, query_params=valid_query | query)
    assert list(response.context["form"].errors) == list(query)
    assert not Task.objects.exists()


def test_a_refused_message_is_kept_with_the_reason(admin_client, page_url, tenant):
    tenant.max_queued_tasks = 1
    tenant.save()
    admin_client.post(page_url, {"message": "One."})
    html = admin_client.post(page_url, {"message": "Two."}).text
    assert "in its queue" in html
    assert ">Two.</textarea>" in html


def test_a_chat_in_a_browser(browser, kernova, admin_client, agent, simulator):
    product, other_product = ProductFactory.create_batch(2, tenant=agent.tenant)
    simulator.script(Say("Deleting it.", [Call("product_delete", {"id": product.pk})]), "Deleted.", "Deleted.")
    server, session = kernova("serve", "--port", "0").wait_until_ready(), admin_client.cookies["sessionid"]
    with open_page(browser, server.url) as page:
        page.context.add_cookies([{"name": session.key, "value": session.value, "url": server.url}])
        page.goto("/admin/")
        page.locator("#nav-sidebar").get_by_role("link", name="Playground").click()
        page.get_by_label("Organisation and agent").select_option(str(agent.pk))
        page.get_by_role("button", name="New conversation").click()
        page.get_by_label("Message").fill("Delete it.")
        page.get_by_label("Message").press("Enter")
        expect(page.get_by_label("Message")).to_have_value("")
        expect(page.get_by_label("Message")).to_be_focused()
        page.get_by_text("Edit the arguments").click()
        page.get_by_label("Arguments").fill(f'{{"id": {other_product.pk}}}')
        page.get_by_role("button", name="Approve").click()
        first_turn, second_turn = (page.locator(".kn-turn").nth(index) for index in range(2))
        expect(first_turn.locator("footer")).to_contain_text("completed")
        expect(first_turn.locator("summary")).to_have_text("product.delete ok")
        expect(first_turn.locator("[data-cost]")).to_have_text(f"${format_usd(Task.objects.get().cost_usd)}")
        assert Product.objects.get() == product

        simulator.reset()
        simulator.script(BrokenStream("stall", reply=Say(MARKUP * 2, chunk_characters=len(MARKUP))))
        page.get_by_label("Message").fill("Go on.")
        page.get_by_role("button", name="Send").click()
        expect(second_turn.locator(".kn-reply")).to_have_text(MARKUP)
        page.set_viewport_size({"width": 375, "height": 700})
        page.reload()
        expect(second_turn.locator(".kn-reply")).to_have_text(MARKUP)
        expect(first_turn.locator(".kn-reply").first).to_have_text("Deleting it.")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.get_by_role("button", name="Cancel").click()
        expect(second_turn.locator("footer")).to_contain_text("cancelled")
