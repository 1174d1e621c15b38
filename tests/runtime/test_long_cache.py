"""`ModelRequest.long_cache` on the wire, and in the budget."""

from decimal import Decimal

import pytest

from runtime.billing.cost_estimates import UsageProfile, estimate_usage
from runtime.budget import MemoryLedger
from runtime.messages import UserMessage
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.router import Terms
from tests.runtime.model_calls import MESSAGES, RESPONSES, generate_prose


def build_request(model, long_cache, mode="full"):
    messages, layers = (UserMessage(generate_prose("question", 300)),), (generate_prose("rules", 300),)
    return ModelRequest(messages, layers, cache=mode, long_cache={model: long_cache})


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("long_cache", "mode", "has_long_write", "has_short_write"),
    [
        ("none", "full", False, True),
        ("prefix", "full", True, True),
        ("all", "full", True, False),
        ("all", "prefix_only", True, False),
        ("all", "off", False, False),
    ],
)
def test_only_the_chosen_part_is_written_for_long(
    router, simulator, model, long_cache, mode, has_long_write, has_short_write
):
    (attempt,) = router.complete(build_request(model, long_cache, mode), Chain((model,))).attempts

    assert (bool(attempt.usage.cache_write_long), bool(attempt.usage.cache_write)) == (has_long_write, has_short_write)
    assert attempt.cost == simulator.bill


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES])
def test_reservation_covers_a_long_write_of_the_whole_prompt(router, model):
    estimate = router.get_candidate(model).build_cost_estimate(build_request(model, "all"))

    assert estimate.compute_max_cost(0) == estimate.input_tokens * estimate.rates.cache_write_long / Decimal(10**6)


def test_model_without_a_long_lifetime_gets_the_same_request(router, simulator):
    for long_cache in ("none", "all"):
        router.complete(build_request("kimi-k3", long_cache), Chain(("kimi-k3",)))

    assert simulator.requests[0].raw == simulator.requests[1].raw


def test_unreported_usage_is_estimated_at_the_long_rate(router):
    metrics = {"input_tokens": 5_000, "mode": "full", "layers": [{"tokens": 3_000}], "long_cache": "prefix"}

    usage = estimate_usage(router.catalogue.models[MESSAGES], metrics, 100, UsageProfile())

    assert (usage.cache_write_long, usage.cache_write) == (3_000, 2_000)


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES])
def test_budget_too_small_for_a_long_write_gets_a_short_one(router, simulator, model):
    short_estimate = router.get_candidate(model).build_cost_estimate(build_request(model, "none"))
    ledger = MemoryLedger(short_estimate.compute_max_cost(short_estimate.max_output_tokens))

    (attempt,) = router.complete(build_request(model, "all"), Chain((model,)), Terms(ledger)).attempts

    assert (attempt.usage.cache_write_long, attempt.is_output_limit_lowered) == (0, False)
    assert attempt.usage.cache_write
