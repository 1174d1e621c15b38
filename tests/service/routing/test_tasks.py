"""How routing policies apply to real tasks."""

import threading
from decimal import Decimal

from playwright.sync_api import expect

from agents.models import Task
from routing.discovery import discover_models
from routing.policies import save_policy
from runtime.simulator import Call, Say
from runtime.simulator.models import rates
from tests.service.engine import run_task
from tests.service.factories import ACTOR, ProductFactory
from tests.service.routing.helpers import EXAMPLE_POLICY, add_listed_models, get_editor_url, get_policy_url
from tests.waiting import wait_until

SEARCH_CALL = Call("product_search", {"query": "kettle"})


def list_task_calls(task):
    return list(Task.objects.get(pk=task["id"]).calls.order_by("pk").values_list("phase", "model", "policy_version"))


def test_a_policy_edited_in_the_browser_applies_to_the_next_task_and_not_the_running_one(
    admin_page, simulator, run_in_background, api, agent
):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-haiku-5-5"}, "synthesis": {"model": "claude-haiku-5-5"}})
    page, edited = admin_page, threading.Event()
    page.goto(get_editor_url(agent))
    simulator.script(Say(calls=[SEARCH_CALL], gate=edited), "Found it.", "The first answer.")
    running = run_in_background(run_task, api)
    try:
        wait_until(lambda: simulator.requests)
        for phase, model in [("Task execution", "claude-sonnet-5"), ("Final synthesis", "claude-opus-5")]:
            page.get_by_role("group", name=phase).get_by_label("Model", exact=True).select_option(model)
        page.get_by_role("button", name="Save policy").click()
        expect(page.locator("#history")).to_contain_text("Version 2")
        assert Task.objects.get().status == "running"
    finally:
        edited.set()
    first = running.result(30)
    simulator.script(SEARCH_CALL, "Found it.", "The second answer.")
    second = run_task(api)

    assert (first["result"], second["result"]) == ("The first answer.", "The second answer.")
    assert list_task_calls(first) == [(phase, "claude-haiku-5-5", 1) for phase in ("loop", "loop", "synthesis")]
    assert list_task_calls(second) == [("loop", "claude-sonnet-5", 2)] * 2 + [("synthesis", "claude-opus-5", 2)]
    assert [request.model for request in simulator.requests] == [
        model for _, model, _ in list_task_calls(first) + list_task_calls(second)
    ]


def test_the_example_policy_finishes_an_ordinary_task_within_its_budget(
    simulator, use_providers, api, internal_api, agent, tenant
):
    use_providers("moonshot", "openai")
    internal_api.put(get_policy_url(agent), EXAMPLE_POLICY)
    description = "A steel kettle that holds 1.7 litres and boils a cup in under a minute. " * 60
    kettles = [ProductFactory(tenant=tenant, name=f"Kettle {n}", description=description) for n in range(20)]
    reads = [Say(calls=[Call("product_get", {"id": kettle.pk})], reasoning_tokens=500) for kettle in kettles[:5]]
    report = "Kettle 3 is the best value. " * 150
    simulator.script(SEARCH_CALL, *reads, "I have compared them.", Say(report, reasoning_tokens=1_000))

    task = run_task(api, "Compare our kettles and recommend one.")

    assert (task["status"], task["result"].strip()) == ("completed", report.strip())
    assert [request.model for request in simulator.requests] == ["kimi-k3"] * 7 + ["gpt-6-astra"]
    synthesis = simulator.requests[-1]
    assert "1.7 litres" in synthesis.conversation.last_user_text
    assert synthesis.body["reasoning"]["effort"] == "low"
    assert 0 < Decimal(task["cost_usd"]) == simulator.bill < 1
    # The full output limit would exceed the $1 budget, so the call is sent with a lower one.
    assert 10_000 < synthesis.body["max_output_tokens"] < 16_384


def test_a_discovered_model_serves_a_task_at_prices_marked_as_estimates(providers, api, agent):
    providers.connect("xai")
    add_listed_models(providers, "xai", "grok-9.7", rates=rates("2", "6"))
    discover_models()
    save_policy(ACTOR, agent, {"loop": {"model": "grok-9.7"}})
    task = run_task(api)
    call = Task.objects.get(pk=task["id"]).calls.get()
    assert (task["status"], call.model, call.estimated_prices) == ("completed", "grok-9.7", True)
    assert 0 < Decimal(task["cost_usd"]) == providers.bill
