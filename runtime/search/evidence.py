"""A full tool result, and the views of it that fit a token budget: pages, matches and excerpts."""

import math
import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from runtime.search.tokenizer import (
    MAX_QUERY_CHARACTERS,
    STOP_WORDS,
    lowercase_preserving_offsets,
    split_word_parts,
    split_words,
    stem_word,
)
from runtime.text.tokens import (
    compute_token_boundaries,
    count_tokens,
    fits_by_byte_count,
    fits_token_limit,
    tokenize_text,
    truncate_tokens,
)

# The window around a match. It is asymmetric because a value usually follows its label.
TOKENS_BEFORE, TOKENS_AFTER = 50, 100
FIND_TOKENS = 600
PASSAGE_TOKENS = 64
MAX_KEYWORDS = 48
# A text with more characters than this for each token of a budget is not encoded, because it would rarely fit.
MAX_ENCODABLE_CHARACTERS_PER_TOKEN = 12

# The markers of `Evidence._format_omission_marker`, with the lines that they interrupt.
_TRUNCATED_LINES = re.compile(r"^.*(?:\n\[… evidence \w+: tokens \d+ to \d+ omitted …\]\n.*)+", re.MULTILINE)

LOG_TOKENS = 12_000
HEADING_TOKENS = 80
# Less than this would show little but omission markers.
MIN_EXCERPT_TOKENS = 100

# A half-open range of token offsets.
type _Span = tuple[int, int]


@dataclass(frozen=True)
class EvidencePage:
    """Offsets and `total` are in tokens. `next_offset` is None at the end of the evidence."""

    text: str
    offset: int
    next_offset: int | None
    total: int


@dataclass(frozen=True)
class EvidenceMatches:
    windows: tuple[EvidencePage, ...]
    # Counted from the search's offset: occurrences if `literal`, otherwise passages that share words with the search.
    count: int
    literal: bool
    # The offset from which to search again, when literal matches remain.
    next_offset: int | None = None


