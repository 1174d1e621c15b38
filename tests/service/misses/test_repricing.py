"""Compares the cost preview with the ledger, and with the cost of running the same tasks again."""

from decimal import Decimal

import pytest

from agents.models import Task
from analytics.models import LlmCall
from analytics.repricing import sample
from routing.policies import save_policy
from runtime.simulator import Fail
from tenants import audit
from tests.service.engine import run_task
from tests.service.factories import ACTOR, AgentFactory
from tests.service.misses.workload import PROVIDERS, Workload, generate_text
from tests.service.routing.helpers import get_policy_url

SONNET, TERRA, GROK, KIMI, GEMINI = PROVIDERS


def build_policy(loop, synthesis=None, cache="full", **extra_fields):
    phases = {"loop": {"model": loop}, "synthesis": {"model": synthesis}}
    # With `auto`, the agent would learn to offer scripts, and a rerun would have other tools.
    return {**phases, "efficiency": {"prompt_cache": cache, "scripts": "off"}, **extra_fields}


@pytest.fixture
def workload(simulator, use_providers, api, agent):
    use_providers(*PROVIDERS.values())
    # A role of the expensive tier has synthesis only when a model is selected for it.
    audit.update_instance(ACTOR, agent, {"role": "analyst"})
    return Workload(simulator, api, agent)


@pytest.fixture
def preview_cost(internal_api, agent, simulator):
    def request_preview(draft):
        request_count = len(simulator.requests)
        response = internal_api.post(f"{get_policy_url(agent)}/preview", draft)
        assert (response.status_code, len(simulator.requests)) == (200, request_count), response.json()
        return response.json()

    return request_preview


def run_mixed_tasks(workload, policy_data, conversation_id):
    """Run two single tasks, a pause that expires some caches, and a conversation. Return the provider's bill."""
    save_policy(ACTOR, workload.agent, policy_data)
    workload.simulator.drop_cache()
    before = workload.simulator.bill
    workload.run(reads=4)
    workload.run(reads=1)
    workload.advance_time(600)
    for _ in range(2):
        workload.run(reads=1, conversation_id=conversation_id)
    return workload.simulator.bill - before


def run_calibration_tasks(workload, *models):
    """Run one small task of another agent on each of `models`, to calibrate its provider's token counts."""
    other_agent = AgentFactory(tenant=workload.agent.tenant)
    for model in filter(None, models):
        save_policy(ACTOR, other_agent, build_policy(model))
        run_task(workload.api, agent=str(other_agent.pk))


def test_the_unchanged_policy_reproduces_the_ledger_with_its_failures_and_misses(workload, preview_cost):
    stored = build_policy(SONNET, TERRA)
    run_mixed_tasks(workload, stored, "chat")
    workload.simulator.drop_cache()
    workload.run(workload.build_read_step(0), Fail("content_filter"), workload.build_read_step(1), "Done.")
    result = preview_cost(stored)
    assert result["draft"] == result["saved"]
    assert Decimal(result["draft"]["cost_usd"]) == Decimal(result["billed_usd"]) == workload.simulator.bill
    for phase in result["draft"]["phases"]:
        assert Decimal(phase["cost_usd"]) == sum(call.cost_usd for call in LlmCall.objects.filter(phase=phase["phase"]))
    assert (result["tasks"], result["notes"]) == (5, [])


@pytest.mark.parametrize(
    ("stored", "draft"),
    [
        (build_policy(GROK, KIMI), build_policy(SONNET, TERRA)),
        (build_policy(SONNET), build_policy(GROK)),
        (build_policy(SONNET, SONNET), build_policy(TERRA)),
        (build_policy(TERRA), build_policy(KIMI, SONNET)),
        (build_policy(KIMI), build_policy(GEMINI)),
        (build_policy(SONNET, SONNET), build_policy(SONNET, SONNET, "off")),
        (build_policy(TERRA), build_policy(TERRA, cache="prefix_only")),
        (build_policy(SONNET, cache="off"), build_policy(SONNET)),
    ],
    ids=lambda policy: "-".join(
        filter(None, [policy["loop"]["model"], policy["synthesis"]["model"], *policy["efficiency"].values()])
    ),
)
def test_a_draft_estimate_is_within_10_percent_of_rerunning_the_tasks(workload, preview_cost, stored, draft):
    run_calibration_tasks(workload, draft["loop"]["model"], draft["synthesis"]["model"])
    run_mixed_tasks(workload, stored, "before")
    predicted = preview_cost(draft)["draft"]
    last_call_id = LlmCall.objects.latest("pk").pk
    bill = run_mixed_tasks(workload, draft, "after")
    assert Decimal(predicted["cost_usd"]) == pytest.approx(bill, rel=Decimal("0.1"))
    assert (
        predicted["cold_starts"]
        == LlmCall.objects.filter(pk__gt=last_call_id, cache_read_tokens=0)
        .exclude(cache_metrics__mode="off")
        .exclude(model=GEMINI, phase="synthesis")
        .count()
    )


def test_the_predicted_budget_failures_match_a_rerun(workload, preview_cost):
    def run_three_tasks():
        workload.simulator.reset()
        for reads in (0, 1, 8):
            workload.run(reads=reads, status=None)

    save_policy(ACTOR, workload.agent, build_policy(SONNET))
    run_three_tasks()
    draft = build_policy(SONNET, max_task_cost_cents=9)
    result = preview_cost(draft)
    save_policy(ACTOR, workload.agent, draft)
    run_three_tasks()
    assert result["saved"]["tasks_at_budget"] == 0
    assert result["draft"]["tasks_at_budget"] == Task.objects.filter(error_code="budget_exceeded").count() == 1
    assert preview_cost(draft)["saved"]["tasks_at_budget"] == 2


