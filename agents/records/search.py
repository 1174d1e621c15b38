"""Ranked search over a tenant's records.

Indexing a large collection takes seconds, so each process keeps its index in segments, and a search adds one for the
records written since. Small segments are merged into larger ones, which keeps them few.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache
from django.db.models import Q, QuerySet, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Exact
lazy import numpy as np
lazy from numpy.typing import NDArray

from agents.models.records import Record, RecordClock
from common.database import release_connection, release_connection_on_exit
from runtime.search.embeddings import Embedder
from runtime.search.ranking import (
    MAX_EMBEDDED_CORPUS_SIZE,
    MAX_EMBEDDED_MATCHES,
    TermIndex,
    compute_bm25_scores,
    rank_texts,
    sort_matches,
)
from runtime.search.tokenizer import MAX_QUERY_CHARACTERS, extract_query_terms

MAX_CACHED_RECORDS = 1_000_000
ALL_RECORDS = (Q(),)
_BATCH_SIZE = 5_000

# As aliases, because a dataclass evaluates its annotations, which would load numpy at start-up.
type _Ids = NDArray[np.int64]
type _Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class _IndexSegment:
    """An index of the records written after the previous segment's `revision`, up to its own."""

    revision: int
    ids: _Ids
    terms: TermIndex
    # False for a record that a later segment also indexes, or that is known to be deleted or archived.
    is_current: _Mask


_SegmentedIndex = tuple[_IndexSegment, ...]

# The size has a constant term because an empty index also uses memory, and a cap so that any index fits in the cache.
_indexes: LRUCache[_RecordCollection, _SegmentedIndex] = LRUCache(
    MAX_CACHED_RECORDS,
    getsizeof=lambda index: min(sum(len(segment.ids) for segment in index) + 100, MAX_CACHED_RECORDS),
)
_indexes_lock = threading.Lock()
_indexing_locks: WeakValueDictionary[_RecordCollection, threading.Lock] = WeakValueDictionary()


def search_records[R: Record](
    model: type[R],
    tenant_id: Any,
    query: str,
    limit: int = 10,
    embedder: Embedder | None = None,
    partitions: Sequence[Q] = ALL_RECORDS,
) -> list[R]:
    """Return the tenant's unarchived records that match `query`, best first, or the newest if `query` is blank.

    `partitions` are disjoint filters, and only their records are searched. Each has its own cached index, so records
    outside them affect neither the scores nor which matches fit in `limit`.
    """
    collections = [_RecordCollection(model, str(tenant_id), partition) for partition in partitions]
    combined_collection = _RecordCollection(model, str(tenant_id), reduce(or_, partitions))
    query = query.strip()[:MAX_QUERY_CHARACTERS]
    if not query:
        return list(combined_collection.unarchived_rows.order_by("-id")[:limit])
    ranked_ids = combined_collection.rank_records(
        query, limit, embedder if model.uses_semantic_search else None, collections
    )
    ids = list(dict.fromkeys([*combined_collection.find_exact_matches(query, limit), *ranked_ids]))[:limit]
    records_by_id = combined_collection.unarchived_rows.in_bulk(ids)
    return [records_by_id[pk] for pk in ids if pk in records_by_id]


def _flatten_to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = list(chain.from_iterable(value.items()))
    if isinstance(value, list):
        return "\n".join(filter(None, map(_flatten_to_text, value)))
    return "" if value is None else str(value)


