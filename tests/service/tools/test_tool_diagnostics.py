import json

import pytest
from django.urls import reverse

from runtime.simulator import Call
from tests.runtime.tools.conftest import loopback_only  # noqa: F401
from tests.service.factories import create_api_client
from tests.service.tools.helpers import (
    build_http_transport,
    build_internal_servers_path,
    get_offered_tools_text,
    get_tool_decision,
    get_tool_results,
    register_server,
    run_scripted_task,
    update_fields,
)

DENY_POLICY = {"deny": ["product.s*"]}


@pytest.mark.parametrize("layer", ["platform", "tenant", "agent", "key"])
def test_each_policy_layer_hides_denies_and_diagnoses_consistently(
    api, tenant, agent, simulator, edit_catalogue, layer
):
    assert get_tool_decision(api, agent, "product.search")["allowed"]
    if layer == "platform":
        edit_catalogue(lambda catalogue: catalogue.update(tool_policy=DENY_POLICY))
    else:
        update_fields({"tenant": tenant, "agent": agent, "key": api.key}[layer], tool_policy=DENY_POLICY)
    decision = get_tool_decision(api, agent, "product.search")
    assert (decision["allowed"], decision["layer"], decision["pattern"]) == (False, layer, "product.s*")
    run_scripted_task(api, simulator, Call("product_search"))
    assert "product_search" not in simulator.requests[0].conversation.tools
    assert decision["message"] in get_tool_results(simulator)[0]


def test_a_child_inherits_its_parents_denials(server, notes, api, agent, simulator):
    update_fields(agent, approval={"require": ["notes_read"]}, tool_policy={"deny": ["add"]})
    unrestricted_agent = api.post("/api/v1/agents", {"name": "free", "tool_policy": {"allow": ["notes_*"]}}).json()
    simulator.script(Call("notes_read"))
    parent = run_scripted_task(api, simulator, Call("notes_add", {"text": "by the child"}))
    child = run_scripted_task(api, simulator, agent=unrestricted_agent["id"], parent=parent["id"])
    assert (child["status"], notes.notes) == ("completed", [])
    assert "The parent task policy denies 'add'" in get_tool_results(simulator)[0]


def test_the_list_is_what_a_task_is_offered(server, api, agent, simulator):
    update_fields(agent, tool_policy={"allow": ["notes_*", "brand.*"], "deny": ["leak", "*.update"]})
    listed = api.get(f"/api/v1/agents/{agent.pk}/tools").json()["results"]
    run_scripted_task(api, simulator)
    allowed = {entry["name"].replace(".", "_") for entry in listed if entry["allowed"]}
    assert allowed - {"kernel_find_task_tools", "kernel_call_task_tool"} == set(
        simulator.requests[0].conversation.tools
    )
    assert [entry["name"] for entry in listed if entry["needs_approval"]] == [
        "brand.archive",
        "brand.create",
        "brand.delete",
        "notes_wipe",
    ]


def test_another_tenants_agent_and_a_bad_context_are_refused(api, other_api, agent):
    path = f"/api/v1/agents/{agent.pk}/tools"
    assert [other_api.get(path).status_code, other_api.get(f"{path}/product.get").status_code] == [404, 404]
    assert [api.get(path, {"context": text}).status_code for text in ("{", "[]")] == [400, 400]
    assert create_api_client(agent.tenant, scopes=["approve"]).get(path).status_code == 403


