"""A pattern that is accepted takes effect, and one that matches nothing is reported."""

import pytest

from agents.models import Agent, Product
from runtime.simulator import Call
from runtime.tools.base import Tool
from runtime.tools.executor import Access, ToolExecutor
from runtime.tools.policy import ApprovalRules, PolicyLayer, ToolPolicy
from runtime.toolset import build_wire_names
from tests.service.factories import create_api_client
from tests.service.tools.helpers import get_tool_decision, run_scripted_task, update_fields

PATTERN_LISTS = [("tool_policy", "allow"), ("tool_policy", "deny"), ("approval", "require"), ("approval", "skip")]
MALFORMED_PATTERNS = [
    *("backend.refund(amount>100)", "backend.refund[amount>100]", "backend.refund ", "a.get,b.get", "a.get|b.get"),
    *("^backend", r"backend\..*", "backend.+", "product.{get,search}", "!product.get", "a[bc", "a[]", "a[z-a]", "a\n"),
]  # fmt: skip
CREATE_PRODUCT = Call("product_create", {"name": "Kettle"})


@pytest.mark.parametrize(("field", "list_name"), PATTERN_LISTS)
def test_a_malformed_pattern_is_refused_with_its_path(api, agent, field, list_name):
    for pattern in MALFORMED_PATTERNS:
        body = {"name": "new", field: {list_name: ["product.get", pattern]}}
        for response in (api.post("/api/v1/agents", body), api.patch(f"/api/v1/agents/{agent.pk}", body)):
            assert response.status_code == 400, pattern
            assert response.json()["error"]["fields"][field][0].startswith(f"{list_name}[1]: ")


def test_every_glob_form_is_accepted(api):
    patterns = ["*", "http-fetch", "git_?og", "v[0-9].get", "[!a]*", "@scope/tool:run", "größe.get"]
    assert api.post("/api/v1/agents", {"name": "new", "tool_policy": {"deny": patterns}}).status_code == 201


def test_the_admin_refuses_a_malformed_pattern_for_agents_keys_and_organisations(admin_client, tenant):
    form = {"name": "new", "tenant": tenant.pk, "tool_policy": '{"deny": ["refund(amount>100)"]}'}
    for page in ("agents/agent", "tenants/apikey", "tenants/tenant"):
        errors = admin_client.post(f"/admin/{page}/add/", form).context["adminform"].form.errors
        assert errors["tool_policy"][0].startswith("deny[0]: ")


@pytest.mark.parametrize("pattern", ["product_create", "product_*", "*_create"])
def test_a_wire_name_in_require_pauses_the_call(api, agent, simulator, pattern):
    update_fields(agent, approval={"require": [pattern]})

    assert run_scripted_task(api, simulator, CREATE_PRODUCT)["status"] == "waiting_approval"
    assert not Product.objects.exists()


@pytest.mark.parametrize("layer", ["agent", "key", "tenant"])
@pytest.mark.parametrize("name", ["product.create", "kernel.call_task_tool"])
def test_a_wire_name_in_deny_blocks_the_tool(api, agent, tenant, layer, name):
    update_fields(
        {"agent": agent, "key": api.key, "tenant": tenant}[layer], tool_policy={"deny": [name.replace(".", "_")]}
    )

    decision = get_tool_decision(api, agent, name)

    assert (decision["allowed"], decision["layer"]) == (False, layer)


@pytest.mark.parametrize("other_names", [[], ["backend_refund"]], ids=["alone", "colliding"])
@pytest.mark.parametrize("name", ["backend.refund", "backend." + "refund" * 12], ids=["short", "over 64 characters"])
def test_a_hashed_wire_name_matches_too(name, other_names):
    tools = [Tool(tool_name, "", {}, dict) for tool_name in (name, *other_names)]
    patterns = (build_wire_names([name, *other_names])[name],)
    denying = Access(layers=(PolicyLayer("platform", ToolPolicy(deny=patterns)),))
    requiring = Access(approval=(ApprovalRules(require=patterns, skip=("*",)),))

    assert not ToolExecutor(tools, lambda: denying).check_access(tools[0]).allowed
    assert ToolExecutor(tools, lambda: requiring).check_access(tools[0]).needs_approval


