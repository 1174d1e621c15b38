"""Embedding vectors, and a process-wide cache that avoids requesting the same one twice."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from cachetools import TTLCache
lazy import numpy as np
lazy from numpy.typing import NDArray

from runtime.text.strings import clean_text, compute_digest

BATCH_SIZE = 32
MAX_ENTRIES = 2_048
MAX_BYTES = 16_000_000
TTL_SECONDS = 3_600
# Providers accept 8,192 tokens per input and 300,000 per request, each by its own tokenizer. A byte limit bounds all.
MAX_INPUT_BYTES = 8_000

type Vectors = NDArray[np.float32]
type VectorFetcher = Callable[[list[str]], list[list[float]]]
type _Key = tuple[str, str, str]


class EmbeddingFailed(Exception):
    """The vectors could not be fetched. Search continues without them."""


class Embedder(Protocol):
    def embed(self, texts: Sequence[str]) -> Vectors:
        """Return one unit-length row for each of `texts`. Raises `EmbeddingFailed`."""


class EmbeddingCache:
    """Vectors by tenant, model and exact input. Threads that miss the same input share one request."""

    def __init__(self, *, wait_seconds: float = 60, clock: Callable[[], float] = time.monotonic) -> None:
        self._wait_seconds = wait_seconds
        self._lock = threading.Lock()
        self._pending: dict[_Key, Future[Vectors]] = {}
        self._vectors: TTLCache[_Key, Vectors] = TTLCache(MAX_BYTES, TTL_SECONDS, clock, _compute_entry_size)

    def create_embedder(
        self, tenant_id: str, model_id: str, fetch: VectorFetcher, before_wait: Callable[[], None] = lambda: None
    ) -> Embedder:
        """Return an embedder that uses this cache. `fetch` requests one batch, or raises `EmbeddingFailed`.

        `before_wait` is called before each lookup, which may wait for another thread's request.
        """
        return _CachedEmbedder(self, tenant_id, model_id, fetch, before_wait)

    def get_vectors(self, inputs: dict[_Key, str], fetch: VectorFetcher) -> dict[_Key, Vectors]:
        with self._lock:
            cached_vectors = {key: vector for key in inputs if (vector := self._vectors.get(key)) is not None}
            claimed_keys = [key for key in inputs if key not in cached_vectors and key not in self._pending]
            self._pending.update({key: Future() for key in claimed_keys})
            pending_futures = {key: self._pending[key] for key in inputs if key not in cached_vectors}
        # Fetching before waiting means that two threads never wait for each other.
        self._fetch_claimed_vectors(claimed_keys, inputs, fetch)
        deadline = time.monotonic() + self._wait_seconds
        try:
            return cached_vectors | {
                key: future.result(deadline - time.monotonic()) for key, future in pending_futures.items()
            }
        except TimeoutError:
            raise EmbeddingFailed("A shared embedding request took too long.") from None

    def _fetch_claimed_vectors(self, claimed_keys: list[_Key], inputs: dict[_Key, str], fetch: VectorFetcher) -> None:
        fetched_count = 0
        try:
            while batch := claimed_keys[fetched_count : fetched_count + BATCH_SIZE]:
                rows = _normalize_rows(fetch([inputs[key] for key in batch]), len(batch))
                with self._lock:
                    for key, row in zip(batch, rows, strict=True):
                        # A view would keep its whole batch alive.
                        vector = self._vectors[key] = row.copy()
                        self._pending.pop(key).set_result(vector)
                        fetched_count += 1
        finally:
            # The cause, such as an exhausted budget, is specific to this caller, so other threads get a generic error.
            with self._lock:
                for key in claimed_keys[fetched_count:]:
                    self._pending.pop(key).set_exception(EmbeddingFailed("A shared embedding request failed."))


@dataclass(frozen=True)
class _CachedEmbedder:
    cache: EmbeddingCache
    tenant_id: str
    model_id: str
    fetch: VectorFetcher
    before_wait: Callable[[], None]

    def embed(self, texts: Sequence[str]) -> Vectors:
        if not texts:
            return np.empty((0, 0), dtype=np.float32)
        inputs = [_sanitize_input(text) for text in texts]
        keys = [(self.tenant_id, self.model_id, compute_digest(text, length=32)) for text in inputs]
        self.before_wait()
        vectors = self.cache.get_vectors(dict(zip(keys, inputs, strict=True)), self.fetch)
        if len({len(vector) for vector in vectors.values()}) > 1:
            raise EmbeddingFailed("The embedding model returned vectors of different lengths.")
        return np.array([vectors[key] for key in keys])


def _compute_entry_size(vector: Vectors) -> int:
    """Return the size in bytes, but at least `MAX_BYTES // MAX_ENTRIES`, so that one limit bounds both."""
    return max(vector.nbytes, MAX_BYTES // MAX_ENTRIES)


def _sanitize_input(text: str) -> str:
    text = clean_text(text[:MAX_INPUT_BYTES]).encode()[:MAX_INPUT_BYTES].decode(errors="ignore")
    return text if text.strip() else "(empty)"


def _normalize_rows(reply: list[list[float]], expected_count: int) -> Vectors:
    try:
        rows = np.array(reply, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise EmbeddingFailed("The embedding reply is not a matrix of numbers.") from error
    if rows.ndim != 2 or len(rows) != expected_count or rows[0].nbytes > MAX_BYTES:
        raise EmbeddingFailed(f"Expected {expected_count} embedding vectors, but the reply has the shape {rows.shape}.")
    norms: Vectors = np.linalg.norm(rows, axis=1, keepdims=True)
    if not (np.isfinite(norms).all() and norms.all()):
        raise EmbeddingFailed("The embedding reply holds a zero or non-finite vector.")
    return rows / norms