@dataclass(frozen=True)
class _RecordCollection:
    model: type[Record]
    tenant_id: str
    condition: Q

    @property
    def rows(self) -> QuerySet[Any]:
        return self.model._default_manager.filter(self.condition, tenant=self.tenant_id)

    @property
    def unarchived_rows(self) -> QuerySet[Any]:
        return self.rows.filter(archived=False)

    def find_exact_matches(self, query: str, limit: int) -> Iterator[int]:
        for field in self.model.key_fields:
            yield from self.unarchived_rows.filter(Exact(Lower(field), Lower(Value(query)))).values_list(
                "id", flat=True
            )[:limit]

    def rank_records(
        self, query: str, limit: int, embedder: Embedder | None, partitions: Sequence[_RecordCollection]
    ) -> list[int]:
        index = [segment for partition in partitions for segment in partition.get_index()]
        ids, is_current = (
            np.concatenate([segment.ids for segment in index]),
            np.concatenate([segment.is_current for segment in index]),
        )
        scores = compute_bm25_scores(extract_query_terms(query), *(segment.terms for segment in index)) * is_current
        max_candidates = max(2 * limit, MAX_EMBEDDED_MATCHES if embedder else 0)
        matches = sort_matches(scores)
        candidates = (
            is_current.nonzero()[0]
            if embedder and is_current.sum() <= MAX_EMBEDDED_CORPUS_SIZE
            else matches[:max_candidates]
        )
        texts = dict(self._iterate_texts(self.unarchived_rows.filter(id__in=ids[candidates].tolist())))
        if len(texts) < limit and len(matches) > len(candidates):
            # Too many candidates were deleted or archived to fill `limit`. Drop them from the index and rank again.
            for partition in partitions:
                partition.drop_removed_records()
            return self.rank_records(query, limit, embedder, partitions)
        existing_candidates = candidates[np.isin(ids[candidates], list(texts))]
        record_ids: list[int] = ids[existing_candidates].tolist()
        return [
            record_ids[position]
            for position in rank_texts(
                query, [texts[pk] for pk in record_ids], scores[existing_candidates], limit, embedder
            )
        ]

    def get_index(self) -> _SegmentedIndex:
        if (index := self._get_cached_index()) and index[-1].revision == self._read_revision():
            return index
        with self._get_indexing_lock():
            # The revision is read before the records, so a write that commits in between counts as unindexed.
            revision, index = self._read_revision(), self._get_cached_index()
            if index and index[-1].revision == revision:
                return index
            if index and index[-1].revision > revision:
                # The index contains writes that were rolled back.
                index = ()
            while index and 2 * self._filter_unindexed_rows(index).count() >= len(index[-1].ids):
                index = index[:-1]
            return self._cache_index(self._append_segment(index, revision))

    def _append_segment(self, index: _SegmentedIndex, revision: int) -> _SegmentedIndex:
        ids: list[int] = []

        def iterate_texts() -> Iterator[str]:
            for pk, text in self._iterate_texts(self._filter_unindexed_rows(index) if index else self.unarchived_rows):
                ids.append(pk)
                yield text

        terms = TermIndex(iterate_texts())
        previous_segments = (
            replace(segment, is_current=segment.is_current & ~np.isin(segment.ids, ids)) for segment in index
        )
        return *previous_segments, _IndexSegment(revision, np.array(ids, np.int64), terms, np.ones(len(ids), np.bool_))

    def drop_removed_records(self) -> None:
        """Mark deleted and archived records as not current.

        A deletion does not advance the revision. An unarchived record gets a new revision, and so is indexed again.
        """
        with self._get_indexing_lock():
            unarchived_ids = np.array(self.unarchived_rows.values_list("id", flat=True), np.int64)
            self._cache_index(
                tuple(
                    replace(segment, is_current=segment.is_current & np.isin(segment.ids, unarchived_ids))
                    for segment in self._get_cached_index()
                )
            )

    def _read_revision(self) -> int:
        return RecordClock.get_revision(self.tenant_id, self.model.kind)

    def _filter_unindexed_rows(self, index: _SegmentedIndex) -> QuerySet[Any]:
        return self.rows.filter(revision__gt=index[-1].revision)

    def _get_indexing_lock(self) -> threading.Lock:
        """Return the lock that lets one thread at a time index this collection.

        Its holder needs a pooled connection for each batch, so a thread must not wait for it while holding one.
        """
        release_connection()
        with _indexes_lock:
            return _indexing_locks.setdefault(self, threading.Lock())

    def _get_cached_index(self) -> _SegmentedIndex:
        with _indexes_lock:
            return _indexes.get(self, ())

    def _cache_index(self, index: _SegmentedIndex) -> _SegmentedIndex:
        with _indexes_lock:
            _indexes[self] = index
        return index

    def _iterate_texts(self, rows: QuerySet[Any]) -> Iterator[tuple[int, str]]:
        """Yield the id and searchable text of each row, in id order and with one batch in memory."""
        columns = rows.order_by("id").values_list("id", "name", "description", *self.model.searched_fields)
        batch = _read_batch(columns)
        while batch:
            # The name is repeated, because a match in it should outweigh one in the other fields.
            yield from ((pk, _flatten_to_text([name, name, *other_values])) for pk, name, *other_values in batch)
            batch = _read_batch(columns.filter(id__gt=batch[-1][0])) if len(batch) == _BATCH_SIZE else []


@release_connection_on_exit()
def _read_batch(rows: QuerySet[Any, Any]) -> list[Any]:
    return list(rows[:_BATCH_SIZE])
