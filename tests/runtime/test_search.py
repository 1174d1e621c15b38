import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import bm25s
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.search.embeddings import EmbeddingCache, EmbeddingFailed
from runtime.search.ranking import (
    MAX_EMBEDDED_CORPUS_SIZE,
    MAX_EMBEDDED_MATCHES,
    TermIndex,
    compute_bm25_scores,
    rank_texts,
)
from runtime.search.tokenizer import extract_query_terms, extract_search_terms

PRODUCTS = [
    "Trail running shoes, SKU TR-1042-B",
    "Road bicycle, SKU RB-2042-A",
    "crm.getContactByID",
    "東京の抹茶セット",
    "Чёрный чай",
    "Crème brûlée kit",
    "हिन्दी किताब",
    "ชาเขียวญี่ปุ่น",
    "Sofa 7",
    "",
]


class SearchIndex:
    def __init__(self, texts):
        self.texts, self.terms = texts, TermIndex(texts)

    def rank(self, query, limit, embedder=None):
        return rank_texts(
            query, self.texts, compute_bm25_scores(extract_query_terms(query), self.terms), limit, embedder
        )


def embed_by_topic(batch):
    return [[1.0, 0.0] if "couch" in text or "Sofa" in text else [0.0, 1.0] for text in batch]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("shoe for runs", 0),
        ("tr-1042-b", 0),
        ("RB2042A", 1),
        ("2042", 1),
        ("contacts", 2),
        ("抹茶をください", 3),
        ("茶", 3),
        ("ЧАЙ", 4),
        ("creme brulee", 5),
        ("किताब", 6),
        ("ชาเขียว", 7),
        ("７", 8),
    ],
)
def test_words_names_and_codes_are_found_in_any_script(query, best):
    assert SearchIndex(PRODUCTS).rank(query, 1) == [best]


@pytest.mark.parametrize("texts", [[], [""], ["the", "?"], PRODUCTS])
@pytest.mark.parametrize("query", ["", " ", "?!", "zeppelin"])
def test_lexical_search_returns_only_matches(texts, query):
    assert SearchIndex(texts).rank(query, 5) == []


def test_a_name_made_of_stop_words_is_still_found():
    assert SearchIndex(["Sofa", "The Who", "The sofa"]).rank("the who", 1) == [1]


def test_ties_keep_their_order_on_every_thread():
    index = SearchIndex(["green tea"] * 50)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(index.rank, ["teas"] * 20, [3] * 20)) == [[0, 1, 2]] * 20


def test_embeddings_find_what_shares_no_word():
    embedder = EmbeddingCache().create_embedder("t", "m", embed_by_topic)
    assert SearchIndex(PRODUCTS).rank("couch", 1, embedder) == [8]
    assert SearchIndex(PRODUCTS).rank("bicycle", 1, embedder) == [1]
    assert SearchIndex([]).rank("couch", 1, embedder) == []


def test_search_is_lexical_when_embedding_fails():
    def fail_to_fetch(_):
        raise EmbeddingFailed("down")

    assert SearchIndex(PRODUCTS).rank("bicycle", 5, EmbeddingCache().create_embedder("t", "m", fail_to_fetch)) == [1]


def test_a_large_corpus_embeds_only_its_best_matches():
    sent = []
    embedder = EmbeddingCache().create_embedder("t", "m", lambda batch: sent.extend(batch) or embed_by_topic(batch))
    texts = [f"red {'Sofa' if n == 90 else 'lamp'} {n}" for n in range(MAX_EMBEDDED_CORPUS_SIZE + 1)]
    ranked = SearchIndex(texts).rank("red couch", 300, embedder)
    assert ranked[0] == 90
    assert len(set(ranked)) == 300
    assert len(sent) == MAX_EMBEDDED_MATCHES + 1


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text(st.characters(exclude_categories=())), max_size=5), st.text(), st.integers(-1, 6))
def test_any_texts_can_be_searched(texts, query, limit):
    ranked = SearchIndex(texts).rank(query + " ".join(texts), limit)
    assert len(set(ranked)) == len(ranked) <= max(limit, 0)
    assert set(ranked) <= set(range(len(texts)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.sampled_from(PRODUCTS[:-1]), min_size=1).map(" ".join), min_size=1), st.integers(0, 5))
def test_split_indexes_score_like_one_bm25s_index(texts, split_index):
    reference = bm25s.BM25()
    reference.index([extract_search_terms(text) for text in texts], show_progress=False)
    terms = list(dict.fromkeys(extract_search_terms(texts[0])))
    scores = compute_bm25_scores(terms, TermIndex(texts[:split_index]), TermIndex(texts[split_index:]))
    assert scores == pytest.approx(reference.get_scores(terms), rel=1e-4)


def test_a_word_that_recurs_is_split_once():
    split_words = []
    TermIndex(["green tea", "green\ncoffee"] * 500, lambda word: split_words.append(word) or [word])
    assert split_words == ["green", "tea", "coffee"]


def test_heavy_libraries_load_only_when_used():
    script = (
        "import sys, runtime.search.evidence, runtime.security.redaction, runtime.tools.ranking;"
        "print(*sys.modules.keys() & {'numpy', 'tiktoken'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
