"""Which stored key serves a task, and how changes reach running processes."""

import logging
from uuid import UUID

import pytest
from cryptography.fernet import Fernet
from django.db import connection
from django.test.utils import CaptureQueriesContext

from analytics.models import LlmCall
from analytics.reports.rollup import roll_up_calls
from common.encryption import reencrypt_values
from kernova_site.operations.doctor import run_checks
from kernova_site.operations.erasure import erase_tenant
from routing import credential_cache
from routing.access_check import check_models
from routing.catalogue import get_router, get_tenant_router, reset_router
from routing.cooldowns import read_routing_state
from routing.credential_cache import CredentialCache
from routing.discovery import discover_models
from routing.models import CooldownEntry, ProviderCredential
from routing.policies import save_policy
from runtime.simulator import Call, Fail, Raw, Say
from runtime.tools.base import Effect, Tool
from tenants.accounts import start_erasure
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, AgentFactory, ProductFactory, TenantFactory
from tests.service.routing.helpers import get_editor_url, get_policy_url
from tests.service.subagents.team import build_spawn_call
from tests.waiting import wait_until

OPERATOR_KEY, OWN_KEY = "sim-anthropic-key", "sim-anthropic-key-own"
SEARCH_CALL = Call("product_search", {"query": "kettle"})
POLICY = {"loop": {"model": "claude-sonnet-5", "fallbacks": ["grok-4.6"], "use_tier_fallbacks": False}}


def add_key(tenant=None, api_key=OWN_KEY, provider="anthropic", **fields):
    return ProviderCredential.objects.create(tenant=tenant, provider=provider, api_key=api_key, **fields)


def update_tenant(internal_api, tenant, **fields):
    assert internal_api.patch(f"/api/v1/internal/tenants/{tenant.pk}", fields).status_code == 200


def list_sent_keys(simulator):
    return [request.key for request in simulator.requests]


def read_trajectory(client, task):
    return client.get(f"/api/v1/tasks/{task['id']}/trajectory").getvalue().decode()


@pytest.fixture
def two_providers(simulator, use_providers, agent):
    use_providers("anthropic", "xai")
    save_policy(ACTOR, agent, POLICY)


def test_a_tenants_key_serves_no_other_tenant_and_the_ledger_says_who_paid(simulator, api, other_api):
    key = api.post("/api/v1/provider-keys", {"provider": "anthropic", "api_key": OWN_KEY}).json()

    assert [run_task(client)["status"] for client in (api, other_api, api)] == ["completed"] * 3

    assert list_sent_keys(simulator) == [OWN_KEY, OPERATOR_KEY, OWN_KEY]
    own_call = ("tenant", UUID(key["id"]))
    calls = LlmCall.objects.order_by("pk").values_list("paid_by", "credential_id")
    assert list(calls) == [own_call, ("platform", None), own_call]


def test_usage_and_the_calls_page_show_what_own_keys_paid(simulator, api, internal_api, admin_client, tenant):
    run_task(api, user="ada")
    key = add_key(tenant)
    cost = run_task(api, user="ada")["cost_usd"]

    for prepare_report in (lambda: None, roll_up_calls):
        prepare_report()
        for client, url in ((api, "/api/v1/usage?user=ada"), (internal_api, "/api/v1/internal/usage")):
            totals = client.get(url).json()["totals"]
            assert totals["own_key_cost_usd"] == cost != totals["cost_usd"]
    assert f'"{cost}"' in admin_client.get("/admin/analytics/usage/?format=csv").text
    [call] = admin_client.get("/admin/analytics/llmcall/?only=own_key").context["calls"]
    assert str(key.pk) in admin_client.get(f"/admin/analytics/llmcall/{call.pk}/change/").text


def test_caps_apply_to_a_tenants_own_key(simulator, api, internal_api, tenant):
    add_key(tenant)
    update_tenant(internal_api, tenant, daily_cap_usd="0.000001")
    assert run_task(api)["error"]["code"] == "budget_exceeded"
    assert simulator.requests == []


