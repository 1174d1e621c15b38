from decimal import Decimal

import pytest

from runtime.billing.attempts import CostSource
from runtime.budget import MemoryLedger
from runtime.catalogue import load_catalogue
from runtime.catalogue.pricing import Usage, format_usd
from runtime.router import Terms
from runtime.simulator import NO_USAGE, Call, Counts, Fail, Raw, Say
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    ONE_PER_API,
    ONE_PER_PROVIDER,
    TOOLS,
    add_model,
    build_round_messages,
    call_model,
    generate_prose,
)

CHAT_MODELS = [model.id for model in load_catalogue().models.values() if model.kind == "chat"]


@pytest.mark.parametrize(
    ("model", "counts", "usd"),
    [
        ("gpt-6-astra", Counts(1_000, 6_000, 3_000, 500), "0.0785"),
        ("claude-sonnet-5", Counts(1_000, 6_000, 3_000, 500), "0.0157"),
        ("gpt-6-astra", Counts(272_000, output=1_000), "2.77"),
        ("gpt-6-astra", Counts(272_001, output=1_000), "5.51502"),
        ("grok-4.6", Counts(199_999, output=1_000), "0.405998"),
        ("grok-4.6", Counts(200_000, output=1_000), "0.812"),
        # Cached tokens count towards the long-context tier, which then reprices every bucket.
        ("gpt-6-astra", Counts(5_000, 270_000, output=1_000), "0.715"),
        # A third of the writes are kept for the longer lifetime.
        ("gpt-6-astra", Counts(0, 0, 3_000, 0, long_write=1_000), "0.05"),
        ("claude-sonnet-5", Counts(0, 0, 3_000, 0, long_write=1_000), "0.009"),
    ],
)
def test_known_usage_costs_the_known_amount(router, simulator, model, counts, usd):
    simulator.script(Say("Done.", usage=counts))
    assert call_model(router, model).cost == Decimal(usd)


@pytest.mark.parametrize("model", CHAT_MODELS)
def test_every_model_costs_what_the_simulator_bills(router, simulator, model):
    entry = router.catalogue.models[model]
    ledger = MemoryLedger()
    settings = {"terms": Terms(ledger), "cache": "full", "conversation_key": "one"}
    settings["layers"] = (generate_prose("tone", 100 if entry.cache == "none" else 500),)
    if entry.tools:
        settings["tools"] = TOOLS
        simulator.script(Call("product_get", {"id": 7}))
    first = call_model(router, model, **settings)
    second = call_model(router, model, GOAL, *(build_round_messages(first) if entry.tools else ()), **settings)
    assert bool(second.used.usage.cache_read) == (entry.cache != "none")

    # On both sides of every model's long-context threshold.
    for size in (100_000, 100_001, 199_999, 200_000, 200_001, 272_000, 272_001):
        simulator.script(Say("Done.", usage=Counts(size - 1_000, 1_000, output=700)))
        assert call_model(router, model, terms=Terms(ledger)).cost == simulator.requests[-1].cost
    assert ledger.spent == simulator.bill


@pytest.mark.parametrize("model", ["gpt-6-astra", "claude-sonnet-5", "kimi-k3"])
def test_each_input_token_is_counted_in_one_bucket(router, simulator, model):
    simulator.script(Say("Done.", reasoning_tokens=4, usage=Counts(100, 5_000, 2_000, 10)))
    used = call_model(router, model).used
    assert (used.usage.fresh_input, used.usage.cache_read, used.usage.cache_write) == (100, 5_000, 2_000)
    assert (100 if model.startswith("claude") else 7_100) in used.raw_usage.values()


@pytest.mark.parametrize("model", ONE_PER_PROVIDER[:-1])
def test_reasoning_is_billed_once_wherever_the_provider_counts_it(router, simulator, model):
    simulator.script(Say("Done.", reasoning_tokens=900, usage=Counts(100, output=950)))
    assert call_model(router, model).used.usage.output == 950


