"""Tenant and staff settings apply to a running task, and its savings appear in the reports."""

import pytest

from agents.models import Product
from analytics.models import LlmCall
from routing.policies import save_policy
from runtime.agent.business import BusinessData
from runtime.simulator import Call, Counts, Fail, Say
from tests.service.engine import run_task
from tests.service.factories import ACTOR, ProductFactory

SEARCH = Call("product_search", {"query": "kettle"})


@pytest.mark.parametrize(
    ("role", "synthesize", "models"),
    [
        ("general", True, ["claude-haiku-5-5", "claude-haiku-5-5", "claude-opus-5"]),
        ("general", False, ["claude-haiku-5-5"] * 2),
        ("analyst", True, ["claude-opus-5"] * 2),
    ],
)
def test_the_role_selects_the_tier_and_a_caller_can_disable_synthesis(simulator, api, agent, role, synthesize, models):
    api.patch(f"/api/v1/agents/{agent.pk}", {"role": role})
    simulator.script(SEARCH)
    run_task(api, "Write a report.", synthesize=synthesize)
    assert [request.model for request in simulator.requests] == models


@pytest.mark.parametrize(("reuse", "renderings"), [(True, 2), (False, 3)])
def test_business_context_is_rendered_again_only_after_an_edit_or_when_reuse_is_off(
    simulator, api, tenant, agent, monkeypatch, reuse, renderings
):
    rendered, render = [], BusinessData.render
    monkeypatch.setattr(BusinessData, "render", lambda data: rendered.append(data) or render(data))
    save_policy(ACTOR, agent, {"efficiency": {"reuse_business_context": reuse}})
    ProductFactory(tenant=tenant, name="Trail Kettle")
    run_task(api)
    run_task(api)
    Product.objects.update(name="Camp Kettle")
    run_task(api)
    assert len(rendered) == renderings
    assert "Camp Kettle" in simulator.requests[-1].conversation.system


def test_a_tasks_latency_and_reused_reads_reach_the_efficiency_report(simulator, api, internal_api):
    simulator.script(SEARCH, SEARCH, Say("Done.", delay=0.15))
    run_task(api, synthesize=False)
    (row,) = internal_api.get("/api/v1/internal/cache-efficiency").json()["results"]
    assert LlmCall.objects.latest("pk").latency_ms >= 150
    assert (row["calls"], row["reused_reads"], row["mean_latency_ms"] >= 50) == (3, 1, True)


def test_the_ledger_records_the_fitted_settings_and_the_providers_own_usage(simulator, use_providers, api, agent):
    use_providers("moonshot", "xai")
    loop_policy = {
        "model": "kimi-k3",
        "fallbacks": ["grok-4.6"],
        "reasoning_effort": "max",
        "max_output_tokens": 130_000,
    }
    save_policy(ACTOR, agent, {"loop": loop_policy})
    simulator.script(Fail("overloaded"), Say("Done.", reasoning_tokens=900, usage=Counts(100, output=950)))
    run_task(api)
    call = LlmCall.objects.get(status="succeeded")
    assert (call.model, call.effort, call.max_output_tokens) == ("grok-4.6", "xhigh", 128_000)
    assert (call.output_tokens, call.reasoning_tokens, call.raw_usage["completion_tokens"]) == (950, 900, 50)


def test_tasks_of_one_tenant_share_embeddings_and_other_tenants_do_not(
    simulator, use_providers, edit_catalogue, api, other_api, tenant, other_tenant
):
    use_providers("openai")
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))
    for owner in (tenant, other_tenant):
        ProductFactory(tenant=owner, name="Trail Kettle")
    embedding_call_counts = []
    for client in (api, api, other_api):
        simulator.script(SEARCH)
        task = run_task(client, synthesize=False)
        embedding_call_counts.append(LlmCall.objects.filter(task=task["id"], phase="embedding").count())
    assert embedding_call_counts == [1, 0, 1]