def test_a_refused_key_fails_the_task_and_its_tenant_sees_why(
    two_providers, simulator, api, other_api, tenant, admin_client
):
    key = add_key(tenant)
    simulator.script(Fail("auth"))

    task = run_task(api)

    message = f"The provider refused the credential {key.pk}."
    assert message in task["error"]["message"]
    assert message in read_trajectory(api, task)
    [cooldown] = api.get(f"/api/v1/provider-keys/{key.pk}").json()["cooldowns"]
    assert (cooldown["reason"], cooldown["detail"]) == ("auth", message)
    assert list_sent_keys(simulator) == [OWN_KEY]
    assert run_task(other_api)["status"] == "completed"
    assert f"{key}</a> of Acme" in admin_client.get("/admin/routing/cooldownentry/").text
    assert "is being skipped" not in admin_client.get("/admin/").text

    assert api.patch(f"/api/v1/provider-keys/{key.pk}", {"api_key": f"{OWN_KEY}-2"}).json()["cooldowns"] == []
    assert run_task(api)["status"] == "completed"
    assert list_sent_keys(simulator)[-1] == f"{OWN_KEY}-2"


def test_a_disabled_key_blocks_the_operators_keys_until_staff_allow_them(
    two_providers, simulator, api, internal_api, tenant
):
    add_key(tenant, enabled=False)
    error = run_task(api)["error"]
    assert (error["code"], simulator.requests) == ("no_provider", [])
    assert "own key for anthropic is disabled" in error["message"]

    update_tenant(internal_api, tenant, allow_platform_credentials=True)
    assert run_task(api)["status"] == "completed"
    assert list_sent_keys(simulator) == [OPERATOR_KEY]


def test_a_tenant_learns_nothing_of_a_stored_key_of_the_operator(simulator, api, monkeypatch, admin_client):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    key = add_key(name="main")
    simulator.script(Fail("auth"))

    task = run_task(api)

    for text in (task["error"]["message"], read_trajectory(api, task)):
        assert "unavailable" in text
        assert str(key.pk) not in text
    assert "The anthropic key main is being skipped: auth" in admin_client.get("/admin/").text
    assert "The anthropic key main is in cooldown" in str(run_checks()["provider health"])


def test_a_second_key_of_the_same_model_is_not_recorded_as_a_fallback(simulator, api):
    add_key()
    simulator.script(Fail("rate_limit"))
    assert run_task(api)["status"] == "completed"
    calls = LlmCall.objects.order_by("pk")
    assert [(call.status, call.is_fallback) for call in calls] == [("failed", False), ("succeeded", False)]
    assert calls[0].model == calls[1].model


def test_each_agent_stays_on_one_of_the_operators_keys(simulator, tenant):
    add_key(pk=UUID(int=1))

    def assign_keys():
        routers = (get_tenant_router(tenant.pk, UUID(int=number)) for number in range(40))
        return [router.get_candidate("claude-sonnet-5").endpoint.options.id for router in routers]

    assignment = assign_keys()
    reset_router()
    assert assign_keys() == assignment
    assert set(assignment) == {"", str(UUID(int=1))}


@pytest.mark.django_db(transaction=True)
def test_a_running_task_follows_changes_of_keys_and_providers(two_providers, simulator, api, tenant, monkeypatch):
    key = add_key(tenant)

    def rotate_key():
        key.api_key = f"{OWN_KEY}-2"
        key.save()

    def forbid_provider():
        tenant.allowed_providers = ["xai"]
        tenant.save()

    changes = [rotate_key, key.delete, forbid_provider]
    tool = Tool("change", "Changes a setting.", {}, lambda *_: str(changes.pop(0)()), Effect.READ)
    monkeypatch.setattr("agents.execution.runner.list_registered_tools", lambda _: [tool])
    simulator.script(*(Call("change", {"step": step}) for step in range(3)), "Done.")

    assert run_task(api, synthesize=False)["status"] == "completed"
    assert list_sent_keys(simulator) == [OWN_KEY, f"{OWN_KEY}-2", OPERATOR_KEY, "sim-xai-key"]


