"""Ranks texts against a query by BM25, combined with embedding similarity if there is an embedder."""

import logging
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

lazy import numpy as np
lazy from numpy.typing import NDArray

from runtime.search.embeddings import Embedder, EmbeddingFailed
from runtime.search.tokenizer import extract_search_terms

logger = logging.getLogger(__name__)

# Half the embedding cache. In a larger corpus, only the best lexical matches are embedded.
MAX_EMBEDDED_CORPUS_SIZE = 1_024
MAX_EMBEDDED_MATCHES = 127  # With the query, four batches.
# Term frequency saturation, and the weight of length normalisation.
_BM25_K1, _BM25_B = 1.5, 0.75
_TERM_ID_CACHE_SIZE = 200_000

type Scores = NDArray[np.float32]
type Splitter = Callable[[str], Iterable[str]]


class _TermIdCache(dict[str, bytes]):
    """Maps each whitespace-separated word to its packed term ids. Most words recur, so each is split only once."""

    def __init__(self, split: Splitter) -> None:
        self.split = split
        self.vocabulary: dict[str, int] = {}

    def __missing__(self, word: str) -> bytes:
        if len(self) >= _TERM_ID_CACHE_SIZE:
            self.clear()
        vocabulary = self.vocabulary
        self[word] = term_ids = array(
            "I", [vocabulary.setdefault(term, len(vocabulary)) for term in self.split(word)]
        ).tobytes()
        return term_ids


class TermIndex:
    """An inverted index of term frequencies. It does not retain `texts`, and any number of threads may read it."""

    def __init__(self, texts: Iterable[str], split: Splitter = extract_search_terms) -> None:
        term_ids, terms, lengths = _TermIdCache(split), array("I"), array("I")
        for text in texts:
            previous_count = len(terms)
            terms.frombytes(b"".join(map(term_ids.__getitem__, text.split())))
            lengths.append(len(terms) - previous_count)
        self._vocabulary = term_ids.vocabulary
        self.lengths = np.array(lengths, np.int32)
        # Each occurrence is one integer: the term id in the high bits and the text's index in the low bits. Sorting
        # them groups the occurrences by term.
        occurrences = np.array(terms, np.int64)
        del term_ids, terms
        occurrences <<= 32
        occurrences |= np.repeat(np.arange(len(lengths), dtype=np.int32), self.lengths)
        occurrences.sort()
        is_boundary = np.ones(len(occurrences) + 1, np.bool_)
        is_boundary[1:-1] = occurrences[1:] != occurrences[:-1]
        occurrences = occurrences[is_boundary[:-1]]
        self._starts = np.searchsorted(occurrences, np.arange(len(self._vocabulary) + 1) << 32)
        self._text_indexes = occurrences.astype(np.int32)
        del occurrences
        self._counts = np.diff(is_boundary.nonzero()[0].astype(np.int32)).astype(np.int32, copy=False)

    def get_postings(self, term: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return the indexes of the texts that contain `term`, and its frequency in each."""
        term_id = self._vocabulary.get(term)
        postings = slice(0) if term_id is None else slice(self._starts[term_id], self._starts[term_id + 1])
        return self._text_indexes[postings], self._counts[postings]


def compute_bm25_scores(terms: Iterable[str], *indexes: TermIndex) -> Scores:
    """Score each text of `indexes` as if they were one index. A text with none of `terms` scores zero.

    Weights are computed here and not when indexing, so a collection can grow by indexing only its new texts.
    """
    lengths = np.concatenate([index.lengths for index in indexes])
    scores = np.zeros(len(lengths), np.float32)
    if not lengths.any():
        return scores
    length_norms = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / lengths.mean())
    offsets = list(accumulate((len(index.lengths) for index in indexes[:-1]), initial=0))
    for term in dict.fromkeys(terms):
        postings = [index.get_postings(term) for index in indexes]
        document_frequency = sum(len(text_indexes) for text_indexes, _ in postings)
        idf = math.log(1 + (len(lengths) - document_frequency + 0.5) / (document_frequency + 0.5))
        for offset, (text_indexes, counts) in zip(offsets, postings, strict=True):
            if len(text_indexes):
                scores[offset:][text_indexes] += idf * counts / (counts + length_norms[offset:][text_indexes])
    return scores


def sort_matches(scores: Scores) -> NDArray[np.intp]:
    """Return the indexes of the nonzero `scores`, highest first. Ties keep their order."""
    matches = scores.nonzero()[0]
    return matches[(-scores[matches]).argsort(kind="stable")]


def rank_texts(
    query: str,
    texts: Sequence[str],
    lexical_scores: Scores,
    limit: int,
    embedder: Embedder | None,
    semantic_weight: float = 1,
) -> list[int]:
    """Return the indexes of the best `limit` texts by `lexical_scores` and, if available, embedding similarity.

    Ties keep their order.
    """
    if limit <= 0 or not query.strip():
        return []
    matches = sort_matches(lexical_scores)
    if len(texts) <= MAX_EMBEDDED_CORPUS_SIZE:
        candidates, remaining_matches = np.arange(len(texts)), matches[:0]
    else:
        candidates, remaining_matches = matches[:MAX_EMBEDDED_MATCHES], matches[MAX_EMBEDDED_MATCHES:]
    if embedder is not None and len(candidates):
        try:
            vectors = embedder.embed([query, *(texts[index] for index in candidates.tolist())])
        except EmbeddingFailed as failure:
            logger.warning("Searching without embeddings: %s", failure)
        else:
            combined = _compute_z_scores(lexical_scores[candidates]) + semantic_weight * _compute_z_scores(
                vectors[1:] @ vectors[0]
            )
            matches = np.concatenate([candidates[np.argsort(-combined, kind="stable")], remaining_matches])
    return list(map(int, matches[:limit]))


def _compute_z_scores(scores: Scores) -> Scores:
    # The minimum deviation prevents rounding errors among equal scores from being amplified.
    standardised: Scores = (scores - scores.mean()) / max(float(scores.std()), 1e-4)
    return standardised
