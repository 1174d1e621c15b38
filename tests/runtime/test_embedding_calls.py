import threading
from decimal import Decimal

import pytest

from runtime.agent.embedding_calls import build_embedder
from runtime.billing.attempts import ModelAttempt
from runtime.budget import CostEstimate, MemoryLedger
from runtime.policy import Chain
from runtime.router import Router, Terms
from runtime.search.embeddings import EmbeddingCache, EmbeddingFailed
from runtime.simulator import NO_USAGE, Counts, Fail, Garbage, Raw, Say

CHAIN = Chain(("text-embedding-3-small",))


class RecordingLedger(MemoryLedger):
    def __init__(self, limit=None):
        super().__init__(limit)
        self.rows = []

    def settle(self, reservation, attempt, store_reply):
        self.rows.append((reservation.estimate.phase, attempt.reason, attempt.billing))
        super().settle(reservation, attempt, store_reply)


@pytest.fixture
def ledger():
    return RecordingLedger(Decimal("0.0001"))


@pytest.fixture
def embedder(router, ledger):
    router.catalogue = router.catalogue.model_copy(update={"embedding_model": "text-embedding-3-small"})
    return build_embedder(router, EmbeddingCache(), "tenant", ledger)


def test_there_is_no_embedder_without_a_model_and_its_key(router, ledger):
    assert build_embedder(router, EmbeddingCache(), "tenant", ledger) is None
    named = router.catalogue.model_copy(update={"embedding_model": "text-embedding-3-small"})
    assert build_embedder(Router(named, {}), EmbeddingCache(), "tenant", ledger) is None


def test_each_batch_is_one_ledger_row_and_a_repeat_is_none(embedder, ledger, simulator):
    texts = [f"Product {number}" for number in range(33)]
    for _ in range(2):
        assert embedder.embed(texts).shape == (33, 1536)
    assert ledger.rows == [("embedding", None, "reported")] * 2
    assert ledger.spent == simulator.bill > 0


@pytest.mark.parametrize(("usage", "billing"), [(NO_USAGE, "estimated"), (Counts(), "reported")])
def test_absent_usage_is_estimated_and_zero_is_zero(embedder, ledger, simulator, usage, billing):
    simulator.script_embeddings(Say(usage=usage))
    embedder.embed(["Blue mug"])
    assert ledger.rows == [("embedding", None, billing)]
    assert bool(ledger.spent) == (billing == "estimated")


@pytest.mark.parametrize(
    ("step", "reason", "billing"),
    [
        (Fail("rate_limit"), "rate_limit", "none"),
        (Garbage(), "server", "none"),
        (Raw(200, {"model": "x"}), "server", "unknown"),
    ],
)
def test_a_failure_is_recorded_and_starts_a_cooldown(embedder, ledger, simulator, clock, step, reason, billing):
    """The second request is the cooldown's probe. The third falls in the backoff after it."""
    simulator.script_embeddings(step, step)
    for _ in range(2):
        with pytest.raises(EmbeddingFailed):
            embedder.embed(["Blue mug"])
    with pytest.raises(EmbeddingFailed, match="in cooldown"):
        embedder.embed(["Blue mug"])
    assert ledger.rows == [("embedding", reason, billing)] * 2
    clock.advance(30)
    assert len(embedder.embed(["Blue mug"])) == 1


def test_a_request_that_the_budget_cannot_pay_for_is_not_sent(embedder, simulator):
    with pytest.raises(EmbeddingFailed, match="budget"):
        embedder.embed([f"{number} " + "mug " * 1_500 for number in range(5)])
    assert not simulator.requests


def test_successful_probe_ends_the_cooldown(embedder, router, simulator):
    simulator.script_embeddings(Fail("overloaded"))
    with pytest.raises(EmbeddingFailed):
        embedder.embed(["Blue mug"])
    assert router.cooldowns.get_all()

    assert len(embedder.embed(["Blue mug"])) == 1
    assert not router.cooldowns.get_all()


def test_request_waits_for_another_call_to_release_the_budget(embedder, ledger, catalogue, clock):
    model = catalogue.models["text-embedding-3-small"]
    reservation = ledger.reserve(CostEstimate(model, "embedding", 5_000))
    clock.sleep = lambda _: ledger.settle(reservation, ModelAttempt(model.id, model.provider), lambda: None)
    assert ledger.budget_limit.reserved == ledger.budget_limit.limit

    assert len(embedder.embed(["Blue mug"])) == 1


def test_dimensions_sets_the_length_of_each_vector(router):
    reply = router.embed_texts(["Blue mug", "Red mug"], CHAIN, Terms(), dimensions=64).reply
    assert list(map(len, reply.vectors)) == [64, 64]


@pytest.mark.parametrize(
    ("vectors", "reason"), [([[1.0]], "server"), ([[1.0], None], "server"), ([[1.0, 0.0]] * 2, "invalid_request")]
)
def test_a_reply_without_the_requested_vectors_fails_and_is_billed(router, simulator, vectors, reason):
    body = {"data": [{"embedding": vector} for vector in vectors], "usage": {"prompt_tokens": 4}}
    simulator.script_embeddings(Raw(200, body))
    (attempt,) = router.embed_texts(["Blue mug", "Red mug"], CHAIN, Terms(), dimensions=1).attempts
    assert (attempt.reason, attempt.usage.input) == (reason, 4)


def test_cancellation_closes_the_request_in_flight(router, simulator):
    gate, cancellation = threading.Event(), threading.Event()
    simulator.script_embeddings(Say(gate=gate))
    terms = Terms(cancellation=cancellation, report_send=lambda _: threading.Timer(0.05, cancellation.set).start())
    try:
        assert router.embed_texts(["Blue mug"], CHAIN, terms).attempts[0].reason == "cancelled"
    finally:
        gate.set()
    assert not router.cooldowns.get_all()