def test_reasoning_that_is_not_replayed_is_not_counted_in_later_requests(router, simulator):
    simulator.script(*[Say("Done.", reasoning_tokens=900)] * 2)
    assert call_model(router, CHAT).reply.message.tokens < 20
    assert call_model(router, "claude-sonnet-5").reply.message.tokens > 900


@pytest.mark.parametrize("model", ONE_PER_API)
def test_absent_usage_is_estimated_and_a_reported_zero_is_kept(router, simulator, model):
    simulator.script(Say(generate_prose("tone", 20), usage=NO_USAGE), Say("Done.", usage=Counts()))
    absent, zero = call_model(router, model).used, call_model(router, model).used
    assert absent.billing is CostSource.ESTIMATED
    assert abs(absent.cost / simulator.bill - 1) < 0.3
    assert simulator.bill <= absent.cost + absent.held
    assert (zero.billing, zero.cost, zero.usage) == (CostSource.REPORTED, 0, Usage())


def test_a_truncated_reply_without_usage_is_estimated_at_its_output_limit(router, simulator):
    simulator.script(Say("Done.", reasoning_tokens=5_000, usage=NO_USAGE))
    assert call_model(router, "kimi-k3", max_output_tokens=600).used.usage.output == 600


def build_chat_reply(usage):
    return Raw(200, {"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}], "usage": usage})


def test_usage_without_an_output_count_is_estimated(router, simulator):
    simulator.script(build_chat_reply({"prompt_tokens": 10}))
    used = call_model(router, CHAT).used
    assert used.billing is CostSource.ESTIMATED
    assert used.usage.output > 0


def test_null_details_and_a_legacy_cached_tokens_field_are_parsed(router, simulator):
    details = {"prompt_tokens_details": None, "completion_tokens_details": None}
    simulator.script(build_chat_reply({"prompt_tokens": 10, "completion_tokens": 2, "cached_tokens": 4, **details}))
    assert call_model(router, "kimi-k3").used.usage == Usage(6, 4, output=2)


@pytest.mark.parametrize(
    ("served", "usd"),
    [
        ("gpt-5.6-sol", "0.05"),
        ("gpt-5.6-sol-2026-11-02", "0.05"),
        ("gpt-5.6-terra-2026-11-02", "0.02"),
        ("gpt-unheard-of", "0.02"),
        ("claude-opus-5", "0.02"),
    ],
)
def test_a_call_is_priced_as_the_providers_model_that_served_it(router, simulator, served, usd):
    simulator.script(Say("Done.", served_model=served, usage=Counts(10_000)))
    used = call_model(router, "gpt-5.6-terra").used
    assert (used.model, used.served_model, used.cost) == ("gpt-5.6-terra", served, Decimal(usd))


def test_a_served_model_is_found_by_the_providers_name_unless_its_price_is_estimated(router, simulator):
    add_model(router, "mine", "gpt-5.6-sol", provider_model="gpt-7")
    add_model(router, "gpt-8", "gpt-5.6-sol", provider_model=None, estimated_prices=True)
    simulator.script(*(Say("Done.", served_model=name, usage=Counts(10_000)) for name in ("gpt-7", "gpt-8")))
    assert [call_model(router, "gpt-5.6-terra").cost for _ in range(2)] == [Decimal("0.05"), Decimal("0.02")]


def test_a_rejected_request_costs_nothing_but_a_billed_refusal_counts(router, simulator):
    simulator.script(Fail("rate_limit"), Say(stop="refusal", refusal_category="bio"), "Done.")
    completion = call_model(router, ONE_PER_API)
    assert [attempt.billing for attempt in completion.attempts] == ["none", "reported", "reported"]
    assert completion.cost == simulator.bill > completion.used.cost


@pytest.mark.parametrize(("amount", "text"), [("0E-12", "0"), ("100.00", "100"), ("2E-8", "0.00000002")])
def test_money_is_written_without_an_exponent(amount, text):
    assert format_usd(Decimal(amount)) == text
