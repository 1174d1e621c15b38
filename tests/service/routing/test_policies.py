import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from agents.configuration import delete_agent
from routing.catalogue import get_router
from routing.models import PolicyVersion
from routing.policies import StaleVersion, load_policy, save_policy
from runtime.policy import RoutingPolicy
from tenants.models import AuditEntry
from tests.service.factories import ACTOR, AgentFactory
from tests.service.routing.helpers import EXAMPLE_POLICY, HELLO_REQUEST, get_policy_url


def test_an_agent_without_a_policy_has_the_defaults(internal_api, agent):
    assert load_policy(agent.pk) == (RoutingPolicy(), 0)
    body = internal_api.get(get_policy_url(agent)).json()
    assert (body["version"], body["loop"], body["synthesis"], body["budget_usd"]) == (0, None, None, "5")


def test_the_example_policy_is_stored_and_reads_back_as_it_was_sent(internal_api, agent, other_tenant):
    saved = internal_api.put(get_policy_url(agent), EXAMPLE_POLICY)
    [listed] = internal_api.get(f"/api/v1/internal/tenants/{agent.tenant_id}/model-routing").json()["results"]
    assert (saved.status_code, saved["ETag"], saved.json()) == (200, '"1"', listed)
    assert {key: listed[key] for key in EXAMPLE_POLICY} == EXAMPLE_POLICY
    assert type(listed["synthesis"]["timeout_seconds"]) is int
    assert listed["chains"]["loop"][:2] == ["kimi-k3", "grok-4-1-fast-reasoning"]
    assert listed["chains"]["synthesis"][:3] == ["gpt-6-astra", "kimi-k3", "grok-4.6"]
    assert load_policy(agent.pk) == (RoutingPolicy.parse(EXAMPLE_POLICY), 1)
    with connection.cursor() as cursor:
        cursor.execute("SELECT version FROM agent_model_routing")
        assert cursor.fetchall() == [(1,)]


def test_null_restores_one_phase_and_leaves_the_other(internal_api, agent):
    internal_api.put(get_policy_url(agent), EXAMPLE_POLICY)
    body = internal_api.put(get_policy_url(agent), EXAMPLE_POLICY | {"loop": None, "max_task_cost_cents": None}).json()
    assert (body["loop"], body["synthesis"], body["budget_usd"]) == (None, EXAMPLE_POLICY["synthesis"], "1")


