"""Current models are shipped, and a discovered model is priced from the maintained table."""

from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest

from runtime.catalogue import load_catalogue
from runtime.catalogue.pricing import Usage
from runtime.messages import UserMessage
from runtime.providers.discovery import merge_discovered_models
from runtime.providers.listing import ModelListing
from runtime.simulator import Call
from tests.runtime.model_calls import GOAL, TOOLS, build_round_messages, call_model

HOSTED_MODELS = [model for model in load_catalogue().models.values() if model.provider != "ollama"]


def discover_model(catalogue, provider, name):
    return merge_discovered_models(catalogue, [ModelListing(provider, name)]).models[name]


@pytest.mark.parametrize(
    ("provider", "name", "input_rate", "read_rate", "output_rate", "estimated"),
    [
        ("openai", "gpt-6.1-sol", "2", "0.1", "10", False),
        ("anthropic", "claude-sonnet-4-6", "3", "0.3", "15", False),
        ("anthropic", "claude-opus-5-6", "4", "0.2", "20", False),
        ("gemini", "gemini-4-hydrogen", "1.5", "0.075", "7.5", False),
        ("openai", "gpt-6-sol", "2", "0.2", "10", True),
        ("anthropic", "claude-sonnet-4-5-20250929", "3", "0.3", "15", True),
        ("gemini", "gemini-3.5-flash-lite", "0.3", "0.03", "2.5", True),
        ("gemini", "gemini-4-argon", "4", "0.2", "20", True),
        ("moonshot", "kimi-k3.2-flash", "0.3", "0.006", "1.2", True),
        ("xai", "grok-4.20", "1.25", "0.2", "2.5", True),
        # Absent from the table, so priced as its family.
        ("anthropic", "claude-opus-99", "4", "0.2", "20", True),
        ("ollama", "gpt-4o-distilled", "0", "0", "0", True),
    ],
)
def test_a_listed_model_has_its_own_prices(catalogue, provider, name, input_rate, read_rate, output_rate, estimated):
    model = discover_model(catalogue, provider, name)
    rates = model.get_rates()
    assert (rates.input, rates.cache_read, rates.output) == tuple(map(Decimal, (input_rate, read_rate, output_rate)))
    assert model.estimated_prices == estimated


def test_the_long_context_tier_and_the_window_come_from_the_table(catalogue):
    tiered = discover_model(catalogue, "anthropic", "claude-sonnet-4-5")
    assert [(tiered.get_rates(size).input, tiered.get_rates(size).output) for size in (200_000, 200_001)] == [
        (3, 15),
        (6, 22.5),
    ]
    assert tiered.context_tokens == 200_000
    assert discover_model(catalogue, "gemini", "gemini-3.5-flash").long_context is None


def test_a_discovered_model_is_sent_no_effort_by_default(catalogue):
    assert discover_model(catalogue, "anthropic", "claude-sonnet-4-5").select_effort(None) is None


def test_a_successor_inherits_its_familys_current_rules(catalogue):
    assert discover_model(catalogue, "anthropic", "claude-opus-99").binds_thinking
    assert discover_model(catalogue, "anthropic", "claude-fable-5-1").opt_in


@pytest.mark.parametrize("model", ["claude-opus-5-5", "claude-opus-5-6", "claude-sonnet-5-6", "claude-fable-5-2"])
def test_bound_thinking_is_dropped_after_the_history_is_rewritten(router, simulator, model):
    simulator.script(Call("product_get", {"id": 7}))
    history = build_round_messages(call_model(router, model, tools=TOOLS))
    assert call_model(router, model, GOAL, UserMessage("A summary of earlier rounds."), *history, tools=TOOLS).success


@pytest.mark.parametrize("model", HOSTED_MODELS, ids=lambda model: model.id)
@pytest.mark.parametrize("fresh_tokens", [1_000, 400_000])
def test_shipped_prices_equal_the_tables(catalogue, model, fresh_tokens):
    read, written, output = (2_000, 3_000, 500) if model.kind == "chat" else (0, 0, 0)
    usage = Usage(fresh_tokens, read, written, output=output)
    expected = genai_prices.calc_price(
        genai_prices.Usage(
            input_tokens=usage.input, cache_read_tokens=read, cache_write_tokens=written, output_tokens=output
        ),
        model.served_as or model.id,
        provider_api_url=catalogue.providers[model.provider].base_url,
        genai_request_timestamp=datetime(2027, 1, 8, tzinfo=UTC),
    )
    assert model.get_rates(usage.input).compute_cost(usage) == expected.total_price
