"""Finds the earlier calls that a gateway call is compared with.

It has no task to link it to them, and one agent's calls may come from many apps and conversations, interleaved.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django.db.models import BigIntegerField, OuterRef, Subquery
from django.db.models.fields.json import KT
from django.db.models.functions import Cast

from analytics.misses.forecast import LOOKBACK_REQUESTS
from analytics.misses.prompts import PromptMetrics, load_prompts
from analytics.models import LlmCall
from analytics.models.ledger import CallStatus


class GatewayHistory:
    """The earlier prompts for `calls`, which are successful gateway calls of one agent and model."""

    def __init__(
        self, calls: Sequence[LlmCall], loaded_prompts: Mapping[int, PromptMetrics], neighbours: Iterable[PromptMetrics]
    ) -> None:
        rows = _query_related_ids(calls)
        related_ids = {call_id for _, *ids in rows for call_id in ids if call_id}
        prompts = {**loaded_prompts, **load_prompts(related_ids - loaded_prompts.keys())}
        self._previous_turns = {call_id: prompts.get(turn_id) for call_id, turn_id, _ in rows}
        self._last_prefix_uses = {call_id: prompts.get(prefix_id) for call_id, _, prefix_id in rows}
        self._neighbours_by_hash = defaultdict(list)
        for prompt in neighbours:
            if prompt.client:
                self._neighbours_by_hash[prompt.client.messages_hash].append(prompt)

    def find_previous(self, call_id: int, prompt: PromptMetrics) -> PromptMetrics | None:
        """Return the request whose history `prompt` continues.

        Two conversations can have the same `turn_key`, so a neighbour that matches more closely is preferred.
        """
        history_hash = prompt.client.history_hash if prompt.client else ""
        candidates = [self._previous_turns.get(call_id), *self._neighbours_by_hash.get(history_hash, ())]
        return max(
            (candidate for candidate in candidates if candidate and candidate.started_at < prompt.started_at),
            key=lambda other: (prompt.extends(other), other.hashes == prompt.hashes, other.started_at),
            default=None,
        )

    def add_last_prefix_use(self, call_id: int, earlier: list[PromptMetrics]) -> list[PromptMetrics]:
        """Return `earlier` with the last request that had the call's prefix, which a busier app may have displaced."""
        last_use = self._last_prefix_uses.get(call_id)
        if last_use and not (earlier and earlier[0].started_at <= last_use.started_at):
            return [last_use, *earlier[1 - LOOKBACK_REQUESTS :]]
        return earlier


def _query_related_ids(calls: Sequence[LlmCall]) -> list[Any]:
    """Return rows of three ids: a call, its conversation's previous call, and the last call with its prefix."""
    earlier = LlmCall.objects.filter(
        agent=OuterRef("agent"), status=CallStatus.SUCCEEDED, created_at__lt=OuterRef("created_at")
    ).order_by("-created_at")
    previous_turn = earlier.filter(turn_key=OuterRef("previous_turn_key"))
    same_prefix = earlier.filter(prefix_key=OuterRef("prefix_key"), model=OuterRef("model"))
    rows = LlmCall.objects.filter(pk__in=[call.pk for call in calls]).alias(
        previous_turn_key=Cast(KT("cache_metrics__client__previous_turn_key"), BigIntegerField())
    )
    return list(rows.values_list("pk", *(Subquery(found.values("pk")[:1]) for found in (previous_turn, same_prefix))))
