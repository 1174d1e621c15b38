import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime.search.embeddings import MAX_INPUT_BYTES, EmbeddingCache, EmbeddingFailed


class FakeEmbeddingProvider:
    def __init__(self, dimensions=2):
        self.dimensions, self.batches = dimensions, []

    def __call__(self, batch):
        self.batches.append(batch)
        return [[len(text)] + [4.0] * (self.dimensions - 1) for text in batch]


def test_rows_are_unit_vectors_in_input_order_and_each_input_is_fetched_once():
    provider = FakeEmbeddingProvider()
    embedder = EmbeddingCache().create_embedder("t", "m", provider)
    embedder.embed(["abc"])[0] = 0
    rows = embedder.embed(["abcd", "abc", "abcd"])
    assert rows.dtype == np.float32
    np.testing.assert_allclose(rows, [[0.5**0.5] * 2, [0.6, 0.8], [0.5**0.5] * 2], rtol=1e-6)
    assert len(embedder.embed([])) == 0
    assert provider.batches == [["abc"], ["abcd"]]


def test_cache_misses_are_fetched_in_batches_of_32():
    provider = FakeEmbeddingProvider()
    EmbeddingCache().create_embedder("t", "m", provider).embed([str(n) for n in range(70)])
    assert list(map(len, provider.batches)) == [32, 32, 6]


def test_tenants_and_models_share_nothing():
    cache, provider = EmbeddingCache(), FakeEmbeddingProvider()
    for scope in [("a", "m"), ("b", "m"), ("a", "n"), ("a", "m")]:
        cache.create_embedder(*scope, provider).embed(["same"])
    assert len(provider.batches) == 3


def test_vectors_expire_after_one_hour():
    now, provider = [0], FakeEmbeddingProvider()
    embedder = EmbeddingCache(clock=lambda: now[0]).create_embedder("t", "m", provider)
    for now[0], requests in [(0, 1), (3_599, 1), (3_601, 2)]:
        embedder.embed(["text"])
        assert len(provider.batches) == requests


@pytest.mark.parametrize(("dimensions", "capacity"), [(2, 2_048), (4_000, 1_000)])
def test_the_cache_is_bounded_by_entries_and_by_bytes(dimensions, capacity):
    provider = FakeEmbeddingProvider(dimensions)
    embedder = EmbeddingCache().create_embedder("t", "m", provider)
    texts = [str(n) for n in range(capacity + 1)]
    assert len(embedder.embed(texts)) == capacity + 1
    provider.batches.clear()
    embedder.embed(texts)
    assert provider.batches == [["0"]]


def test_inputs_are_never_empty_or_too_long():
    provider = FakeEmbeddingProvider()
    EmbeddingCache().create_embedder("t", "m", provider).embed(["", " \n", "語" * 50_000, "\ud800"])
    assert all(text.strip() and len(text.encode()) <= MAX_INPUT_BYTES for text in provider.batches[0])


@pytest.mark.parametrize(
    "reply", [[], [[1.0]], [[1.0], [1.0, 2.0]], [[], []], [[0.0], [1.0]], [[float("nan")], [1.0]], [["x"], ["y"]], None]
)
def test_a_malformed_reply_fails_and_is_not_cached(reply):
    cache = EmbeddingCache()
    with pytest.raises(EmbeddingFailed):
        cache.create_embedder("t", "m", lambda _: reply).embed(["a", "b"])
    assert cache.create_embedder("t", "m", FakeEmbeddingProvider()).embed(["a", "b"]).shape == (2, 2)


def embed_concurrently(cache, first_fetch):
    """Embed one input from two threads, so that the second finds the first one's request in flight."""
    started, joined, second_provider = threading.Event(), threading.Event(), FakeEmbeddingProvider()

    def fetch_slowly(batch):
        started.set()
        assert joined.wait(5)
        return first_fetch(batch)

    with ThreadPoolExecutor(2) as pool:
        owner = pool.submit(cache.create_embedder("t", "m", fetch_slowly).embed, ["shared"])
        assert started.wait(5)
        embedder = cache.create_embedder("t", "m", lambda batch: joined.set() or second_provider(batch))
        waiter = pool.submit(embedder.embed, ["shared", "own"])
    assert second_provider.batches == [["own"]]
    return owner, waiter


def test_concurrent_duplicates_share_one_request():
    owner, waiter = embed_concurrently(EmbeddingCache(), FakeEmbeddingProvider())
    assert (owner.result()[0] == waiter.result()[0]).all()


def test_an_unexpected_error_reaches_only_its_own_caller():
    owner, waiter = embed_concurrently(EmbeddingCache(), lambda _: 1 / 0)
    assert isinstance(owner.exception(), ZeroDivisionError)
    assert isinstance(waiter.exception(), EmbeddingFailed)


def test_waiting_for_a_shared_request_times_out():
    cache = EmbeddingCache(wait_seconds=0.01)

    def fetch_while_waiter_times_out(batch):
        with pytest.raises(EmbeddingFailed, match="too long"):
            cache.create_embedder("t", "m", FakeEmbeddingProvider()).embed(batch)
        return [[1.0]]

    assert cache.create_embedder("t", "m", fetch_while_waiter_times_out).embed(["a"]).shape == (1, 1)