@pytest.mark.parametrize("pattern", ["product_delete", "product_*"])
def test_a_wire_name_widens_neither_allow_nor_skip(api, agent, pattern):
    update_fields(agent, approval={"skip": [pattern]})
    assert get_tool_decision(api, agent, "product.delete")["needs_approval"]

    update_fields(agent, tool_policy={"allow": [pattern]})
    assert not get_tool_decision(api, agent, "product.delete")["allowed"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"tool_policy": {"allow": ["product.delete(id=1)"]}}, (False, False)),
        ({"tool_policy": {"deny": [" product.delete (id=1)"]}}, (False, False)),
        ({"approval": {"skip": ["product.delete(id=1)"]}}, (True, True)),
        ({"approval": {"skip": ["*"], "require": ["product.delete(id>100)"]}}, (True, True)),
        ({"approval": {"skip": ["*"], "require": ["brand.delete(id>100)", "(("]}}, (True, False)),
    ],
)
def test_a_stored_malformed_pattern_loads_and_only_restricts(api, agent, simulator, rules, expected):
    update_fields(agent, **rules)

    decision = get_tool_decision(api, agent, "product.delete")

    assert (decision["allowed"], decision["needs_approval"]) == expected
    assert run_scripted_task(api, simulator)["status"] == "completed"
    assert api.patch(f"/api/v1/agents/{agent.pk}", {"description": "Edited."}).status_code == 200


def test_the_reply_lists_the_patterns_that_match_no_tool(api):
    body = {
        "name": "new",
        "tool_policy": {"allow": ["product.*", "memory_get", "http-fetch"], "deny": ["agent.*", "kernel_*", "Brand.*"]},
        "approval": {"require": ["product_update", "backend.refund"], "skip": ["product.delete", "prodcut.*"]},
    }

    created = api.post("/api/v1/agents", body).json()

    assert [(warning["code"], warning["field"], warning["pattern"]) for warning in created["warnings"]] == [
        ("unmatched_pattern", "tool_policy.allow", "memory_get"),
        ("unmatched_pattern", "tool_policy.deny", "Brand.*"),
        ("unmatched_pattern", "approval.require", "backend.refund"),
        ("unmatched_pattern", "approval.skip", "prodcut.*"),
    ]
    assert "'memory.get'" in created["warnings"][0]["message"]
    url = f"/api/v1/agents/{created['id']}"
    assert api.get(url).json()["warnings"] == created["warnings"]
    assert api.patch(url, {"tool_policy": {}, "approval": {}}).json()["warnings"] == []


@pytest.mark.parametrize("page", ["agents/agent", "tenants/apikey", "tenants/tenant"])
def test_the_admin_shows_the_patterns_that_match_no_tool(admin_client, tenant, agent, page):
    owner = {"agents/agent": agent, "tenants/apikey": create_api_client(tenant).key, "tenants/tenant": tenant}[page]
    update_fields(owner, tool_policy={"deny": ["prodcut.*", "product.*"]})

    text = admin_client.get(f"/admin/{page}/{owner.pk}/change/").text

    assert "&#x27;prodcut.*&#x27; matches no tool" in text
    assert "&#x27;product.*&#x27; matches no tool" not in text


def test_saving_in_the_admin_reports_a_pattern_that_matches_no_tool(admin_client, tenant):
    form = {"name": "new", "tenant": tenant.pk, "role": "general", "approval": '{"require": ["refund"]}'}

    response = admin_client.post("/admin/agents/agent/add/", form, follow=True)

    assert Agent.objects.filter(name="new").exists()
    assert "&#x27;refund&#x27; matches no tool" in response.text
