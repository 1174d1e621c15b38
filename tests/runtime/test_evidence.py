import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.search import evidence as evidence_module
from runtime.search.evidence import Evidence, build_evidence_log
from runtime.text.strings import dump_compact_json
from runtime.text.tokens import count_tokens

fast_settings = settings(derandomize=True, deadline=None, max_examples=60)
any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("İΣß𐍈👩\u200d語 \n\x00\ud83d\ude00a1"))
long_text = st.builds(lambda text, times: text * times, any_text, st.integers(1, 200))
MARKER = re.compile(r"\n\[… evidence e1: tokens (\d+) to (\d+) omitted …\]\n")


def generate_orders(count, fact="", row_index=0):
    rows = [{"order": 10_000 + n, "status": "shipped", "note": "left at the door"} for n in range(count)]
    rows[row_index]["note"] = fact
    return dump_compact_json(rows)


def read_all_pages(evidence, limit):
    pages = [evidence.read_page(0, limit)]
    while pages[-1].next_offset is not None:
        pages.append(evidence.read_page(pages[-1].next_offset, limit))
    return [page.text for page in pages]


@fast_settings
@given(any_text, st.integers(-1, 9))
def test_paging_returns_the_original_exactly(text, limit):
    pages = read_all_pages(Evidence("e1", text), limit)
    assert "".join(pages) == text
    assert all(pages) or not text


def test_paging_is_exact_across_tokenizer_chunks():
    text = "a𐍈 語👩‍👩‍👧\r\n" * 5_000
    assert "".join(read_all_pages(Evidence("e1", text), 997)) == text


@fast_settings
@given(any_text, any_text, st.integers(), st.integers())
def test_any_offset_limit_and_search_are_safe(text, search, offset, limit):
    evidence = Evidence("e1", text)
    for page in [evidence.read_page(offset, limit), *evidence.find_matches(search, offset, limit).windows]:
        assert page.text in text
        assert 0 <= page.offset <= page.total == count_tokens(text)


def test_evidence_is_tokenised_once_and_only_when_needed(monkeypatch):
    calls, original_tokenize = [], evidence_module.tokenize_text
    monkeypatch.setattr(evidence_module, "tokenize_text", lambda text: calls.append(text) or original_tokenize(text))
    evidence = Evidence("e1", generate_orders(20))
    assert evidence.build_excerpt(3_000, "orders") == evidence.text
    assert not calls
    evidence.build_excerpt(100, "orders"), evidence.read_page(5, 5), evidence.find_matches("door")
    assert len(calls) == 1


@pytest.mark.parametrize("row_index", [0, 700, 1_999])
def test_one_small_read_finds_a_literal_in_any_case(row_index):
    evidence = Evidence("e1", "İ" * 900 + generate_orders(2_000, "Gate Code is 7731", row_index))
    matches = evidence.find_matches("gate CODE")
    (window,) = matches.windows
    assert (matches.count, matches.literal, matches.next_offset) == (1, True, None)
    assert "Gate Code is 7731" in window.text
    assert count_tokens(window.text) <= 155
    assert evidence.read_page(window.offset, 200).text.startswith(window.text)


def test_following_the_search_offset_shows_every_match_with_what_follows_it():
    spacing = random.Random(0)
    evidence = Evidence("e1", "".join(f"{'word ' * spacing.randrange(250)}ticket {n};" for n in range(80)))
    assert evidence.find_matches("ticket").count == 80
    seen, offset = set(), 0
    while offset is not None:
        matches = evidence.find_matches("ticket", offset, limit=400)
        assert sum(count_tokens(window.text) for window in matches.windows) <= 400
        seen.update(number for window in matches.windows for number in re.findall(r"ticket (\d+);", window.text))
        offset = matches.next_offset
    assert len(seen) == 80


@pytest.mark.parametrize(
    ("fact", "search"),
    [("refund policy is 30 days", "policies on refunds for an order"), ("返品期限は30日", "返品の期限")],
)
def test_a_search_without_a_literal_match_finds_the_best_passage(fact, search):
    matches = Evidence("e1", generate_orders(2_000, fact, 1_234)).find_matches(search, limit=150)
    assert not matches.literal
    assert fact in matches.windows[0].text


@pytest.mark.parametrize("search", ["", "zeppelin"])
def test_a_search_may_find_nothing(search):
    matches = Evidence("e1", generate_orders(50)).find_matches(search)
    assert (matches.count, matches.windows) == (0, ())


def test_an_excerpt_has_both_ends_and_the_relevant_passage_and_its_markers_name_the_rest():
    evidence = Evidence("e1", generate_orders(3_000, "held by customs", 1_700))
    excerpt = evidence.build_excerpt(1_000, "Why has order 11700 not shipped?")
    assert excerpt.startswith(evidence.text[:100])
    assert excerpt.endswith(evidence.text[-100:])
    assert "held by customs" in excerpt
    assert 900 < count_tokens(excerpt) <= 1_000
    restored = MARKER.sub(lambda gap: evidence.read_page(int(gap[1]), int(gap[2]) - int(gap[1])).text, excerpt)
    assert restored == evidence.text


@fast_settings
@given(long_text, st.integers(0, 40) | st.integers(0, 600), any_text)
def test_an_excerpt_never_exceeds_its_budget(text, budget, goal):
    excerpt = Evidence("e1", text).build_excerpt(budget, goal + text[:20])
    assert count_tokens(excerpt) <= budget
    if count_tokens(text) <= budget:
        assert excerpt == text
    elif budget >= 25:
        assert "omitted" in excerpt


def test_the_log_keeps_short_results_whole_and_shares_the_rest_fairly():
    texts = [generate_orders(2_000, "held by customs", 900), "Saved.", generate_orders(9_000), generate_orders(50)]
    log = build_evidence_log([(f"## {n}", Evidence(f"e{n}", text)) for n, text in enumerate(texts)], "customs")
    first, saved, second, short = (entry.strip() for entry in re.split(r"## \d\n", log)[1:])
    assert (saved, short) == (texts[1], texts[3])
    assert "held by customs" in first
    assert abs(count_tokens(first) - count_tokens(second)) < 100
    assert 11_500 < count_tokens(log) <= 12_000


def test_a_log_of_a_thousand_results_names_the_omitted_ones():
    log = build_evidence_log([(f"## call {n}", Evidence(f"e{n}", generate_orders(12))) for n in range(1_000)], "orders")
    shown = set(map(int, re.findall(r"## call (\d+)", log)))
    count, first, last = map(int, re.search(r"(\d+) results omitted .*: evidence e(\d+) to e(\d+)", log).groups())
    assert count_tokens(log) <= 12_000
    assert {0, 999} < shown == set(range(1_000)) - set(range(first, last + 1))
    assert count == 1_000 - len(shown)


@fast_settings
@given(st.lists(st.tuples(any_text, long_text), max_size=8), st.integers(0, 1_500))
def test_the_log_never_exceeds_its_budget(results, budget):
    items = [(heading, Evidence(f"e{n}", text)) for n, (heading, text) in enumerate(results)]
    log = build_evidence_log(items, "a1", budget)
    assert count_tokens(log) <= budget
    if sum(count_tokens(heading) + count_tokens(text) + 5 for heading, text in results) + 30 <= budget:
        assert all(text in log for _, text in results)
