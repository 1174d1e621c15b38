"""A tenant submits a task, and an agent finishes it."""

from decimal import Decimal

import pytest
from django.utils import timezone

from agents.execution.recovery import run_recovery
from agents.models import Product, Step, Task
from analytics.models import LlmCall
from routing.policies import save_policy
from runtime.simulator import NO_USAGE, Call, Counts, Disconnect, Fail, Say
from tenants.models import AuditEntry
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, ProductFactory
from tests.service.subagents.team import advance_time

# Uncached input, cache read, cache write and output tokens of the three calls. Totals: 1,300, 4,100, 2,300 and 100.
TOKEN_COUNTS = [(1000, 0, 2000, 50), (200, 2000, 100, 30), (100, 2100, 200, 20)]


@pytest.mark.parametrize(
    ("provider", "model", "protocol", "cost"),
    [
        # 1,300 x 10 + 4,100 x 1 + 2,300 x 12.50 + 100 x 50 millionths of a dollar.
        ("openai", "gpt-6-astra", "responses", "0.05085"),
        # 1,300 x 2 + 4,100 x 0.20 + 2,300 x 2.50 + 100 x 10.
        ("anthropic", "claude-sonnet-5", "messages", "0.01017"),
        # 1,300 x 3 + 4,100 x 0.30 + 2,300 x 3 + 100 x 15.
        ("moonshot", "kimi-k3", "chat", "0.01353"),
    ],
)
def test_a_product_is_looked_up_and_changed_through_each_adapter(
    api, agent, simulator, use_providers, provider, model, protocol, cost
):
    use_providers(provider)
    save_policy(ACTOR, agent, {"loop": {"model": model}})
    kettle = ProductFactory(tenant=agent.tenant, name="Trail Kettle", price=39)
    usage = [Counts(fresh=f, cache_read=r, cache_write=w, output=o) for f, r, w, o in TOKEN_COUNTS]
    simulator.script(
        Say("", [Call("product_search", {"query": "kettle"})], usage=usage[0]),
        Say("", [Call("product_update", {"id": kettle.pk, "price": 42.5})], usage=usage[1]),
        Say("It now costs $42.50.", usage=usage[2]),
    )

    task = run_task(api, "Find the kettle and change its price to 42.50.", synthesize=False)

    assert (task["status"], task["result"], task["error"]) == ("completed", "It now costs $42.50.", None)
    assert Product.objects.get().price == Decimal("42.5")
    assert {request.protocol for request in simulator.requests} == {protocol}
    assert "Trail Kettle" in simulator.requests[1].conversation.results[0]
    assert task["cost_usd"] == cost
    assert sum(call.cost_usd for call in LlmCall.objects.all()) == Decimal(cost) == simulator.bill
    assert task["usage"] == {
        "model_calls": 3,
        "input_tokens": 7700,
        "cache_read_tokens": 4100,
        "cache_write_tokens": 2300,
        "output_tokens": 100,
    }
    change = AuditEntry.objects.get(object_type="agents.product")
    assert (change.actor_kind, change.actor_id, change.actor_name) == ("tool", task["id"], "product.update")


def test_default_routing_loops_on_the_cheap_tier_and_synthesises_on_the_expensive_tier(api, simulator, use_providers):
    use_providers("xai", "moonshot", "anthropic", "openai")
    simulator.script(Call("product_search", {}), "A draft.", "The final answer.")

    task = run_task(api, "Write a report on our products.")

    assert task["result"] == "The final answer."
    assert list(LlmCall.objects.order_by("id").values_list("phase", "model", "served_model")) == [
        ("loop", "grok-4-1-fast-reasoning", "grok-4.3"),
        ("loop", "grok-4-1-fast-reasoning", "grok-4.3"),
        ("synthesis", "kimi-k3", "kimi-k3"),
    ]
    assert Decimal(task["cost_usd"]) == simulator.bill


def test_without_a_provider_the_task_fails_and_names_the_variables(api, use_providers):
    use_providers()

    task = run_task(api)

    assert (task["status"], task["error"]["code"]) == ("failed", "no_provider")
    for variable in ("XAI_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OLLAMA_BASE_URL"):
        assert variable in task["error"]["message"]


