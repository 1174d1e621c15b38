import pytest

from agents.configuration import save_agent
from agents.models.agent import ROUTING_KEYS, Agent, get_or_create_default_agent
from tenants.models import AuditEntry, Tenant
from tests.service.factories import ACTOR, AgentFactory

AGENTS_URL = "/api/v1/agents"


def test_a_new_tenant_lists_its_default_agent(api):
    listed = api.get(AGENTS_URL).json()
    assert [(agent["name"], agent["is_default"]) for agent in listed["results"]] == [("default", True)]
    assert listed["next"] is None


def test_a_tenant_stored_without_signals_gets_a_default_agent_when_one_is_needed(db):
    [tenant] = Tenant.objects.bulk_create([Tenant(slug="imported", name="Imported")])
    assert (
        get_or_create_default_agent(tenant) == get_or_create_default_agent(tenant) == Agent.objects.get(tenant=tenant)
    )


def test_an_agent_is_created_changed_and_audited(api):
    body = {"name": "writer", "instructions": "Be brief.", "role": "content", "approval": {"skip": ["memory.*"]}}
    created = api.post(AGENTS_URL, body)
    assert created.status_code == 201
    assert body.items() <= created.json().items()

    url = f"{AGENTS_URL}/{created.json()['id']}"
    assert api.patch(url, {"instructions": "Be kind."}).json()["instructions"] == "Be kind."
    assert api.get(url).json()["role"] == "content"
    first, second = AuditEntry.objects.filter(object_type="agents.agent").order_by("id")
    assert (first.action, first.actor_kind, first.actor_id, first.before) == ("created", "key", str(api.key.pk), None)
    assert (second.before["instructions"], second.after["instructions"]) == ("Be brief.", "Be kind.")


@pytest.mark.parametrize("policy", [{}, {"allow": []}, {"deny": ["*.delete"]}])
def test_an_omitted_allow_list_stays_distinct_from_an_empty_one(api, policy):
    assert api.post(AGENTS_URL, {"name": "a", "tool_policy": policy}).json()["tool_policy"] == policy


@pytest.mark.parametrize(
    ("field", "value", "expected_error"),
    [
        ("name", "", "blank"),
        ("name", "default", "Another agent"),
        ("name", "x" * 101, "100 characters"),
        ("name", 7, "string"),
        ("is_default", "true", "true or false"),
        ("paused", False, "read-only"),
        ("tenant", "x", "Unknown field"),
        ("llm_override", "gpt", "Unknown field"),
        ("tool_policy", {"allow": [1]}, "allow[0]"),
        ("tool_policy", {"alow": []}, "alow"),
        ("tool_policy", [], "object"),
        ("tool_policy", None, "null"),
        ("approval", {"skip": "*"}, "skip"),
        ("config", {"notes": "x" * 100_000}, "100,000 characters"),
        *[("config", {key: {}}, key) for key in sorted(ROUTING_KEYS)],
    ],
)
def test_bad_input_is_named_and_stores_nothing(api, field, value, expected_error):
    existing_agent = AgentFactory(tenant=api.key.tenant)
    stored = list(Agent.objects.values())
    for response in (
        api.post(AGENTS_URL, {"name": "new", field: value}),
        api.patch(f"{AGENTS_URL}/{existing_agent.pk}", {field: value}),
    ):
        assert response.status_code == 400
        assert expected_error in response.json()["error"]["fields"][field][0]
    assert list(Agent.objects.values()) == stored


def test_names_are_unique_only_within_a_tenant(api, other_api):
    assert (
        api.post(AGENTS_URL, {"name": "writer"}).status_code
        == other_api.post(AGENTS_URL, {"name": "writer"}).status_code
        == 201
    )
    assert len(api.get(AGENTS_URL, {"name": "writer"}).json()["results"]) == 1


def test_another_tenants_agent_does_not_exist(other_api, agent):
    url = f"{AGENTS_URL}/{agent.pk}"
    replies = [other_api.get(url), other_api.patch(url, {"name": "mine"}), other_api.delete(url)]
    assert [reply.status_code for reply in replies] == [404, 404, 404]


def test_the_default_agent_can_be_replaced_but_not_removed(api, agent):
    assert api.delete(f"{AGENTS_URL}/{agent.pk}").status_code == 409
    assert api.patch(f"{AGENTS_URL}/{agent.pk}", {"is_default": False}).status_code == 409
    successor = api.post(AGENTS_URL, {"name": "next", "is_default": True}).json()
    assert str(get_or_create_default_agent(agent.tenant).pk) == successor["id"]
    assert api.delete(f"{AGENTS_URL}/{agent.pk}").status_code == 204


def test_a_deleted_agent_keeps_its_row_and_frees_its_name(api, tenant):
    agent = AgentFactory(tenant=tenant, name="writer")
    api.delete(f"{AGENTS_URL}/{agent.pk}")
    assert api.get(f"{AGENTS_URL}/{agent.pk}").status_code == 404
    assert Agent.with_deleted.get(pk=agent.pk).deleted_at
    assert AuditEntry.objects.get(object_id=agent.pk).action == "deleted"
    assert api.post(AGENTS_URL, {"name": "writer"}).status_code == 201


def test_an_edit_made_from_a_stale_copy_does_not_undo_a_pause(agent):
    Agent.objects.filter(pk=agent.pk).update(paused=True)
    agent.role = "analyst"
    save_agent(ACTOR, agent, ["role"])
    assert Agent.objects.values_list("role", "paused").get() == ("analyst", True)