def test_another_process_follows_a_rotation_without_a_restart(kernova, simulator, api, tenant):
    key = add_key(tenant)
    kernova("worker").wait_until_ready()

    def get_key_in_use():
        task_id = api.post("/api/v1/tasks", {"goal": "Say hello."}).json()["id"]
        wait_until(lambda: api.get(f"/api/v1/tasks/{task_id}").json()["status"] == "completed", timeout_seconds=90)
        return list_sent_keys(simulator)[-1]

    assert get_key_in_use() == OWN_KEY
    api.patch(f"/api/v1/provider-keys/{key.pk}", {"api_key": f"{OWN_KEY}-2"})
    wait_until(lambda: get_key_in_use() == f"{OWN_KEY}-2", timeout_seconds=90)


def test_a_change_reloads_only_its_tenant_and_otherwise_a_call_adds_no_query(simulator, tenant, other_tenant):
    cache = CredentialCache()
    key, _ = add_key(tenant), add_key(other_tenant)
    other_credentials, _ = cache.get_credentials(other_tenant.pk), cache.get_credentials(tenant.pk)

    key.delete()

    assert cache.get_credentials(tenant.pk).tenant_endpoints == {}
    read_routing_state.cache_clear()
    with CaptureQueriesContext(connection) as queries:
        assert cache.get_credentials(other_tenant.pk) is other_credentials
    assert ["routing_cooldownentry" in query["sql"] for query in queries] == [True]


def test_the_cache_holds_a_bounded_number_of_tenants(simulator, db, monkeypatch):
    monkeypatch.setattr(credential_cache, "MAX_CACHED_TENANTS", 3)
    cache, tenants = CredentialCache(), TenantFactory.create_batch(6)
    keys = [add_key(tenant) for tenant in tenants]

    loaded = [cache.get_credentials(tenant.pk).tenant_endpoints["anthropic"][0].options.id for tenant in tenants]

    assert loaded == [str(key.pk) for key in keys]
    assert len(cache._entries) == 3


@pytest.mark.parametrize(("allowed_providers", "expected"), [(None, True), (["anthropic"], False)])
def test_allowed_providers_bind_loop_synthesis_sub_agents_and_embeddings(
    simulator, use_providers, edit_catalogue, api, internal_api, tenant, agent, allowed_providers, expected
):
    use_providers("anthropic", "openai")
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))
    ProductFactory(tenant=tenant, name="Kettle")
    for each_agent in (agent, AgentFactory(tenant=tenant, name="researcher")):
        save_policy(ACTOR, each_agent, {"loop": {"model": "gpt-5.6-terra"}, "synthesis": {"model": "gpt-6-astra"}})
    agent.config = {"subagents": ["researcher"]}
    agent.save()
    update_tenant(internal_api, tenant, allowed_providers=allowed_providers)

    def reply(conversation):
        if not conversation.tools or conversation.results:
            return Say("Done.")
        return Say(calls=[build_spawn_call("Find it.")] if "Delegate." in conversation.text else [SEARCH_CALL] * 2)

    simulator.responder = reply
    run_task(api, "Delegate.", synthesize=True)
    run_tasks()

    calls = LlmCall.objects.all()
    assert {call.agent.name for call in calls} == {"default", "researcher"}
    assert {call.phase for call in calls} == {"loop", "synthesis", *["embedding"] * expected}
    assert {request.provider for request in simulator.requests} == {"openai" if expected else "anthropic"}


def test_an_empty_list_allows_no_provider_even_with_an_own_key(simulator, api, internal_api, tenant):
    add_key(tenant)
    update_tenant(internal_api, tenant, allowed_providers=[])
    error = run_task(api)["error"]
    assert (error["code"], simulator.requests) == ("no_provider", [])
    assert "The provider anthropic is not allowed." in error["message"]


