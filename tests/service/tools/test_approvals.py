import threading
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from agents.execution.leases import count_held_leases
from agents.execution.recovery import run_recovery
from agents.models import Approval, Product, Task
from runtime.simulator import Call, Say
from tenants.models import AuditEntry
from tests.service.factories import ProductFactory, create_api_client
from tests.service.tools.helpers import (
    get_tool_results,
    list_events,
    list_pending_approvals,
    resume_task,
    run_before_lease_release,
    run_scripted_task,
    update_fields,
)


def build_create_call(name):
    return Call("product_create", {"name": name})


def post_decision(client, approval, verb, **body):
    return client.post(f"/api/v1/approvals/{approval['id']}/{verb}", body or None)


def list_product_names():
    return sorted(Product.objects.values_list("name", flat=True))


@pytest.fixture(autouse=True)
def agent_requiring_approval(agent):
    update_fields(agent, approval={"require": ["product.create"]})


def test_a_destructive_call_waits_without_a_worker_and_runs_once_approved(api, tenant, simulator):
    product = ProductFactory(tenant=tenant)
    task = run_scripted_task(api, simulator, Call("product_delete", {"id": product.pk}))
    [approval] = list_pending_approvals(api)
    assert (task["status"], count_held_leases(), Task.objects.get().lease_token) == ("waiting_approval", 0, None)
    assert (approval["task"], approval["tool"]) == (task["id"], "product.delete")
    assert (approval["arguments"], list_product_names()) == ({"id": product.pk}, [product.name])

    decided = post_decision(api, approval, "approve").json()
    assert (decided["status"], decided["decided_by"]) == ("approved", str(api.key))
    assert (resume_task(task).status, list_product_names(), len(simulator.requests)) == ("completed", [], 2)
    assert AuditEntry.objects.get(object_id=approval["id"]).action == "approved"


@pytest.mark.parametrize("second", ["Kettle", "Toaster"], ids=["the same arguments", "other arguments"])
def test_an_approval_is_valid_for_one_call_only(api, simulator, second):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"), build_create_call(second))
    [first] = list_pending_approvals(api)
    post_decision(api, first, "approve")
    assert (resume_task(task).status, list_product_names()) == ("waiting_approval", ["Kettle"])
    assert [entry["arguments"] for entry in list_pending_approvals(api)] == [{"name": second}]
    assert post_decision(api, first, "approve").json()["error"]["code"] == "approval_decided"


def test_a_decision_that_comes_before_the_task_has_paused_is_not_missed(api, simulator, monkeypatch):
    run_before_lease_release(monkeypatch, lambda: post_decision(api, list_pending_approvals(api)[0], "approve"))
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    assert (task["status"], list_product_names()) == ("completed", ["Kettle"])


