"""The three steps of an attempt, called without a router's chain."""

from decimal import Decimal

import pytest

from runtime.budget import MemoryLedger
from runtime.fallback.attempt_steps import prepare_attempt, send_attempt, settle_attempt
from runtime.fallback.operations import ChatOperation, EmbeddingOperation
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.router import Terms
from runtime.simulator import Fail, Say
from tests.runtime.agent.harness import RecordingLedger
from tests.runtime.model_calls import GOAL, MESSAGES, call_model

CHAT_OPERATION = ChatOperation(ModelRequest((GOAL,)))


@pytest.mark.parametrize(
    ("model", "operation"),
    [(MESSAGES, CHAT_OPERATION), ("text-embedding-3-small", EmbeddingOperation(["Blue mug"]))],
)
def test_cost_stays_reserved_until_the_attempt_is_settled(router, simulator, model, operation):
    ledger, stored = MemoryLedger(), []

    prepared = prepare_attempt(router.get_candidate(model), operation, ledger, 30)
    assert (ledger.budget_limit.reserved, simulator.requests) == (prepared.reservation.amount, [])

    attempt, reply = send_attempt(prepared, 30)
    assert ledger.budget_limit.reserved >= attempt.cost == simulator.bill > ledger.spent == 0

    settle_attempt(prepared, ledger, attempt, reply, lambda *arguments: stored.append(arguments))
    assert (ledger.budget_limit.reserved, ledger.spent, stored) == (0, simulator.bill, [(reply, attempt)])


def test_failed_attempt_releases_its_reservation_and_stores_nothing(router, simulator):
    ledger, stored = MemoryLedger(), []
    simulator.script(Fail("rate_limit"))

    prepared = prepare_attempt(router.get_candidate(MESSAGES), CHAT_OPERATION, ledger, 30)
    attempt, reply = send_attempt(prepared, 30)
    settle_attempt(prepared, ledger, attempt, reply, lambda *arguments: stored.append(arguments))

    assert (attempt.reason, ledger.budget_limit.reserved, ledger.spent, stored) == ("rate_limit", 0, 0, [])


def test_send_timeout_is_capped_at_the_timeout_of_the_reservation(router, simulator):
    simulator.script(Say("Late.", delay=2))
    prepared = prepare_attempt(router.get_candidate(MESSAGES), CHAT_OPERATION, MemoryLedger(), 0.2)

    assert send_attempt(prepared, 30)[0].reason == "timeout"


@pytest.mark.parametrize(("seconds_to_deadline", "expected_timeout"), [(1_000, 100), (40, 40)])
def test_reservation_timeout_covers_a_reply_that_stalls(router, clock, seconds_to_deadline, expected_timeout):
    ledger = RecordingLedger()

    call_model(
        router, Chain((MESSAGES,), attempt_timeout_seconds=100), terms=Terms(ledger, clock.now() + seconds_to_deadline)
    )

    assert expected_timeout < ledger.estimates[0].timeout_seconds < 2 * expected_timeout


def test_before_wait_precedes_each_sleep_and_the_request(router, simulator, clock):
    ledger, events = MemoryLedger(Decimal("0.10")), []
    other_call = prepare_attempt(router.get_candidate(MESSAGES), CHAT_OPERATION, ledger, 30)

    def settle_other_call(seconds):
        events.append("sleep")
        settle_attempt(other_call, ledger, *send_attempt(other_call, 30), lambda *_: None)

    clock.sleep = settle_other_call
    terms = Terms(ledger, before_wait=lambda: events.append(f"{len(simulator.requests)} sent"))

    assert call_model(router, MESSAGES, terms=terms).success
    assert events == ["0 sent", "sleep", "1 sent"]