def test_signals_come_from_the_tenants_secrets_the_agent_and_the_task(server, api, other_api, agent, simulator):
    signals = [{"kind": "auth", "providerId": "github"}, {"kind": "config", "path": "crm.url"}]
    api.patch(server, {"availability": {"allOf": [*signals, {"kind": "context", "key": "role", "equals": "admin"}]}})
    other_api.post("/api/v1/secrets", {"name": "github", "value": "not this tenant's"})
    reasons = [entry["reason"] for entry in get_tool_decision(api, agent, "notes_read")["diagnostics"]]
    assert reasons == ["auth-missing", "config-missing", "context-mismatch"]

    api.post("/api/v1/secrets", {"name": "github", "value": "a token"})
    update_fields(agent, config={"crm": {"url": "https://crm.example.com"}})
    for role, visible in (("admin", True), ("guest", False)):
        assert get_tool_decision(api, agent, "notes_read", context=json.dumps({"role": role}))["allowed"] is visible
        run_scripted_task(api, simulator, context={"role": role})
        assert ("notes_read" in get_offered_tools_text(simulator)) is visible


def test_only_staff_learn_which_variable_is_missing(notes, api, agent, internal_api, admin_client, simulator):
    register_server(
        internal_api,
        build_http_transport(notes),
        build_internal_servers_path(agent.tenant),
        availability={"kind": "env", "name": "OPERATOR_FLAG"},
    )
    task = run_scripted_task(api, simulator, Call("notes_read"))
    assert get_tool_decision(api, agent, "notes_read")["diagnostics"][0]["reason"] == "env-missing"
    response_texts = [api.get(f"/api/v1/{path}").text for path in ("mcp-servers", f"agents/{agent.pk}/tools")]
    assert "OPERATOR_FLAG" not in str([response_texts, task, get_tool_results(simulator)])
    assert "OPERATOR_FLAG" in admin_client.get(reverse("admin:agents_agent_tools", args=[agent.pk])).text


def test_staff_enable_an_installed_plugin_for_one_tenant(
    shipping_plugin, api, agent, other_api, admin_client, simulator
):
    tenant, quote = agent.tenant, Call("shipping_quote", {"kilograms": 2})
    for name in ("shipping.quote", "shipping_quote"):
        assert get_tool_decision(api, agent, name) == get_tool_decision(api, agent, "never.installed") | {"name": name}
    assert "is not enabled" in admin_client.get(reverse("admin:agents_agent_tools", args=[agent.pk])).text
    assert "shipping" not in api.get(f"/api/v1/agents/{agent.pk}/tools").text

    page = reverse("admin:tenants_tenant_change", args=[tenant.pk])
    form = {name: value for name, value in admin_client.get(page).context["adminform"].form.initial.items() if value}
    response = admin_client.post(page, form | {"enabled_plugins": ["unknown"]})
    assert list(response.context["adminform"].form.errors) == ["enabled_plugins"]
    admin_client.post(page, form | {"enabled_plugins": ["shipping"]})

    assert "shipping.quote" in api.get(f"/api/v1/agents/{agent.pk}/tools").text
    run_scripted_task(api, simulator, quote)
    assert '{"usd":8.0}' in get_tool_results(simulator)[0]
    run_scripted_task(other_api, simulator, quote)
    assert "No tool has this name" in get_tool_results(simulator)[0]


def test_the_choices_say_which_plugins_are_broken_or_missing(install_plugin, tenant, admin_client):
    install_plugin("broken_tools", "raise RuntimeError('no licence')", {"broken": "broken_tools"})
    update_fields(tenant, enabled_plugins=["gone"])
    page = admin_client.get(reverse("admin:tenants_tenant_change", args=[tenant.pk])).text
    assert "broken: did not load. RuntimeError: no licence" in page
    assert "gone: not installed" in page


@pytest.mark.parametrize(
    ("allow", "listed", "outcome"),
    [("*", True, "allow list does not include"), ("http-fetch", False, "not a public"), ("http-fetch", True, "A page")],
)
def test_fetching_needs_the_allow_list_and_a_listed_host(
    notes, settings, api, agent, simulator, allow, listed, outcome
):
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [notes.host] if listed else []
    update_fields(agent, tool_policy={"allow": [allow]})
    run_scripted_task(api, simulator, Call("http-fetch", {"url": f"http://{notes.host}/page"}))
    assert outcome in get_tool_results(simulator)[0]
    assert len(notes.requests) == (outcome == "A page")
