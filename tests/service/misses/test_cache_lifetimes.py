"""`cache_ttl`: what each setting costs on the simulator, and what Cache misses and the preview make of it."""

from decimal import Decimal

import pytest

from analytics.models import CacheLifetimeCosts, LlmCall
from kernova_site.tasks import diagnose_cache_misses
from routing.policies import save_policy
from tests.service.factories import ACTOR, AgentFactory
from tests.service.misses.test_causes import diagnose_causes
from tests.service.misses.workload import PROVIDERS, Workload
from tests.service.routing.helpers import get_policy_url

SONNET, TERRA = "claude-sonnet-5", "gpt-5.6-terra"
# Longer than the model's short lifetime, and shorter than its long one.
PAUSE_SECONDS = {SONNET: 900, TERRA: 3_000}


@pytest.fixture(params=[SONNET, TERRA])
def model(request):
    return request.param


@pytest.fixture
def workload(simulator, use_providers, api, agent):
    use_providers(*PROVIDERS.values())
    return Workload(simulator, api, agent, layer_words=800, result_words=500)


def build_policy(model, cache_ttl, **efficiency):
    return {"loop": {"model": model}, "efficiency": {"cache_ttl": cache_ttl, **efficiency}}


def run_tasks(workload, policy, pause_seconds, count=8, **fields):
    """Run tasks from a cold cache with a pause after each, and return the provider's bill."""
    save_policy(ACTOR, workload.agent, policy)
    workload.simulator.drop_cache()
    before = workload.simulator.bill
    for _ in range(count):
        workload.run(reads=2, synthesize=False, **fields)
        diagnose_cache_misses.run()
        workload.advance_time(pause_seconds)
    return workload.simulator.bill - before


def get_choices():
    return list(CacheLifetimeCosts.objects.values_list("long_cache", flat=True))


@pytest.mark.parametrize(("is_chat", "expected_choice"), [(False, "prefix"), (True, "all")])
def test_auto_lengthens_what_the_pauses_would_expire(workload, model, is_chat, expected_choice):
    bills = {}
    for cache_ttl in ("auto", "short"):
        fields = {"conversation_id": cache_ttl} if is_chat else {}
        bills[cache_ttl] = run_tasks(workload, build_policy(model, cache_ttl), PAUSE_SECONDS[model], 10, **fields)
        assert get_choices() == [expected_choice]

    assert bills["auto"] < bills["short"] * Decimal("0.8")
    assert sum(call.cost_usd for call in LlmCall.objects.all()) == workload.simulator.bill


@pytest.mark.parametrize("pause_seconds", [10, 50_000], ids=["within both lifetimes", "beyond both"])
def test_auto_stays_short_when_a_long_lifetime_would_save_nothing(workload, model, pause_seconds):
    run_tasks(workload, build_policy(model, "auto"), pause_seconds, 4, conversation_id="chat")

    assert get_choices() == ["none"]
    assert not LlmCall.objects.exclude(cache_write_long_tokens=0).exists()


def test_auto_returns_to_short_when_the_pauses_end(workload):
    run_tasks(workload, build_policy(SONNET, "auto"), PAUSE_SECONDS[SONNET], 4)
    assert get_choices() != ["none"]

    run_tasks(workload, build_policy(SONNET, "auto"), 50_000, 8)

    assert get_choices() == ["none"]


def test_auto_stays_short_after_two_pauses(workload):
    run_tasks(workload, build_policy(SONNET, "auto"), PAUSE_SECONDS[SONNET], 3)

    assert get_choices() == ["none"]


def test_choice_applies_only_to_its_agent_and_model(workload):
    run_tasks(workload, build_policy(SONNET, "auto"), PAUSE_SECONDS[SONNET], 4)
    earlier_ids = list(LlmCall.objects.values_list("pk", flat=True))

    run_tasks(workload, build_policy(TERRA, "auto"), 0, 1)
    workload.agent = AgentFactory(tenant=workload.agent.tenant)
    run_tasks(workload, build_policy(SONNET, "auto"), 0, 1)

    assert {call.cache_write_long_tokens for call in LlmCall.objects.exclude(pk__in=earlier_ids)} == {0}


def test_misses_follow_the_requested_lifetime(workload, model):
    run_tasks(workload, build_policy(model, "long"), PAUSE_SECONDS[model], 1, conversation_id="chat")
    assert diagnose_causes(workload.run(synthesize=False, conversation_id="chat")) == ["", "", ""]

    workload.advance_time(PAUSE_SECONDS[model])
    workload.simulator.drop_cache()
    assert diagnose_causes(workload.run(synthesize=False, conversation_id="chat"))[0] == "unexplained"

    workload.advance_time(50_000)
    assert diagnose_causes(workload.run(synthesize=False, conversation_id="chat"))[0] == "expired"


@pytest.mark.parametrize(("saved", "draft"), [("short", "long"), ("long", "short"), ("short", "auto")])
def test_preview_predicts_a_change_of_lifetime(workload, internal_api, model, saved, draft):
    def preview_cost(cache_ttl):
        response = internal_api.post(f"{get_policy_url(workload.agent)}/preview", build_policy(model, cache_ttl))
        return Decimal(response.json()["draft"]["cost_usd"])

    saved_bill = run_tasks(workload, build_policy(model, saved), PAUSE_SECONDS[model], 5, conversation_id="first")
    assert preview_cost(saved) == saved_bill
    predicted = preview_cost(draft)

    draft_bill = run_tasks(workload, build_policy(model, draft), PAUSE_SECONDS[model], 5, conversation_id="second")

    assert abs(predicted - draft_bill) < draft_bill * Decimal("0.05") < abs(saved_bill - draft_bill)
