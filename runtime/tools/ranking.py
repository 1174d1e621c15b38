"""Ranks tools by their relevance to a goal or a search query."""

import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from cachetools import LRUCache, cached

from runtime.search.embeddings import Embedder
from runtime.search.ranking import TermIndex, compute_bm25_scores, rank_texts
from runtime.search.tokenizer import (
    MAX_QUERY_CHARACTERS,
    extract_query_terms,
    iter_ngrams,
    split_word_parts,
    split_words,
)
from runtime.tools.base import Tool

SELECTED_TOOL_COUNT = 24
# Both weights come from the tuning half of benchmarks/tool_ranking.py.
FRAGMENT_WEIGHT = 0.1
EMBEDDING_WEIGHT = 1.5
# What a tool that every task uses gains, as a fraction of the best text score. A search says more about what is needed
# than a goal does, so there past use only decides between similar matches.
GOAL_USE_WEIGHT, SEARCH_USE_WEIGHT = 0.4, 0.1
MAX_INDEXED_CHARACTERS = 4_000
MAX_SCHEMA_TEXTS = 500
MAX_CACHED_TOOLS = 25_000

# Matches nearly every tool name. Any other name is recognised when whitespace delimits it.
_NAME = re.compile(r"\w+(?:[.-]+\w+)*", re.ASCII)
_PUNCTUATION = "\"'`.,;:!?()[]"


class _ToolTextIndex:
    """A search index. It holds no `Tool`, whose `run` may reference a task's connections and secrets."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.summaries = [_build_summary(tool) for tool in tools]
        self._fragments = TermIndex(self.summaries, iter_ngrams)
        self._terms = TermIndex(map(_build_full_text, tools))

    def rank(
        self, query: str, limit: int, embedder: Embedder | None, boosts: dict[int, float], may_add: bool
    ) -> list[int]:
        """Rank by text and by `boosts`. Unless `may_add`, a boost applies only to a tool that matches `query`."""
        query = query[:MAX_QUERY_CHARACTERS]
        scores = compute_bm25_scores(extract_query_terms(query), self._terms) + FRAGMENT_WEIGHT * compute_bm25_scores(
            iter_ngrams(query), self._fragments
        )
        best_score = float(scores.max(initial=0)) or 1
        for index, boost in boosts.items():
            if may_add or scores[index]:
                scores[index] += boost * best_score
        return rank_texts(query, self.summaries, scores, limit, embedder, EMBEDDING_WEIGHT)


class ToolIndex:
    """Ranks tools by name, description and parameters, and by `use_shares`, the share of past tasks that used each.

    Ties are broken by name, regardless of input order.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        build_index: Callable[[Sequence[Tool]], _ToolTextIndex] = _ToolTextIndex,
        use_shares: Mapping[str, float] | None = None,
    ) -> None:
        self._tools = sorted(tools, key=lambda tool: tool.name)
        self._text_index = build_index(self._tools)
        self._use_shares = use_shares or {}

    def search(self, query: str, limit: int, embedder: Embedder | None = None) -> list[Tool]:
        """Return up to `limit` best matches. A tool whose name equals `query` comes first."""
        name = query.strip()
        named = [tool for tool in self._tools if name in tool.names]
        return _concatenate_unique(named, self._rank_tools(query, limit, embedder, is_goal=False))[: max(limit, 0)]

    def select_for_goal(
        self, goal: str, count: int = SELECTED_TOOL_COUNT, embedder: Embedder | None = None
    ) -> list[Tool]:
        """Return the best `count` tools, padded in name order, followed by any others that `goal` names."""
        best = _concatenate_unique(self._rank_tools(goal, count, embedder, is_goal=True), self._tools[:count])[:count]
        return _concatenate_unique(best, self.find_mentioned_tools(goal))

    def find_mentioned_tools(self, goal: str) -> list[Tool]:
        mentioned = {*_NAME.findall(goal), *(word.strip(_PUNCTUATION) for word in goal.split())}
        return [tool for tool in self._tools if not mentioned.isdisjoint(tool.names)]

    def _rank_tools(self, query: str, limit: int, embedder: Embedder | None, *, is_goal: bool) -> list[Tool]:
        weight = GOAL_USE_WEIGHT if is_goal else SEARCH_USE_WEIGHT
        boosts = {
            index: weight * math.sqrt(self._use_shares[tool.name])
            for index, tool in enumerate(self._tools)
            if tool.name in self._use_shares
        }
        return [self._tools[index] for index in self._text_index.rank(query, limit, embedder, boosts, is_goal)]


def get_tool_index(tenant_id: str, tools: Sequence[Tool], use_shares: Mapping[str, float] | None = None) -> ToolIndex:
    """Return an index of `tools`. It is cached by tenant and rebuilt only when a definition changes."""
    return ToolIndex(tools, partial(_get_cached_text_index, tenant_id), use_shares)


def _build_cache_key(tenant_id: str, tools: Sequence[Tool]) -> tuple[str, int]:
    return tenant_id, hash(tuple(tool.fingerprint for tool in tools))


@cached(
    LRUCache(MAX_CACHED_TOOLS, getsizeof=lambda index: max(len(index.summaries), 100)),
    key=_build_cache_key,
    condition=threading.Condition(),
)
def _get_cached_text_index(tenant_id: str, tools: Sequence[Tool]) -> _ToolTextIndex:
    return _ToolTextIndex(tools)


def _concatenate_unique(first: list[Tool], second: list[Tool]) -> list[Tool]:
    return list(dict.fromkeys(chain(first, second)))


def _build_summary(tool: Tool) -> str:
    name = " ".join(part for word in split_words(tool.name) for part in split_word_parts(word))
    return f"{name}: {tool.description}"[:MAX_INDEXED_CHARACTERS]


def _build_full_text(tool: Tool) -> str:
    parameters = " ".join(islice(_iterate_schema_texts(tool.parameters), MAX_SCHEMA_TEXTS))
    return f"{tool.name} {tool.description[:MAX_INDEXED_CHARACTERS]} {parameters[:MAX_INDEXED_CHARACTERS]}"


def _iterate_schema_texts(schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield the parameter names, descriptions and enum values of `schema`, outermost first."""
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, list):
            nodes.extend(node)
        elif isinstance(node, Mapping):
            for key, value in node.items():
                if key == "description" and isinstance(value, str):
                    yield value
                elif key == "enum" and isinstance(value, list):
                    yield from (choice for choice in value if isinstance(choice, str))
                elif key == "properties" and isinstance(value, Mapping):
                    yield from value
                    nodes.extend(value.values())
                else:
                    nodes.append(value)