def test_an_approval_of_other_arguments_does_not_let_the_call_run(api, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    post_decision(api, list_pending_approvals(api)[0], "approve")
    Approval.objects.update(call_digest="of another call")
    assert (resume_task(task).status, list_product_names()) == ("waiting_approval", [])


def test_the_model_sees_why_it_was_denied(api, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    post_decision(api, list_pending_approvals(api)[0], "deny", reason="We sell no kettles.")
    assert (resume_task(task).status, list_product_names()) == ("completed", [])
    assert "We sell no kettles." in get_tool_results(simulator)[0]


def test_an_expired_approval_cannot_be_approved_and_the_task_continues(api, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    [approval] = list_pending_approvals(api)
    Approval.objects.update(expires_at=timezone.now())
    late = post_decision(api, approval, "approve")
    assert (late.status_code, late.json()["error"]["message"]) == (409, "This approval is already expired.")
    run_recovery()
    assert (resume_task(task).status, Approval.objects.get().status, list_product_names()) == (
        "completed",
        "expired",
        [],
    )
    assert "Nobody decided in time." in get_tool_results(simulator)[0]


def test_the_deadline_is_paused_while_an_approval_is_pending(api, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"), timeout_seconds=60)
    day = timedelta(days=1)
    Task.objects.update(deadline_at=F("deadline_at") - day, clock_stopped_at=F("clock_stopped_at") - day)
    run_recovery()
    post_decision(api, list_pending_approvals(api)[0], "approve")
    assert (resume_task(task).status, list_product_names()) == ("completed", ["Kettle"])


def test_a_rounds_approvals_are_requested_together_and_its_calls_run_in_order(api, simulator):
    task = run_scripted_task(
        api, simulator, Say(calls=[build_create_call("A"), build_create_call("B"), build_create_call("C")])
    )
    first, second, third = list_pending_approvals(api)
    post_decision(api, third, "approve")
    post_decision(api, second, "deny")
    assert (resume_task(task).status, list_product_names()) == ("waiting_approval", [])
    post_decision(api, first, "approve")
    assert (resume_task(task).status, list_product_names()) == ("completed", ["A", "C"])


def test_policy_is_checked_again_and_the_other_request_is_withdrawn_at_once(api, tenant, simulator):
    simulator.script(Say(calls=[build_create_call("A"), build_create_call("B")]))
    task = run_scripted_task(api, simulator, Call("product_get", {"id": 0}))
    first, second = list_pending_approvals(api)
    update_fields(tenant, tool_policy={"deny": ["product.create"]})
    post_decision(api, first, "approve")
    assert (resume_task(task).status, list_product_names()) == ("completed", [])
    assert "The tenant policy denies" in get_tool_results(simulator)[0]
    # Finishing a task cancels its pending approvals without an event, so this event proves an earlier withdrawal.
    assert list_events(task, "approval_decided")[-1] | {"reason": ""} == {
        "approval_id": second["id"], "tool": "product.create", "status": "cancelled", "reason": "", "decided_by": "",
    }  # fmt: skip


def test_a_request_behind_one_that_still_waits_is_withdrawn_too(api, tenant, simulator):
    task = run_scripted_task(
        api, simulator, Say(calls=[build_create_call("A"), Call("product_delete", {"id": 1}), build_create_call("C")])
    )
    first, _, third = list_pending_approvals(api)
    update_fields(tenant, tool_policy={"deny": ["product.delete"]})
    post_decision(api, third, "deny")
    assert (resume_task(task).status, list_pending_approvals(api)) == ("waiting_approval", [first])


def test_dropping_the_rule_does_not_overturn_a_denial(api, agent, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    update_fields(agent, approval={})
    post_decision(api, list_pending_approvals(api)[0], "deny")
    assert (resume_task(task).status, list_product_names()) == ("completed", [])


def test_cancelling_the_task_withdraws_its_request(api, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    [approval] = list_pending_approvals(api)
    api.post(f"/api/v1/tasks/{task['id']}/cancel")
    assert (list_pending_approvals(api), post_decision(api, approval, "approve").status_code) == ([], 409)


def test_arguments_with_a_nul_are_stored(api, simulator):
    run_scripted_task(api, simulator, build_create_call("a\x00b"))
    assert list_pending_approvals(api)[0]["arguments"] == {"name": "a\ufffdb"}


def test_concurrent_decisions_give_one_outcome(run_in_background, api, tenant, simulator):
    task = run_scripted_task(api, simulator, build_create_call("Kettle"))
    [approval], verbs = list_pending_approvals(api), ["approve", "deny"] * 4
    barrier = threading.Barrier(len(verbs))

    def decide(client, verb):
        barrier.wait()
        return post_decision(client, approval, verb)

    replies = [
        future.result() for future in [run_in_background(decide, create_api_client(tenant), verb) for verb in verbs]
    ]
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 7
    [outcome] = [reply.json()["status"] for reply in replies if reply.status_code == 200]
    assert [event["status"] for event in list_events(task, "approval_decided")] == [outcome]
    assert (resume_task(task).status, list_product_names()) == (
        "completed",
        ["Kettle"] if outcome == "approved" else [],
    )


def test_only_the_tenants_approvers_decide(api, tenant, other_api, simulator):
    run_scripted_task(api, simulator, build_create_call("Kettle"))
    [approval], submitter = list_pending_approvals(api), create_api_client(tenant, scopes=["submit", "manage"])
    assert (list_pending_approvals(submitter), list_pending_approvals(other_api)) == ([approval], [])
    assert other_api.get(f"/api/v1/approvals/{approval['id']}").status_code == 404
    for verb in ("approve", "deny"):
        assert [post_decision(client, approval, verb).status_code for client in (submitter, other_api)] == [403, 404]
    assert post_decision(create_api_client(tenant, scopes=["approve"]), approval, "deny").status_code == 200


def test_the_list_filters_by_task_and_status(api, simulator):
    simulator.script(build_create_call("A"))
    first, second = run_scripted_task(api, simulator, build_create_call("B")), run_scripted_task(api, simulator)
    post_decision(api, list_pending_approvals(api)[0], "deny")

    def list_task_ids(query):
        return [entry["task"] for entry in api.get(f"/api/v1/approvals?{query}").json()["results"]]

    assert (list_task_ids(f"task={second['id']}"), list_task_ids("status=denied")) == ([second["id"]], [first["id"]])
    assert [api.get(f"/api/v1/approvals?{query}").status_code for query in ("status=x", "task=x", "x=1")] == [400] * 3


@pytest.mark.parametrize("body", [{"reason": 7}, {"reason": "x" * 2001}, {"arguments": {}}], ids=range(3))
def test_an_invalid_decision_body_decides_nothing(api, simulator, body):
    run_scripted_task(api, simulator, build_create_call("Kettle"))
    [approval] = list_pending_approvals(api)
    assert post_decision(api, approval, "approve", **body).json()["error"]["fields"].keys() == body.keys()
    assert list_pending_approvals(api) == [approval]