def test_a_long_prompt_is_priced_at_the_long_context_rates(workload, preview_cost):
    def run_on_model(model):
        save_policy(ACTOR, workload.agent, build_policy(model) | {"efficiency": {"context_tokens": 500_000}})
        return workload.run(generate_text(10), reads=0)

    workload.agent.instructions = generate_text(80_000)
    workload.agent.save()
    run_on_model(SONNET)
    result = preview_cost(build_policy("claude-haiku-5-5") | {"efficiency": {"context_tokens": 500_000}})
    assert (result["saved"]["long_context_calls"], result["draft"]["long_context_calls"]) == (0, 1)
    assert Decimal(result["draft"]["cost_usd"]) == pytest.approx(
        run_on_model("claude-haiku-5-5").cost_usd, rel=Decimal("0.01")
    )


def test_preview_skips_a_model_whose_context_has_no_space_for_the_output(
    simulator, use_providers, api, agent, preview_cost
):
    use_providers("anthropic", "ollama")
    workload = Workload(simulator, api, agent, layer_words=600)
    save_policy(ACTOR, agent, build_policy(SONNET))
    base_tokens = LlmCall.objects.get(task=workload.run(reads=0)).cache_metrics["input_tokens"]
    audit.update_instance(ACTOR, agent, {"instructions": agent.instructions + " mug" * (8_000 - base_tokens)})
    assert 7_900 < LlmCall.objects.get(task=workload.run(reads=0)).cache_metrics["input_tokens"] < 8_192
    draft = {"loop": {"model": "llama3.1", "fallbacks": ["claude-opus-5"]}}

    predicted_models = preview_cost(draft)["draft"]["phases"][0]["models"]

    save_policy(ACTOR, agent, draft)
    assert LlmCall.objects.get(task=workload.run(reads=0)).model == "claude-opus-5"
    # The first, smaller task does fit.
    assert sorted(predicted_models) == ["claude-opus-5", "llama3.1"]


def test_the_preview_lists_its_limitations(workload, preview_cost, use_providers):
    save_policy(ACTOR, workload.agent, build_policy(SONNET))
    workload.run()
    smaller = preview_cost(build_policy(SONNET) | {"efficiency": {"context_tokens": 9_000}})
    assert smaller["draft"] == smaller["saved"]
    assert "same steps and token counts" in smaller["assumption"]
    assert "context budget" in smaller["notes"][0]
    assert "how moonshot counts tokens" in preview_cost(build_policy(KIMI))["notes"][0]
    run_calibration_tasks(workload, KIMI)
    assert "counts tokens" not in " ".join(preview_cost(build_policy(KIMI))["notes"])
    assert "may still hit by chance" in " ".join(preview_cost(build_policy(GROK, cache="off"))["notes"])
    use_providers("anthropic")
    unset = preview_cost(build_policy(KIMI))
    assert "kimi-k3 cannot be used at present" in unset["notes"][0]
    assert unset["draft"]["phases"][0]["models"] == ["claude-opus-5"]


def test_after_a_save_older_tasks_are_repriced_under_both_policies(workload, preview_cost):
    save_policy(ACTOR, workload.agent, build_policy(SONNET))
    task = workload.run()
    save_policy(ACTOR, workload.agent, build_policy("claude-opus-5"))
    result = preview_cost(build_policy(SONNET))
    assert Decimal(result["billed_usd"]) == Decimal(result["draft"]["cost_usd"]) == task.cost_usd
    assert Decimal(result["saved"]["cost_usd"]) == pytest.approx(task.cost_usd * Decimal("2.5"), rel=Decimal("0.01"))


def test_only_the_newest_whole_tasks_are_read_with_a_fixed_number_of_queries(
    workload, preview_cost, monkeypatch, django_assert_max_num_queries
):
    assert preview_cost({})["tasks"] == 0
    tasks = [workload.run(reads=1) for _ in range(4)]
    monkeypatch.setattr(sample, "MAX_SAMPLE_CALLS", 7)
    with django_assert_max_num_queries(12):
        result = preview_cost(build_policy(TERRA))
    assert (result["tasks"], Decimal(result["billed_usd"])) == (3, sum(task.cost_usd for task in tasks[1:]))


def test_an_invalid_draft_names_its_field_and_a_tenant_gets_403(internal_api, api, agent):
    url = f"{get_policy_url(agent)}/preview"
    response = internal_api.post(url, build_policy("gpt-0"))
    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, ["loop.model"])
    assert api.post(url, {}).status_code == 403


@pytest.mark.parametrize("is_selected_first", [False, True])
def test_the_preview_knows_that_only_default_synthesis_skips_a_single_read(workload, preview_cost, is_selected_first):
    def run_tasks(policy):
        save_policy(ACTOR, workload.agent, policy)
        for read_count in (1, 2):
            workload.simulator.script(*map(workload.build_read_step, range(read_count)), "Done.")
            run_task(workload.api, "What does the kettle cost?", agent=str(workload.agent.pk))

    audit.update_instance(ACTOR, workload.agent, {"role": ""})
    policies = [build_policy(GROK), build_policy(GROK, KIMI)]
    stored, draft = reversed(policies) if is_selected_first else policies
    run_tasks(stored)
    predicted_calls = {phase["phase"]: phase["calls"] for phase in preview_cost(draft)["draft"]["phases"]}
    last_call_id = LlmCall.objects.latest("pk").pk
    run_tasks(draft)
    synthesis_count = LlmCall.objects.filter(pk__gt=last_call_id, phase="synthesis").count()
    assert predicted_calls["synthesis"] == synthesis_count == (1 if is_selected_first else 2)