def test_the_console_and_the_cost_preview_use_the_organisations_chain(
    two_providers, simulator, api, internal_api, admin_client, tenant, agent
):
    def list_chain():
        loop, _ = admin_client.get(get_editor_url(agent)).context["preview"].phases
        return [(entry.status.detail, entry.status.uses_tenant_key) for entry in loop.entries]

    def preview_cost(model):
        draft = {"loop": POLICY["loop"] | {"model": model, "fallbacks": ["claude-sonnet-5"]}}
        return internal_api.post(f"{get_policy_url(agent)}/preview", draft).json()

    run_task(api)
    assert list_chain() == [("Ready", False), ("Ready", False)]
    assert "cannot be used" not in str(preview_cost("grok-4.6")["notes"])

    add_key(tenant)
    assert list_chain() == [("Ready", True), ("Needs the organisation's key", False)]

    update_tenant(internal_api, tenant, allowed_providers=["anthropic"])
    assert list_chain() == [("Ready", True), ("Provider not allowed", False)]
    assert "grok-4.6 cannot be used" in str(preview_cost("grok-4.6")["notes"])


def test_stored_secrets_are_redacted_from_trajectories_errors_and_logs(simulator, api, tenant, caplog):
    secrets = [OWN_KEY, "tenantheadervalue", "storedoperatorvalue", "operatorheadervalue"]
    add_key(tenant, headers={"x-proxy": secrets[1]})
    add_key(provider="xai", api_key=secrets[2], headers={"x-proxy": secrets[3]}, enabled=False)
    simulator.script(Raw(403, {"error": {"message": f"Denied {secrets[0]} with {secrets[1]}"}}), " ".join(secrets))

    with caplog.at_level(logging.DEBUG, "routing"):
        task = run_task(api)

    assert task["result"] == " ".join(["[redacted]"] * 4)
    text = read_trajectory(api, task) + caplog.text + str(list(CooldownEntry.objects.values()))
    assert "Denied [redacted] with [redacted]" in text
    assert [secret for secret in secrets if secret in text] == []


def test_keys_and_headers_survive_a_rotation_of_the_encryption_key(simulator, api, tenant, settings):
    add_key(tenant, headers={"x-team": "red"})
    new_key = Fernet.generate_key().decode()
    settings.KERNOVA_ENCRYPTION_KEYS = [new_key, *settings.KERNOVA_ENCRYPTION_KEYS]
    reencrypt_values()
    settings.KERNOVA_ENCRYPTION_KEYS = [new_key]

    run_task(api)

    assert (simulator.requests[-1].key, simulator.requests[-1].headers["x-team"]) == (OWN_KEY, "red")


def test_erasure_deletes_a_tenants_keys_and_their_cooldowns(simulator, api, tenant):
    key, platform_key = add_key(tenant), add_key()
    simulator.script(Fail("billing"))
    run_task(api)
    assert CooldownEntry.objects.exists()

    start_erasure(ACTOR, tenant, "acme")
    erase_tenant(tenant)

    assert list(ProviderCredential.objects.all()) == [platform_key]
    assert not CooldownEntry.objects.exists()
    assert get_tenant_router(tenant.pk).load_credentials().tenant_endpoints == {}
    assert LlmCall.objects.get().credential_id == key.pk


def test_checks_and_discovery_use_the_operators_stored_keys_and_never_a_tenants(providers, tenant, admin_client):
    base_url = providers.get_base_url("anthropic")
    add_key(tenant, base_url=base_url)
    assert [finding.status for finding in run_checks()["providers"]] == ["warning"]
    revoked = add_key(pk=UUID(int=1), api_key="revoked", base_url=base_url)
    working = add_key(pk=UUID(int=2), api_key=f"{OPERATOR_KEY}-2", base_url=base_url)

    report, [discovered] = check_models(), discover_models()

    assert [(access.credential_id, bool(access.error)) for access in report.providers] == [
        (str(revoked.pk), True),
        (str(working.pk), False),
    ]
    assert (report.ok, discovered.error, discovered.listed > 0) == (False, "", True)
    assert OWN_KEY not in list_sent_keys(providers)
    assert {finding.status for finding in run_checks()["providers"]} == {"ok"}
    assert get_router().list_usable_providers() == ["anthropic"]
    assert "No provider is set up" not in admin_client.get("/admin/").text
    assert "2 operator keys, 1 of organisations" in admin_client.get("/admin/routing/cooldownentry/").text

    assert check_models(tenant_slug="acme").ok
    assert list_sent_keys(providers)[-1] == OWN_KEY
