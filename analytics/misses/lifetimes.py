"""Chooses the cache lifetime for `cache_ttl: auto`, by pricing each call's actual pause under every choice."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from uuid import UUID

from agents import round_sql
from analytics.misses.forecast import forecast_cache_read, forecast_input_usage
from analytics.misses.prompts import CacheRules, PromptMetrics
from analytics.models import CacheLifetimeCosts, LlmCall
from common.sql import fetch_rows
from runtime.catalogue.pricing import LongCache, Rates
from runtime.policy import LongCacheChoices

# In order of how much of a prompt gets the long lifetime.
_CHOICES: tuple[LongCache, ...] = ("none", "prefix", "all")
# Each call reduces the weight of earlier ones by this factor, so the last few hundred calls decide.
_DECAY = 0.997
# A longer lifetime must save at least this share of the input cost, because the next pauses may differ.
_MIN_SAVING = 0.02
# Three recent pauses, after decay. Fewer do not show a pattern.
_MIN_PAUSE_COUNT = 2.2

type ChoiceCosts = dict[LongCache, float]


def estimate_choice_costs(
    prompt: PromptMetrics,
    previous: PromptMetrics | None,
    earlier: Sequence[PromptMetrics],
    rules: CacheRules,
    rates: Rates,
) -> ChoiceCosts:
    """Return the input cost of `prompt` if it and all earlier requests had used each choice."""
    costs, forecast = {}, None
    for choice in _CHOICES:
        assumed_rules = replace(rules, assumed_long_cache=choice)
        # A complete hit stays one under a longer lifetime.
        if forecast is None or forecast.cause:
            forecast = forecast_cache_read(prompt, previous, earlier, assumed_rules)
        costs[choice] = float(rates.compute_input_cost(forecast_input_usage(prompt, forecast, assumed_rules)))
    return costs


def record_choice_costs(costs_by_call: Iterable[tuple[LlmCall, ChoiceCosts]]) -> None:
    """Add the costs, oldest first, to their agents' sums and choose again. The caller must be in a transaction."""
    groups = defaultdict(list)
    for call, costs in costs_by_call:
        groups[call.agent_id, call.phase, call.model].append(costs)
    # Insert and lock in sorted order, so that two workers cannot deadlock.
    for (agent_id, phase, model), group in sorted(groups.items()):
        key = {"agent_id": agent_id, "phase": phase, "model": model}
        CacheLifetimeCosts.objects.bulk_create([CacheLifetimeCosts(**key)], ignore_conflicts=True)
        row = CacheLifetimeCosts.objects.select_for_update().get(**key)
        for costs in group:
            row.costs = {choice: row.costs.get(choice, 0) * _DECAY + cost for choice, cost in costs.items()}
            row.pause_count = row.pause_count * _DECAY + (min(costs.values()) < costs["none"])
        row.long_cache = _choose_long_cache(row.costs) if row.pause_count >= _MIN_PAUSE_COUNT else "none"
        row.save(update_fields=["costs", "pause_count", "long_cache"])


def _choose_long_cache(costs: ChoiceCosts) -> LongCache:
    return next(choice for choice in _CHOICES if costs[choice] * (1 - _MIN_SAVING) <= min(costs.values()))


def load_long_cache_choices(agent_id: UUID) -> LongCacheChoices:
    choices: LongCacheChoices = {}
    for phase, model, long_cache in fetch_rows(round_sql.select_long_cache_choices(agent_id)):
        choices.setdefault(phase, {})[model] = long_cache
    return choices
