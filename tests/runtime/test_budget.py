import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.budget import BudgetBusy, BudgetLimit, CostEstimate, MemoryLedger, OverBudget
from runtime.catalogue.pricing import Usage
from runtime.router import Terms
from runtime.simulator import Counts, Fail, Say
from tests.runtime.model_calls import MESSAGES, ONE_PER_PROVIDER, call_model, generate_prose, get_attempt_reasons

# Its output limit includes reasoning. $2 and $12 per million input and output tokens.
CAPPED_MODEL = "gemini-3.1-pro-preview"


def test_only_one_of_eight_concurrent_calls_reserves_a_budget_that_fits_one(router, simulator):
    ledger, gate = MemoryLedger(Decimal("0.10")), threading.Event()
    simulator.responder = lambda _: Say("Done.", gate=gate)
    with ThreadPoolExecutor(8) as pool:
        # Six cents of output each.
        calls = [
            pool.submit(call_model, router, CAPPED_MODEL, max_output_tokens=5_000, terms=Terms(ledger))
            for _ in range(8)
        ]
        finished = as_completed(calls, timeout=30)
        try:
            skip_reasons = [get_attempt_reasons(next(finished).result()) for _ in range(7)]
        finally:
            gate.set()
        assert next(finished).result().success
    assert skip_reasons == [["budget_busy"]] * 7
    assert (len(simulator.requests), ledger.spent, ledger.budget_limit.reserved) == (1, simulator.bill, 0)


def test_a_busy_budget_is_waited_for_and_never_changes_the_model(router, catalogue, clock):
    ledger = MemoryLedger(Decimal("0.10"))
    reservation = ledger.reserve(CostEstimate(catalogue.models[CAPPED_MODEL], "loop", 0, max_output_tokens=8_000))
    busy = call_model(router, [CAPPED_MODEL, "llama3.1"], terms=Terms(ledger))
    assert (get_attempt_reasons(busy), busy.retry_after) == (["budget_busy"], 0)
    clock.sleep = lambda _: ledger.settle(reservation, busy.attempts[0], lambda: None)
    assert call_model(router, [CAPPED_MODEL, "llama3.1"], terms=Terms(ledger)).used.model == CAPPED_MODEL


def test_a_spent_budget_allows_a_free_model_but_not_its_paid_fallback(router, simulator):
    terms = Terms(MemoryLedger(Decimal(0)))
    assert call_model(router, "llama3.1", terms=terms).success
    simulator.script(Fail("overloaded"))
    completion = call_model(router, ["llama3.1", MESSAGES], terms=terms)
    assert get_attempt_reasons(completion) == ["server", "over_budget"]
    assert "The budget of $0 cannot pay" in completion.attempts[1].error
    assert {request.provider for request in simulator.requests} == {"ollama"}


def test_budget_never_changes_the_chosen_model_but_an_unaffordable_fallback_is_skipped(router, simulator):
    terms = Terms(MemoryLedger(Decimal("0.01")))
    assert get_attempt_reasons(call_model(router, ["gpt-6-astra", "gpt-6-luna"], terms=terms)) == ["over_budget"]
    simulator.script(Fail("overloaded"))
    completion = call_model(router, ["llama3.1", "gpt-6-astra", "gpt-6-luna"], terms=terms)
    assert get_attempt_reasons(completion) == ["server", "over_budget", None]


@pytest.mark.parametrize("model", [model for model in ONE_PER_PROVIDER[:-1] if model != "grok-4.6"])
def test_a_reply_that_reaches_the_output_limit_stays_within_the_budget(router, simulator, model):
    ledger = MemoryLedger(Decimal("0.03"))
    simulator.script(Say("Done.", reasoning_tokens=100_000))
    completion = call_model(router, model, layers=(generate_prose("tone"),), cache="full", terms=Terms(ledger))
    assert completion.used.is_output_limit_lowered
    assert not completion.reply.complete
    assert Decimal("0.02") < simulator.bill == ledger.spent <= Decimal("0.03")


def test_headroom_cannot_be_spent(router, simulator):
    ledger = MemoryLedger(Decimal("0.03"))
    simulator.script(Say("Done.", reasoning_tokens=100_000))
    call_model(router, CAPPED_MODEL, terms=Terms(ledger, get_headroom=lambda _: Decimal("0.02")))
    assert Decimal("0.009") < ledger.spent <= Decimal("0.01")


def test_a_bill_above_the_reservation_is_recorded_as_it_is(router, simulator):
    ledger = MemoryLedger(Decimal("0.10"))
    simulator.script(Say("Done.", usage=Counts(100_000)))
    call_model(router, CAPPED_MODEL, terms=Terms(ledger))
    assert ledger.spent == Decimal("0.2")
    assert get_attempt_reasons(call_model(router, CAPPED_MODEL, terms=Terms(ledger))) == ["over_budget"]


def test_the_cost_is_recorded_when_storing_the_reply_fails(router, simulator):
    def store_reply(reply, attempt):
        raise OSError("The disk is full.")

    ledger = MemoryLedger()
    with pytest.raises(OSError, match="disk"):
        call_model(router, CAPPED_MODEL, terms=Terms(ledger, store_reply=store_reply))
    assert (ledger.spent, ledger.budget_limit.reserved) == (simulator.bill, 0)


CENTS = st.integers(0, 1_000).map(lambda cents: Decimal(cents) / 100)


@given(data=st.data(), size=st.integers(0, 400_000), limits=st.lists(st.tuples(CENTS, CENTS), min_size=1, max_size=3))
def test_no_usage_within_a_reservation_exceeds_any_budget_limit(catalogue, data, size, limits):
    model = catalogue.models[data.draw(st.sampled_from(sorted(catalogue.models)))]
    budget_limits = [BudgetLimit("A limit", limit, reserved=reserved) for limit, reserved in limits]
    try:
        reservation = CostEstimate(model, "loop", size, 64_000, 512, may_write_cache=True).build_reservation(
            budget_limits
        )
    except OverBudget, BudgetBusy:
        return
    for usage in (Usage(size, output=reservation.output_tokens), Usage(0, 0, size, output=reservation.output_tokens)):
        assert model.get_rates(size).compute_cost(usage) <= reservation.amount
    assert reservation.output_tokens >= 512
    assert all(reservation.amount <= max(budget.limit - budget.reserved, 0) for budget in budget_limits)
