"""Deleting an agent, changing the default agent or revoking a key names what depends on it."""

import pytest

from agents.models import Agent, Task
from tests.service.factories import AgentFactory, create_api_client
from tests.service.tools.helpers import run_scripted_task
from tests.service.webhooks.helpers import deliver_event, make_hook
from webhooks.models import Webhook


@pytest.fixture
def restricted_agent(tenant):
    return AgentFactory(tenant=tenant, name="triage", tool_policy={"allow": []})


@pytest.fixture
def hooks(api, other_api, restricted_agent):
    make_hook(other_api, name="foreign-hook")
    return {
        "bound": make_hook(api, name="bound-hook", agent=str(restricted_agent.pk)),
        "default": make_hook(api, name="default-hook"),
    }


def get_messages(response):
    return " ".join(map(str, response.context["messages"]))


def test_deleting_an_agent_names_its_hooks_and_leaves_them_on_it(api, restricted_agent, hooks):
    response = api.delete(f"/api/v1/agents/{restricted_agent.pk}")

    assert response.status_code == 200
    [warning] = response.json()["warnings"]
    assert (warning["code"], warning["type"], warning["id"]) == ("agent_deleted", "webhook", hooks["bound"]["id"])
    assert "bound-hook" in warning["message"]
    assert Webhook.objects.get(name="bound-hook").agent_id == restricted_agent.pk
    assert (deliver_event(hooks["bound"]).status_code, Task.objects.count()) == (409, 0)


def test_tasks_costs_and_routing_are_not_dependents(api, internal_api, tenant, restricted_agent, simulator):
    routing_path = f"/api/v1/internal/tenants/{tenant.pk}/model-routing/{restricted_agent.pk}"
    assert internal_api.put(routing_path, {"max_rounds": 5}).status_code == 200
    assert run_scripted_task(api, simulator, agent=str(restricted_agent.pk))["status"] == "completed"

    assert api.delete(f"/api/v1/agents/{restricted_agent.pk}").status_code == 204


def test_the_admin_names_the_hooks_before_it_deletes(admin_client, restricted_agent, hooks):
    selection = {"action": "delete_selected", "_selected_action": restricted_agent.pk}
    pages = [
        admin_client.get(f"/admin/agents/agent/{restricted_agent.pk}/delete/"),
        admin_client.post("/admin/agents/agent/", selection),
    ]

    assert [("bound-hook" in page.text, "default-hook" in page.text) for page in pages] == [(True, False)] * 2
    assert Agent.objects.filter(pk=restricted_agent.pk).exists()


def test_a_new_default_agent_names_the_hooks_that_move_to_it(api, restricted_agent, hooks):
    url = f"/api/v1/agents/{restricted_agent.pk}"

    [warning] = api.patch(url, {"is_default": True}).json()["warnings"]

    assert (warning["code"], warning["id"]) == ("default_agent_changed", hooks["default"]["id"])
    assert api.patch(url, {"is_default": True}).json()["warnings"] == []
    assert api.post("/api/v1/agents", {"name": "new", "is_default": True}).json()["warnings"][0]["id"] == warning["id"]


def test_the_admin_names_the_hooks_that_move_to_a_new_default_agent(admin_client, restricted_agent, hooks):
    form = {"name": "triage", "role": "general", "is_default": "on"}

    messages = get_messages(admin_client.post(f"/admin/agents/agent/{restricted_agent.pk}/change/", form, follow=True))

    assert ["default-hook" in messages, "bound-hook" in messages, "foreign-hook" in messages] == [True, False, False]


def test_revoking_a_key_names_its_hooks_which_keep_its_policy(admin_client, tenant):
    client = create_api_client(tenant, tool_policy={"allow": []})
    hook = make_hook(client, name="bound-hook")
    selection = {"action": "revoke", "_selected_action": client.key.pk}

    assert "bound-hook" in get_messages(admin_client.post("/admin/tenants/apikey/", selection, follow=True))
    assert deliver_event(hook).status_code == 202
    assert Task.objects.get().key.tool_policy == {"allow": []}