@pytest.mark.parametrize(
    ("policy", "field", "expected_text"),
    [
        ({"loop": {"model": "gpt-9"}}, "loop.model", "gpt-9"),
        ({"loop": {"model": "text-embedding-3-small"}}, "loop.model", "text-embedding-3-small"),
        ({"synthesis": {"fallbacks": ["kimi-k3", "nope"]}}, "synthesis.fallbacks[1]", "nope"),
        ({"loop": {"model": "kimi-k3", "reasoning_effort": "medium"}}, "loop.reasoning_effort", "medium"),
        ({"loop": {"provider": "acme"}}, "loop.provider", "acme"),
        ({"loop": {"timeout_seconds": 0}}, "loop.timeout_seconds", "greater than 0"),
        ({"loop": {"max_output_tokens": -1}}, "loop.max_output_tokens", "greater than"),
        ({"max_task_cost_cents": 0}, "max_task_cost_cents", "greater than 0"),
        ({"max_task_cost_cents": "lots"}, "max_task_cost_cents", "integer"),
        ({"max_task_cost_cents": True}, "max_task_cost_cents", "integer"),
        ({"efficiency": {"cache": "off"}}, "efficiency.cache", "unknown key"),
        ({"llm_override": None}, "llm_override", "unknown key"),
        ({"loop": "kimi-k3"}, "loop", "object"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(internal_api, agent, policy, field, expected_text):
    save_policy(ACTOR, agent, EXAMPLE_POLICY)
    response = internal_api.put(get_policy_url(agent), policy)
    assert response.status_code == 400
    assert expected_text in response.json()["error"]["fields"][field][0]
    assert load_policy(agent.pk) == (RoutingPolicy.parse(EXAMPLE_POLICY), 1)


def test_a_missing_body_does_not_reset_the_policy(internal_api, agent):
    save_policy(ACTOR, agent, EXAMPLE_POLICY)
    assert internal_api.generic("PUT", get_policy_url(agent)).status_code == 400
    assert load_policy(agent.pk)[1] == 1


def test_another_tenants_agent_a_deleted_one_and_an_unknown_tenant_are_named(internal_api, tenant, other_tenant):
    foreign, deleted, unknown_id = AgentFactory(tenant=other_tenant), AgentFactory(tenant=tenant), uuid.uuid4()
    delete_agent(ACTOR, deleted)
    for tenant_id, agent, expected_id in [
        (tenant.pk, foreign, foreign.pk),
        (tenant.pk, deleted, deleted.pk),
        (unknown_id, foreign, unknown_id),
    ]:
        response = internal_api.put(f"/api/v1/internal/tenants/{tenant_id}/model-routing/{agent.pk}", EXAMPLE_POLICY)
        assert (response.status_code, str(expected_id) in response.json()["error"]["message"]) == (404, True)
    assert not PolicyVersion.objects.exists()


@pytest.mark.parametrize(("header", "status"), [('"1"', 200), ("1", 200), ("*", 200), ('"0"', 412), ("new", 400)])
def test_if_match_saves_only_over_the_version_that_was_read(internal_api, agent, header, status):
    save_policy(ACTOR, agent, EXAMPLE_POLICY)
    assert internal_api.put(get_policy_url(agent), {"max_rounds": 3}, HTTP_IF_MATCH=header).status_code == status
    assert load_policy(agent.pk)[1] == (2 if status == 200 else 1)


def test_exactly_one_of_several_concurrent_saves_of_a_version_succeeds(transactional_db, agent):
    def save(rounds):
        try:
            return save_policy(ACTOR, agent, {"max_rounds": rounds}, expected_version=0).policy["max_rounds"]
        except StaleVersion:
            return None
        finally:
            connection.close()

    with ThreadPoolExecutor(6) as pool:
        winners = list(filter(None, pool.map(save, range(1, 7))))
    assert winners == [load_policy(agent.pk)[0].max_rounds]


def test_each_change_is_audited_and_can_be_reverted(internal_api, agent):
    url = get_policy_url(agent)
    for policy in (EXAMPLE_POLICY, EXAMPLE_POLICY, {"max_rounds": 3}):
        internal_api.put(url, policy)
    assert internal_api.post(f"{url}/revert", {"version": 1}).json()["loop"] == EXAMPLE_POLICY["loop"]
    history = internal_api.get(f"{url}/history").json()["results"]
    assert [(row["version"], row["note"]) for row in history] == [(3, "Reverted to version 1"), (2, ""), (1, "")]
    entry = AuditEntry.objects.filter(object_type="routing.agentrouting").latest("pk")
    assert (entry.tenant, entry.before["policy"], entry.after["policy"]) == (
        agent.tenant,
        {"max_rounds": 3},
        EXAMPLE_POLICY,
    )
    assert entry.actor_name.startswith("operator")
    assert internal_api.post(f"{url}/revert", {"version": 9}).status_code == 404
    assert internal_api.post(f"{url}/revert", {"version": 0}).json()["loop"] is None


def test_a_policy_whose_model_was_removed_works_on_the_rest_of_its_chain_and_is_flagged(
    internal_api, agent, providers, edit_catalogue
):
    providers.connect("moonshot")
    save_policy(ACTOR, agent, {"loop": {"model": "gpt-5.6-sol", "fallbacks": ["kimi-k3"]}})
    edit_catalogue(lambda data: (data["models"].pop("gpt-5.6-sol"), data["providers"]["openai"].pop("families")))
    router, (policy, _) = get_router(), load_policy(agent.pk)
    assert (
        router.complete(HELLO_REQUEST, policy.build_chain(router.catalogue, "loop", agent.role)).used.model == "kimi-k3"
    )
    [flag] = internal_api.get(get_policy_url(agent)).json()["flags"]
    assert (flag["model"], flag["kind"]) == ("gpt-5.6-sol", "removed")


def test_a_tenant_can_neither_set_nor_see_routing(api, agent):
    save_policy(ACTOR, agent, EXAMPLE_POLICY)
    url = f"/api/v1/agents/{agent.pk}"
    for body in [
        {"config": {"llm_override": "gpt-6-astra"}},
        {"config": EXAMPLE_POLICY},
        {"routing": {}},
        EXAMPLE_POLICY,
    ]:
        assert api.patch(url, body).status_code == 400
    assert "astra" not in api.get(url).text
    assert load_policy(agent.pk)[1] == 1


@pytest.mark.parametrize("key", ["llm_override", "loop", "synthesis", "max_task_cost_cents", "efficiency"])
def test_each_routing_key_is_refused_by_name_in_an_agents_config(api, agent, key):
    response = api.patch(f"/api/v1/agents/{agent.pk}", {"config": {key: 1}})
    assert key in response.json()["error"]["fields"]["config"][0]


def test_the_model_list_has_prices_efforts_and_what_is_missing(internal_api, providers):
    providers.connect("openai")
    models = {
        model["id"]: model for model in internal_api.get("/api/v1/internal/model-routing/models").json()["results"]
    }
    astra = models["gpt-6-astra"]
    assert astra["usd_per_million_tokens"] == {"input": "10", "cache_read": "1", "cache_write": "12.5", "output": "50"}
    assert (astra["opt_in"], astra["tiers"], astra["state"], astra["efforts"][0]) == (True, [], "ready", "low")
    assert "MOONSHOT_API_KEY" in models["kimi-k3"]["detail"]
    assert "text-embedding-3-small" not in models