class Evidence:
    """`encode` rewrites `text` in fewer tokens. Its output is shown only whole; all offsets refer to `text`."""

    def __init__(self, id: str, text: str, encode: Callable[[str], str] = str) -> None:
        self.id = id
        self.text = text
        self._encode = encode
        # Cached by goal, because a task requests excerpts of several sizes for the same one.
        self._anchors: dict[str, list[int]] = {}

    @cached_property
    def _tokens(self) -> array[int]:
        return tokenize_text(self.text)

    @cached_property
    def _boundaries(self) -> array[int]:
        return compute_token_boundaries(self._tokens)

    @cached_property
    def _encoded_text(self) -> str:
        return self._encode(self.text)

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    def get_whole_text(self, max_tokens: int) -> str | None:
        """Return the encoded text if it fits `max_tokens`, or else the original if that fits, or else None."""
        is_encodable = len(self.text) <= max_tokens * MAX_ENCODABLE_CHARACTERS_PER_TOKEN
        if is_encodable and self._encoded_text != self.text and fits_token_limit(self._encoded_text, max_tokens):
            return self._encoded_text
        return self.text if fits_by_byte_count(self.text, max_tokens) or self.tokens <= max_tokens else None

    def read_page(self, offset: int, limit: int) -> EvidencePage:
        """Return `limit` tokens from `offset`, both clamped. Following `next_offset` from 0 yields the exact text."""
        start = self._clamp_offset(offset)
        end = self._clamp_offset(start + max(limit, 1))
        # Include the tokens that only complete the last character, so that no page is empty.
        end = bisect_right(self._boundaries, self._boundaries[end]) - 1
        return EvidencePage(self._slice_text(start, end), start, end if end < self.tokens else None, self.tokens)

    def find_matches(self, search: str, offset: int = 0, limit: int = FIND_TOKENS) -> EvidenceMatches:
        """Return windows, `limit` tokens in total, around `search` in any case, or else around its words."""
        lowered, needle = lowercase_preserving_offsets(self.text), lowercase_preserving_offsets(search.strip())
        start, limit = self._boundaries[self._clamp_offset(offset)], max(limit, 1)
        if needle and (count := lowered.count(needle, start)):
            spans, next_offset = self._find_literal_spans(lowered, needle, start, limit)
            return EvidenceMatches(self._read_pages(spans), count, literal=True, next_offset=next_offset)
        anchors = self._find_anchors(lowered, search, start)
        return EvidenceMatches(
            self._read_pages(self._add_windows([], anchors, limit, gap_tokens=0)), len(anchors), literal=False
        )

    def build_excerpt(self, max_tokens: int, goal: str) -> str:
        """Return the text in at most `max_tokens`: all of it, or its start, end and passages relevant to `goal`.

        Each omitted range is replaced by a marker.
        """
        if (whole_text := self.get_whole_text(max_tokens)) is not None:
            return whole_text
        marker_tokens = count_tokens(self._format_omission_marker(self.tokens, self.tokens)) + 1
        available_tokens = max_tokens - marker_tokens
        anchors = self._get_anchors(goal) if available_tokens > TOKENS_AFTER else []
        while available_tokens > 0:
            excerpt = self._render_spans(self._select_excerpt_spans(available_tokens, anchors, marker_tokens))
            # Pieces can tokenise differently once they are cut out and joined.
            excess = count_tokens(excerpt) - max_tokens
            if excess <= 0:
                return excerpt
            available_tokens -= excess
        return next(
            text for text in (self._render_spans([]).strip(), "[…]", "") if fits_token_limit(text, max(max_tokens, 0))
        )

    def _get_anchors(self, goal: str) -> list[int]:
        if goal not in self._anchors:
            self._anchors[goal] = self._find_anchors(lowercase_preserving_offsets(self.text), goal, 0)
        return self._anchors[goal]

    def _select_excerpt_spans(self, available_tokens: int, anchors: list[int], marker_tokens: int) -> list[_Span]:
        """Reserve a third of `available_tokens` for the two ends, which also get what relevant passages do not use."""
        head, tail = available_tokens * 2 // 9, self.tokens - available_tokens // 9
        spans = self._add_windows([(0, head), (tail, self.tokens)], anchors, available_tokens, marker_tokens)
        spare_tokens = available_tokens - _count_span_tokens(spans, marker_tokens)
        head, tail = spans[0][1] + spare_tokens - spare_tokens // 3, spans[-1][0] - spare_tokens // 3
        return _merge_spans([(0, head), *spans, (tail, self.tokens)])

    def _add_windows(
        self, spans: list[_Span], anchors: list[int], available_tokens: int, gap_tokens: int
    ) -> list[_Span]:
        """Add a window around each of `anchors` until `available_tokens` are used. The last may be narrower."""
        for anchor in anchors:
            width = available_tokens - _count_span_tokens(spans, gap_tokens) - gap_tokens
            if width <= 0 or (spans and width < TOKENS_BEFORE):
                break
            spans = _merge_spans([*spans, self._compute_window(anchor, width)])
        return spans

    def _find_literal_spans(self, lowered: str, needle: str, start: int, limit: int) -> tuple[list[_Span], int | None]:
        spans: list[_Span] = []
        while (match_offset := lowered.find(needle, start)) >= 0:
            anchor = self._get_token_offset(match_offset)
            window_start, end = self._compute_window(anchor, limit)
            end = max(
                end,
                min(
                    self._clamp_offset(self._get_token_offset(match_offset + len(needle)) + TOKENS_BEFORE),
                    window_start + limit,
                ),
            )
            extended_spans = _merge_spans([*spans, (window_start, end)])
            if _count_span_tokens(extended_spans, 0) > limit:
                return spans, anchor
            spans = extended_spans
            # A match near the window's end has too little after it, so it gets a window of its own.
            next_token = end if end == self.tokens else max(anchor + 1, end - TOKENS_BEFORE)
            start = self._boundaries[next_token]
        return spans, None

    def _find_anchors(self, lowered: str, query: str, start: int) -> list[int]:
        """Return, best first, the token offset of the rarest query keyword in each passage that has one.

        Scanning for a few words costs far less than building an index that would be used once.
        """
        passage_count = self.tokens // PASSAGE_TOKENS + 1
        scores: defaultdict[int, float] = defaultdict(float)
        anchors: dict[int, int] = {}
        for hits in sorted(
            (list(self._iter_keyword_hits(lowered, keyword, start)) for keyword in _extract_keywords(query)), key=len
        ):
            idf_weight = math.log(1 + passage_count / (len(hits) or 1)) ** 2
            for token in hits:
                scores[token // PASSAGE_TOKENS] += idf_weight
                anchors.setdefault(token // PASSAGE_TOKENS, token)
        # A record or a sentence may lie across two passages.
        ranking = {
            passage: score + (scores.get(passage - 1, 0) + scores.get(passage + 1, 0)) / 4
            for passage, score in scores.items()
        }
        return [anchors[passage] for passage in sorted(ranking, key=lambda passage: (-ranking[passage], passage))]

    def _iter_keyword_hits(self, lowered: str, keyword: str, start: int) -> Iterator[int]:
        """Yield the token offset of the first occurrence of `keyword` in each passage."""
        boundaries, keyword_length = self._boundaries, len(keyword)
        starts_number, ends_number = keyword[0].isdigit(), keyword[-1].isdigit()
        while (match_offset := lowered.find(keyword, start)) >= 0:
            start = match_offset + keyword_length
            # 42 is not found in 1425.
            if (starts_number and lowered[match_offset - 1 : match_offset].isdigit()) or (
                ends_number and lowered[start : start + 1].isdigit()
            ):
                continue
            token = bisect_right(boundaries, match_offset) - 1
            yield token
            next_passage_token = token - token % PASSAGE_TOKENS + PASSAGE_TOKENS
            start = boundaries[next_passage_token] if next_passage_token < len(boundaries) else len(lowered)

    def _compute_window(self, anchor: int, width: int) -> _Span:
        width = min(width, TOKENS_BEFORE + TOKENS_AFTER)
        start = anchor - width * TOKENS_BEFORE // (TOKENS_BEFORE + TOKENS_AFTER)
        return self._clamp_offset(start), self._clamp_offset(start + width)

    def _read_pages(self, spans: list[_Span]) -> tuple[EvidencePage, ...]:
        return tuple(self.read_page(start, end - start) for start, end in spans)

    def _render_spans(self, spans: list[_Span]) -> str:
        pieces, previous_end = [], 0
        for start, end in [*spans, (self.tokens, self.tokens)]:
            if start > previous_end:
                pieces.append(self._format_omission_marker(previous_end, start))
            pieces.append(self._slice_text(start, end))
            previous_end = end
        return "".join(pieces)

    def _format_omission_marker(self, start: int, end: int) -> str:
        return f"\n[… evidence {self.id}: tokens {start} to {end} omitted …]\n"

    def _slice_text(self, start: int, end: int) -> str:
        return self.text[self._boundaries[start] : self._boundaries[end]]

    def _get_token_offset(self, character_offset: int) -> int:
        return bisect_right(self._boundaries, character_offset) - 1

    def _clamp_offset(self, offset: int) -> int:
        return min(max(offset, 0), self.tokens)


def _extract_keywords(query: str) -> list[str]:
    """Return the substrings that make a passage relevant to `query`: whole compounds, and the stems of words."""
    keywords: dict[str, None] = {}
    for word in split_words(query[:MAX_QUERY_CHARACTERS]):
        parts = split_word_parts(word)
        if len(parts) > 1:
            keywords[lowercase_preserving_offsets(word)] = None
        # The stem of "policies" is "polici", which "policy" does not contain.
        roots = (
            stem_word(part).removesuffix("i") if len(part) > 4 else part for part in parts if part not in STOP_WORDS
        )
        keywords.update((root, None) for root in roots if len(root.encode()) > 2 or root.isdigit())
    # If there are too many, prefer identifiers and long words, which are the most specific.
    return sorted(keywords, key=lambda keyword: (keyword.isalpha(), -len(keyword)))[:MAX_KEYWORDS]


def _merge_spans(spans: list[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _count_span_tokens(spans: list[_Span], gap_tokens: int) -> int:
    """Count the tokens in `spans`, and in the markers of all gaps but one."""
    return sum(end - start for start, end in spans) + gap_tokens * max(len(spans) - 2, 0)


def remove_truncated_lines(excerpt: str) -> str:
    """Return `excerpt` without its omission markers and the partial lines around them."""
    return _TRUNCATED_LINES.sub("", excerpt)


def build_evidence_log(items: Sequence[tuple[str, Evidence]], goal: str, max_tokens: int = LOG_TOKENS) -> str:
    """Format each heading and its result, in order, in at most `max_tokens`.

    Short results stay whole and the others get equal shares. If there are too many for `MIN_EXCERPT_TOKENS` each, the
    middle ones are replaced by a notice.
    """
    available_tokens = max_tokens
    while available_tokens > 0:
        log = _render_evidence_log(items, goal, available_tokens)
        excess = count_tokens(log) - max_tokens
        if excess <= 0:
            return log
        available_tokens -= excess
    return ""


def _render_evidence_log(items: Sequence[tuple[str, Evidence]], goal: str, available_tokens: int) -> str:
    headings: dict[int, str] = {}
    spare_tokens = available_tokens
    notice_tokens = count_tokens(_format_omission_notice(items)) + 2 if items else 0
    whole_texts = [evidence.get_whole_text(available_tokens) or evidence.text for _, evidence in items]
    sizes = list(map(count_tokens, whole_texts))
    # From both ends inwards, the latest first.
    order = sorted(range(len(items)), key=lambda index: min(index + 0.5, len(items) - 1 - index))
    for item_index in order:
        heading = truncate_tokens(items[item_index][0], HEADING_TOKENS) + "\n"
        heading_tokens = count_tokens(heading) + 1
        required_tokens = heading_tokens + min(sizes[item_index], MIN_EXCERPT_TOKENS)
        if required_tokens > spare_tokens - (0 if item_index == order[-1] else notice_tokens):
            available_tokens -= notice_tokens
            break
        headings[item_index] = heading
        spare_tokens -= required_tokens
        available_tokens -= heading_tokens
    entries = {}
    for rendered_count, item_index in enumerate(sorted(headings, key=sizes.__getitem__)):
        excerpt_tokens = min(sizes[item_index], available_tokens // (len(headings) - rendered_count))
        is_whole = excerpt_tokens == sizes[item_index]
        text = whole_texts[item_index] if is_whole else items[item_index][1].build_excerpt(excerpt_tokens, goal)
        entries[item_index] = headings[item_index] + text
        available_tokens -= excerpt_tokens
    if omitted_indexes := sorted(order[len(headings) :]):
        entries[omitted_indexes[0]] = _format_omission_notice([items[item_index] for item_index in omitted_indexes])
    return "\n\n".join(entries[item_index] for item_index in sorted(entries))


def _format_omission_notice(items: Sequence[tuple[str, Evidence]]) -> str:
    return f"[… {len(items)} results omitted for lack of room: evidence {items[0][1].id} to {items[-1][1].id} …]"
