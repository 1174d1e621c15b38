"""Scripts in the service: approvals, sub-agents, a killed worker and the task's page."""

import threading

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from agents.execution.leases import count_held_leases
from agents.models import Approval, Product, Task
from routing.policies import save_policy
from runtime.simulator import Call
from tenants.audit import Actor
from tests.service.engine import run_task
from tests.service.factories import ProductFactory
from tests.service.subagents.team import team  # noqa: F401
from tests.service.tools.helpers import (
    get_tool_results,
    list_events,
    list_pending_approvals,
    resume_task,
    run_scripted_task,
    update_fields,
)
from tests.service.tools.test_restarts import start_server, wait_for_task
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def offer_scripts(agent):
    save_policy(Actor.from_system("test"), agent, {"efficiency": {"scripts": "always"}})


def build_script_call(code):
    return Call("kernel_run_script", {"code": code})


def list_product_names():
    return sorted(Product.objects.values_list("name", flat=True))


def test_script_waits_for_an_approval_without_a_worker(api, simulator):
    code = """
old = await product_create(name="Old")
await product_delete(id=old["id"])
(await product_create(name="New"))["status"]"""
    task = run_scripted_task(api, simulator, build_script_call(code))
    [approval] = list_pending_approvals(api)
    assert (task["status"], count_held_leases(), list_product_names()) == ("waiting_approval", 0, ["Old"])
    assert (approval["tool"], approval["arguments"]) == ("product.delete", {"id": Product.objects.get().pk})

    api.post(f"/api/v1/approvals/{approval['id']}/approve")

    assert (resume_task(task).status, list_product_names()) == ("completed", ["New"])
    assert get_tool_results(simulator) == [
        "<untrusted>\ncreated\nWrites done: product.create (2), product.delete (1)\n</untrusted>"
    ]
    assert len(list_events(task, "script_started")) == 1


def test_refusal_withdraws_only_the_approval_of_the_refused_call(api, tenant, agent, simulator):
    product = ProductFactory(tenant=tenant)
    update_fields(agent, approval={"require": ["product.create"]})
    code = f"await asyncio.gather(product_create(name='A'), product_delete(id={product.pk}), product_create(name='B'))"
    task = run_scripted_task(api, simulator, build_script_call(code))
    update_fields(agent, tool_policy={"deny": ["product.delete"]})

    api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve")

    assert resume_task(task).status == "waiting_approval"
    statuses = dict(Approval.objects.values_list("call_key", "status"))
    assert statuses == {"1.0.0.0": "approved", "1.0.1.0": "cancelled", "1.0.2.0": "pending"}


def test_script_starts_sub_agents_and_continues_with_their_answers(api, team):  # noqa: F811
    code = """
reports = await asyncio.gather(*[agent_spawn(agent="researcher", goal=goal) for goal in ("A", "B")])
(await agent_spawn(agent="writer", goal=" and ".join(report["result"] for report in reports)))["result"]"""
    team.script_task("Delegate", build_script_call(code))

    task = run_task(api, "Delegate", synthesize=False)

    assert "Did Did A. and Did B.." in task["result"]
    assert Task.objects.filter(parent=task["id"]).count() == 3


def test_script_survives_sigkill_during_a_write_and_repeats_none(server, notes, kernova, simulator, api):
    killed = threading.Event()
    notes.call_hooks["add"] = lambda: len(notes.notes) == 2 and killed.wait(60)
    code = """
for text in ("first", "second", "third"):
    try:
        await notes_add(text=text)
    except RuntimeError:
        pass
await notes_read()"""
    simulator.script(build_script_call(code), "Done.")
    first = start_server(kernova, KERNOVA_ALLOW_PRIVATE_HOSTS=notes.host)
    task = first.create_client(api.token).post("/api/v1/tasks", json={"goal": "Note it.", "synthesize": False}).json()
    wait_until(lambda: len(notes.notes) == 2)
    first.kill()
    killed.set()

    client = start_server(kernova, KERNOVA_ALLOW_PRIVATE_HOSTS=notes.host).create_client(api.token)
    # Until a write to the tool succeeds, each call to it may be a retry of the one with the unknown outcome.
    for text, verb in (("second", "deny"), ("third", "approve")):
        assert wait_for_task(client, task)["status"] == "waiting_approval"
        [approval] = client.get("/api/v1/approvals?status=pending").json()["results"]
        assert (approval["arguments"], approval["in_doubt"]) == ({"text": text}, True)
        client.post(f"/api/v1/approvals/{approval['id']}/{verb}")

    assert wait_for_task(client, task)["result"] == "Done."
    assert notes.notes == ["first", "second", "third"]
    assert '{"text":"second"}: may or may not have taken effect' in get_tool_results(simulator)[0]


def test_task_page_shows_the_code_with_its_calls_beneath_it(admin_page, api, simulator):
    code = "# <b>Markup</b> stays text.\nfor name in ('A', 'B'):\n    await product_create(name=name)\n'Created.'"
    task = run_scripted_task(api, simulator, build_script_call(code + "\n# " + "x" * 5_000))

    admin_page.goto(reverse("admin:agents_task_change", args=[task["id"]]))

    script = admin_page.locator("[data-type=script_started]")
    expect(script.locator("pre")).to_have_text(code + "\n# " + "x" * 5_000)
    expect(script.locator("pre")).to_be_visible()
    calls = admin_page.locator("[data-type=script_started] ~ [data-script]")
    expect(calls).to_contain_text(["product.create", "product.create"])
    expect(admin_page.locator("[data-script] + li:not([data-script])")).to_contain_text("Script result")
    assert calls.first.locator("p").first.bounding_box()["x"] > script.locator("p").first.bounding_box()["x"]