def test_every_attempt_has_a_ledger_row_with_its_billing_source(api, agent, simulator, use_providers):
    use_providers("xai", "openai", "anthropic")
    simulator.script(Fail("rate_limit"), Disconnect(), Say("", [Call("product_search", {})], usage=NO_USAGE))
    simulator.script(Say("Done.", usage=Counts(fresh=0, cache_read=0, cache_write=0, output=0)))

    task = run_task(api, synthesize=False)

    rate_limited, disconnected, unreported, free = LlmCall.objects.order_by("id")
    assert (rate_limited.status, rate_limited.reason, rate_limited.billing, rate_limited.cost_usd) == (
        "failed",
        "rate_limit",
        "none",
        0,
    )
    assert (disconnected.status, disconnected.billing) == ("failed", "unknown")
    assert disconnected.cost_usd + disconnected.held_usd == disconnected.reserved_usd
    assert (unreported.status, unreported.billing, unreported.is_fallback) == ("succeeded", "estimated", True)
    assert unreported.cost_usd > 0 < disconnected.cost_usd
    assert (free.billing, free.cost_usd) == ("reported", 0)
    assert Decimal(task["cost_usd"]) == disconnected.cost_usd + unreported.cost_usd


def test_the_ledger_keeps_rates_and_hashes_but_no_prompt_text(api, agent, simulator):
    agent.instructions = "Mention the zeppelin."
    agent.save()

    run_task(api, "Describe the marmalade.")

    call = LlmCall.objects.get()
    assert (call.input_rate, call.output_rate) == (Decimal("0.10"), Decimal("0.50"))
    assert call.rates.compute_cost(call.usage) == call.cost_usd
    assert len(call.cache_metrics["layers"]) == 3
    assert call.cache_metrics["tools"]["tokens"] > 1000
    assert "zeppelin" not in str(vars(call))
    assert "marmalade" not in str(LlmCall.objects.values().get())


def test_nul_and_special_tokens_from_a_model_or_a_tenant_are_stored_and_billed(api, simulator):
    simulator.script(Call("memory_create", {"name": "a\x00b <|endoftext|> \\u0000"}), "Kept\x00.")

    task = run_task(api, "Remember \x00 and <|endoftext|>" + " " * 150_000 + "this", synthesize=False)

    assert (task["status"], task["result"]) == ("completed", "Kept\ufffd.")
    assert api.get("/api/v1/memories").json()["results"][0]["name"] == "a\ufffdb <|endoftext|> \\u0000"
    assert Decimal(task["cost_usd"]) == simulator.bill


def test_a_tasks_own_edit_does_not_change_its_prompt_but_reaches_the_next_task(api, tenant, simulator):
    kettle = ProductFactory(tenant=tenant, name="Trail Kettle")
    simulator.script(Call("product_update", {"id": kettle.pk, "name": "Summit Kettle"}), "Done.", "Hello.")

    run_task(api, synthesize=False)
    run_task(api)

    first, second, next_task = (request.conversation.system for request in simulator.requests)
    assert "Trail Kettle" in first
    assert first == second
    assert "Summit Kettle" in next_task


def test_the_layers_hold_guidance_and_published_reference_and_the_opening_holds_memories(api, other_api, simulator):
    api.post("/api/v1/brands", {"name": "Acme", "voice": "Dry wit"})
    api.post("/api/v1/playbooks", {"name": "Refunds", "content": "Ask for the receipt"})
    api.post("/api/v1/strategies", {"name": "Old plan", "status": "published", "review_by": "2020-01-01"})
    api.post("/api/v1/strategies", {"name": "Unready plan"})
    api.post("/api/v1/products", {"name": "Withdrawn lamp", "archived": True})
    api.post("/api/v1/memories", {"name": "Kettle supplier", "description": "Ships on Mondays"})
    api.post("/api/v1/memories", {"name": "Parking", "description": "Behind the depot"})
    other_api.post("/api/v1/brands", {"name": "Globex"})

    run_task(api, "When does the kettle supplier ship?")

    request = simulator.requests[0]
    _, guidance, reference = (block["text"] for block in request.body["system"])
    assert "Dry wit" in guidance
    assert "Ask for the receipt" in reference
    assert "STALE" in reference.partition("Old plan")[2]
    assert "Ships on Mondays" in request.conversation.last_user_text
    for absent in ("Unready plan", "Withdrawn lamp", "Globex", "Behind the depot"):
        assert absent not in request.conversation.text


