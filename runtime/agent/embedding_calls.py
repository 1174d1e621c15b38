"""Connects search to the router, so that embedding requests share the budget and cooldowns of all other calls."""

from collections.abc import Callable, Sequence

from runtime.budget import Ledger
from runtime.fallback.candidates import Candidate
from runtime.policy import Chain
from runtime.router import Router, Terms
from runtime.search.embeddings import Embedder, EmbeddingCache, EmbeddingFailed

# Search also works without vectors, so the timeout is short.
TIMEOUT_SECONDS = 15


def build_embedder(
    router: Router,
    cache: EmbeddingCache,
    tenant_id: str,
    ledger: Ledger,
    before_wait: Callable[[], None] = lambda: None,
) -> Embedder | None:
    """Return None unless the catalogue has an `embedding_model` whose provider is configured."""
    model_id = router.catalogue.embedding_model
    if not (model_id and isinstance(router.get_candidate(model_id), Candidate)):
        return None
    chain = Chain((model_id,), total_timeout_seconds=TIMEOUT_SECONDS)

    def fetch_vectors(texts: Sequence[str]) -> list[list[float]]:
        completion = router.embed_texts(texts, chain, Terms(ledger, tenant=tenant_id, before_wait=before_wait))
        if completion.reply is None:
            raise EmbeddingFailed(f"{model_id}: {completion.attempts[-1].error}")
        return completion.reply.vectors

    return cache.create_embedder(tenant_id, model_id, fetch_vectors, before_wait)
