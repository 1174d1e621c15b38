from decimal import Decimal

import pytest

from runtime.policy import PHASES, RoutingPolicy
from runtime.text.input_errors import InvalidInput

EXAMPLE = {
    "loop": {"model": "kimi-k3"},
    "synthesis": {
        "model": "gpt-6-astra",
        "reasoning_effort": "low",
        "max_output_tokens": 16384,
        "timeout_seconds": 180,
    },
    "max_task_cost_cents": 100,
}


def get_chain_models(catalogue, data, phase="loop", role=""):
    return RoutingPolicy.parse(data, catalogue).build_chain(catalogue, phase, role).models


def test_each_phase_has_its_own_model_followed_by_its_tier(catalogue):
    assert get_chain_models(catalogue, EXAMPLE) == (
        "kimi-k3",
        *(model_id for model_id in catalogue.tiers["cheap"] if model_id != "kimi-k3"),
    )
    assert get_chain_models(catalogue, EXAMPLE, "synthesis") == ("gpt-6-astra", *catalogue.tiers["expensive"])


def test_the_tier_is_selected_by_call_type_then_by_role_and_defaults_to_cheap(catalogue):
    assert get_chain_models(catalogue, {}, role="anything")[0] == "grok-4-1-fast-reasoning"
    assert get_chain_models(catalogue, {}, role="analyst")[:3] == ("kimi-k3", "grok-4.6", "claude-opus-5")
    assert get_chain_models(catalogue, {}, "synthesis") == catalogue.tiers["expensive"]


def test_named_fallbacks_come_before_the_preferred_provider(catalogue):
    policy = {"loop": {"model": "grok-4.6", "fallbacks": ["gpt-6-astra", "grok-4.6"], "provider": "anthropic"}}
    expected = ("grok-4.6", "gpt-6-astra", "claude-haiku-5-5", "claude-sonnet-5", "grok-4-1-fast-reasoning")
    assert get_chain_models(catalogue, policy)[:5] == expected


@pytest.mark.parametrize("phase", PHASES)
def test_an_opt_in_model_is_reached_only_by_name_even_when_a_tier_lists_it(catalogue, phase):
    tiers = {name: ("gpt-6-astra", *chain) for name, chain in catalogue.tiers.items()}
    listed = catalogue.model_copy(update={"tiers": tiers})
    assert "gpt-6-astra" not in get_chain_models(listed, {phase: {"provider": "openai"}}, phase, "analyst")
    assert get_chain_models(listed, {phase: {"fallbacks": ["gpt-6-astra"]}}, phase)[0] == "gpt-6-astra"


def test_null_restores_a_default_and_a_policy_survives_storage(catalogue):
    nulls = {"loop": None, "synthesis": {"model": None, "fallbacks": None}, "efficiency": {"prompt_cache": None}}
    assert RoutingPolicy.parse(nulls, catalogue) == RoutingPolicy()
    policy = RoutingPolicy.parse(EXAMPLE, catalogue)
    assert RoutingPolicy.parse(policy.model_dump(mode="json")) == policy


def test_a_stored_policy_loads_after_its_model_is_removed(catalogue):
    policy = RoutingPolicy.parse({"loop": {"model": "gone", "timeout_seconds": 20}})
    chain = policy.build_chain(catalogue, "loop", "")
    assert chain.models == ("gone", *catalogue.tiers["cheap"])
    assert (chain.attempt_timeout_seconds, chain.total_timeout_seconds) == (20, 60)
    assert policy.get_budget_usd(catalogue) == 5


@pytest.mark.parametrize(
    ("data", "role", "expected"),
    [({}, "", True), ({}, "analyst", False), ({"synthesis": {"model": "kimi-k3"}}, "analyst", True)],
)
def test_synthesis_runs_when_selected_or_when_the_tiers_differ(catalogue, data, role, expected):
    assert RoutingPolicy.parse(data).should_synthesize(catalogue, role) is expected


@pytest.mark.parametrize(
    ("data", "task_cents", "usd"),
    [
        ({}, None, "5"),
        ({"loop": {"model": "claude-opus-5"}}, None, "1"),
        ({"synthesis": {"fallbacks": ["gpt-6-astra"]}}, None, "1"),
        ({"loop": {"model": "gpt-6-astra"}, "max_task_cost_cents": 700}, None, "7"),
        (EXAMPLE, 25, "0.25"),
        (EXAMPLE, 900, "1"),
        (EXAMPLE, 0, "0"),
    ],
)
def test_the_stricter_budget_applies_and_premium_policies_get_a_dollar(catalogue, data, task_cents, usd):
    assert RoutingPolicy.parse(data).get_budget_usd(catalogue, task_cents) == Decimal(usd)


@pytest.mark.parametrize(
    ("data", "path", "expected_cause"),
    [
        ([], "", "object"),
        ({"lop": None}, "lop", "unknown key"),
        ({"loop": "kimi-k3"}, "loop", "object"),
        ({"loop": {"model": "gpt-9"}}, "loop.model", "gpt-9"),
        ({"loop": {"model": "text-embedding-3-small"}}, "loop.model", "no chat model"),
        ({"loop": {"fallbacks": ["kimi-k3", "gpt-9"]}}, "loop.fallbacks[1]", "gpt-9"),
        ({"loop": {"fallbacks": "kimi-k3"}}, "loop.fallbacks", "list"),
        ({"loop": {"provider": "acme"}}, "loop.provider", "acme"),
        ({"loop": {"model": "kimi-k3", "reasoning_effort": "medium"}}, "loop.reasoning_effort", "low, high, max"),
        ({"synthesis": {"model": "gpt-4o", "max_output_tokens": 20_000}}, "synthesis.max_output_tokens", "16384"),
        ({"loop": {"timeout_seconds": float("nan")}}, "loop.timeout_seconds", "should be"),
        ({"efficiency": {"prompt_cache": "on"}}, "efficiency.prompt_cache", "prefix_only"),
        *(({"max_task_cost_cents": bad}, "max_task_cost_cents", "should be") for bad in (0, -1, "9", 1.5, True, 10**9)),
    ],
)
def test_a_bad_policy_names_the_key_and_the_cause(catalogue, data, path, expected_cause):
    with pytest.raises(InvalidInput) as caught:
        RoutingPolicy.parse(data, catalogue)
    assert caught.value.path == path
    assert expected_cause in caught.value.cause