def test_a_conversation_runs_in_order_and_reads_its_history_from_the_cache(api, other_api, simulator):
    simulator.script("First answer.", "Second answer.", "Unrelated.")
    long_goal = "Read this: " + " ".join(f"word{n}" for n in range(2000))
    api.post("/api/v1/tasks", {"goal": long_goal, "conversation_id": "chat", "priority": "low"})

    run_task(api, "And then?", conversation_id="chat", priority="critical")
    run_task(other_api, "Who else?", conversation_id="chat")

    first, second, other_tenant_request = simulator.requests
    assert [turn.role for turn in second.conversation.turns] == ["user", "assistant", "user"]
    assert second.conversation.turns[1].text == "First answer."
    assert second.usage.cache_read >= first.usage.input - 10
    assert "First answer." not in other_tenant_request.conversation.text


def test_images_reach_the_model(api, simulator):
    run_task(api, images=["data:image/png;base64,iVBORw0KGgo="])

    assert simulator.requests[0].conversation.turns[0].images == 1


@pytest.mark.parametrize(("reply", "expected_image_count"), [(Say("A mug."), 1), (Fail("invalid_request"), 0)])
def test_a_conversation_keeps_its_images_unless_every_model_refused_them(api, simulator, reply, expected_image_count):
    simulator.responder = lambda _: reply
    run_task(api, "What is this?", conversation_id="chat", images=["data:image/png;base64,iVBORw0KGgo="])
    simulator.responder = lambda _: Say("Hello.")

    assert run_task(api, "Hello?", conversation_id="chat")["result"] == "Hello."

    first = simulator.requests[-1].conversation.turns[0]
    assert ("What is this?" in first.text, first.images) == (True, expected_image_count)


def test_a_conversation_recovers_from_an_expired_image_url(api, simulator):
    run_task(api, conversation_id="chat", images=["https://cdn.example/mug.png", "data:image/png;base64,iVBORw0KGgo="])
    simulator.responder = lambda conversation: (
        Fail("invalid_request") if conversation.turns[0].images > 1 else Say("Hello.")
    )

    assert [run_task(api, conversation_id="chat")["status"] for _ in range(2)] == ["failed", "completed"]
    assert simulator.requests[-1].conversation.turns[0].images == 1


@pytest.mark.parametrize(("paused", "status"), [("tenant", "completed"), ("agent", "completed"), (None, "failed")])
def test_a_pause_suspends_the_deadline_of_a_task_awaiting_a_retry(api, agent, simulator, paused, status):
    simulator.responder = lambda _: Fail("overloaded")
    assert run_task(api, timeout_seconds=600)["status"] == "queued"
    simulator.responder = lambda _: Say("Done.")
    managers = {"tenant": type(agent.tenant).objects, "agent": type(agent).objects}

    for name, rows in managers.items():
        rows.update(paused=name == paused)
    run_recovery()
    advance_time(3_600)
    for rows in managers.values():
        rows.update(paused=False)
    Task.objects.update(run_after=timezone.now())
    run_tasks()

    assert Task.objects.get().status == status


def test_tasks_with_the_same_prompt_store_it_once(api, simulator):
    run_task(api, "One.")
    run_task(api, "Two.")

    assert Task.objects.values("prefix").distinct().count() == 1
    assert not Step.objects.filter(entry__contains="product.search").exists()


def test_search_uses_embeddings_when_configured_and_they_are_in_the_ledger(
    api, tenant, simulator, use_providers, edit_catalogue
):
    use_providers("openai")
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))
    ProductFactory(tenant=tenant, name="Trail Kettle")
    ProductFactory(tenant=tenant, name="Camp Mug")
    simulator.script(Call("product_search", {"query": "kettle"}), Call("product_search", {"query": "mug"}), "Done.")
    simulator.script_embeddings(Say(""), Fail("overloaded"))

    task = run_task(api, synthesize=False)

    embeddings = LlmCall.objects.filter(phase="embedding").order_by("id")
    assert [call.status for call in embeddings] == ["succeeded", "failed"]
    assert Decimal(task["cost_usd"]) == simulator.bill
    assert "Camp Mug" in simulator.requests[-1].conversation.results[1]
