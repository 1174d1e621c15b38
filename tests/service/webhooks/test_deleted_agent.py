"""A stored hook whose agent is deleted moves to another agent only when someone names that agent."""

import pytest
from django.utils import timezone

from agents.models import Agent, Task
from tests.service.factories import AgentFactory
from tests.service.webhooks.helpers import deliver_event, get_status_and_code, make_hook
from tests.service.webhooks.test_admin import HOOK_FORM_DATA, HOOKS_URL, replay_all
from webhooks.models import Webhook


@pytest.fixture
def restricted_agent(tenant):
    return AgentFactory(tenant=tenant, name="restricted", tool_policy={"allow": []})


@pytest.fixture
def orphaned_hook(api, restricted_agent):
    hook = make_hook(api, agent=str(restricted_agent.pk))
    Agent.objects.filter(pk=restricted_agent.pk).update(deleted_at=timezone.now())
    return hook


def test_saving_the_form_unchanged_is_refused(admin_page, orphaned_hook, restricted_agent):
    admin_page.goto(f"{HOOKS_URL}{orphaned_hook['id']}/change/")
    assert "restricted (deleted)" in admin_page.locator("#id_agent option:checked").text_content()
    admin_page.locator("[name=_save]").click()
    admin_page.get_by_text("The agent restricted has been deleted").wait_for()
    assert Webhook.objects.get().agent == restricted_agent


def test_the_form_requires_a_named_agent_but_can_disable_the_hook(admin_client, orphaned_hook, restricted_agent, agent):
    def save(**fields):
        status = admin_client.post(f"{HOOKS_URL}{orphaned_hook['id']}/change/", HOOK_FORM_DATA | fields).status_code
        return status, Webhook.objects.get().agent

    assert save(agent="") == (200, restricted_agent)
    assert save(agent=restricted_agent.pk, enabled="") == (302, restricted_agent)
    assert save(agent=agent.pk) == (302, agent)


def test_the_api_refuses_other_changes_until_an_agent_is_chosen(api, orphaned_hook, restricted_agent, agent):
    url = f"/api/v1/webhooks/{orphaned_hook['id']}"
    assert "has been deleted" in api.patch(url, {"goal": "New."}).json()["error"]["fields"]["agent"][0]
    assert api.patch(url, {"enabled": False}).json()["agent"] == str(restricted_agent.pk)
    assert api.patch(url, {"enabled": True}).status_code == 400
    assert api.patch(url, {"enabled": True, "agent": str(agent.pk)}).status_code == 200
    assert deliver_event(orphaned_hook).status_code == 202


def test_neither_a_delivery_nor_its_replay_runs_on_the_default_agent(admin_client, orphaned_hook):
    assert get_status_and_code(deliver_event(orphaned_hook)) == (409, "agent_deleted")
    assert "has been deleted" in replay_all(admin_client).text
    assert not Task.objects.exists()
