import pytest
from django.utils.html import escape

from agents.lifecycle.edited_arguments import restore_unchanged_values, validate_edit
from agents.models import Approval, Product
from common.errors import InvalidField
from runtime.security.redaction import Redactor
from runtime.simulator import Call
from tests.service.tools.helpers import (
    get_tool_decision,
    get_tool_results,
    list_events,
    list_pending_approvals,
    resume_task,
    run_scripted_task,
    update_fields,
)

RULE = {"tool": "product.create", "when": "args.name.startsWith('Gold')"}
SECRET = "token-0123456789"


@pytest.fixture(autouse=True)
def agent_with_condition(agent):
    update_fields(agent, approval={"require": [RULE]})


def start_task(api, simulator, **arguments):
    return run_scripted_task(api, simulator, Call("product_create", {"name": "Gold kettle"} | arguments))


def approve(api, arguments):
    return api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve", {"arguments": arguments})


def test_only_a_call_that_meets_the_condition_waits(api, agent, simulator):
    steps = (Call("product_create", {"name": name}) for name in ("Kettle", "Gold kettle"))
    assert run_scripted_task(api, simulator, *steps)["status"] == "waiting_approval"
    assert (Product.objects.get().name, RULE["when"] in list_pending_approvals(api)[0]["rule"]) == ("Kettle", True)
    assert get_tool_decision(api, agent, "product.create")["needs_approval"]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (RULE | {"when": "args.price >"}, "skip[1].when: is not valid CEL"),
        (RULE | {"when": "price > 1"}, "unknown variable 'price'"),
        (RULE | {"tool": "^product"}, "skip[1]: is not a tool name"),
        ({"tool": "product.create"}, "skip[1].when: is required"),
        ({"tool": "product.create", "if": "true"}, "skip[1].if: unknown key"),
        (7, "skip[1]: should be a valid string"),
    ],
)
def test_an_invalid_rule_is_named_and_not_stored(api, agent, rule, cause):
    response = api.patch(f"/api/v1/agents/{agent.pk}", {"approval": {"skip": [RULE, rule]}})
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.json()
    assert api.get(f"/api/v1/agents/{agent.pk}").json()["approval"] == {"require": [RULE]}


def test_edited_arguments_are_what_runs(api, simulator):
    task = start_task(api, simulator)
    decided = approve(api, {"name": "Gold cup"}).json()
    assert (decided["arguments"], decided["edited_arguments"]) == ({"name": "Gold kettle"}, {"name": "Gold cup"})
    assert (resume_task(task).status, Product.objects.get().name, Approval.objects.count()) == (
        "completed",
        "Gold cup",
        1,
    )
    assert 'to {"name":"Gold cup"}' in get_tool_results(simulator)[0]
    assert list_events(task, "approval_decided")[0]["edited_arguments"] == {"name": "Gold cup"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": 7}, "name: "),
        ({}, "required"),
        ([], "Must be an object"),
        ({"name": SECRET}, "stored secret"),
        ({"name": "Cup", "description": "Now [redacted]"}, "left as it is"),
    ],
)
def test_an_invalid_edit_leaves_the_approval_pending(api, simulator, arguments, cause):
    api.post("/api/v1/secrets", {"name": "SHOP_TOKEN", "value": SECRET})
    start_task(api, simulator, description=f"Key {SECRET}")
    response = approve(api, arguments)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.json()
    assert Approval.objects.get().status == "pending"


def test_a_masked_value_that_an_edit_leaves_unchanged_keeps_its_original(api, simulator):
    api.post("/api/v1/secrets", {"name": "SHOP_TOKEN", "value": SECRET})
    task = start_task(api, simulator, description=f"Key {SECRET}")
    approve(api, list_pending_approvals(api)[0]["arguments"] | {"name": "Cup"})
    resume_task(task)
    assert list(Product.objects.values_list("name", "description")) == [("Cup", f"Key {SECRET}")]


@pytest.mark.parametrize(
    ("verb", "text", "status", "edited"),
    [
        ("approve", '{"name": "Cup"}', "approved", {"name": "Cup"}),
        ("approve", '{\r\n  "name": "Gold kettle"\r\n}', "approved", None),
        ("approve", '{"name": ', "pending", None),
        ("deny", '{"name": ', "denied", None),
    ],
)
def test_staff_edit_arguments_in_the_admin(api, admin_client, simulator, verb, text, status, edited):
    start_task(api, simulator)
    admin_client.post(f"/admin/agents/approval/{Approval.objects.get().pk}/{verb}/", {"arguments": text})
    assert list(Approval.objects.values_list("status", "edited_arguments")) == [(status, edited)]


@pytest.mark.parametrize("text", ["{name: 'Cup'}", '{"name": ["</textarea>"]}'])
def test_the_admin_redisplays_a_rejected_edit(api, admin_client, simulator, text):
    start_task(api, simulator)
    fields = {"arguments": text, "reason": "A smaller one.", "next": "/admin/playground/"}
    html = admin_client.post(f"/admin/agents/approval/{Approval.objects.get().pk}/approve/", fields).text
    assert "Nothing was decided. arguments: " in html
    assert '<details class="kn-arguments-editor" open>' in html
    assert f">{escape(text)}</textarea>" in html
    assert ">A smaller one.</textarea>" in html
    assert 'name="next" value="/admin/playground/"' in html


def test_a_masked_list_item_keeps_its_original_when_another_item_is_edited():
    approval = Approval(arguments={"argv": ["push", "[redacted]"]})
    original, edited = {"argv": ["push", SECRET]}, {"argv": ["pull", "[redacted]"]}
    validate_edit(approval, edited, Redactor())
    assert restore_unchanged_values(edited, approval.arguments, original) == {"argv": ["pull", SECRET]}
    with pytest.raises(InvalidField, match="same length"):
        validate_edit(approval, {"argv": ["[redacted]"]}, Redactor())
