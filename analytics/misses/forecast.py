"""Predicts from earlier requests how much of a prompt is in the provider's cache, and why the rest is not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from django.utils.timesince import timesince

from analytics.misses.prompts import CacheRules, PromptMetrics
from analytics.models.misses import MissCause
from runtime.billing.cost_estimates import split_input_tokens
from runtime.catalogue.pricing import Usage

# The number of earlier requests of the same agent, model and phase that are examined.
LOOKBACK_REQUESTS = 100
# Two prefixes of a gateway's clients that differ in size by less than this share are taken for one app's.
_SAME_APP_SIZE_TOLERANCE = 0.02

# In the order of `PromptMetrics.hashes`.
_PREFIX_PARTS = (
    (MissCause.TOOLS_CHANGED, "The tool set"),
    (MissCause.INSTRUCTIONS_CHANGED, "Layer 1 (instructions)"),
    (MissCause.BRAND_CHANGED, "Layer 2 (brand guidance)"),
    (MissCause.REFERENCE_CHANGED, "Layer 3 (playbooks, strategies and products)"),
    (MissCause.TOOLS_CHANGED, "The list of much-used tools"),
)
_CLIENT_PREFIX_PARTS = (
    (MissCause.CLIENT_TOOLS_CHANGED, "The client's tool set"),
    (MissCause.CLIENT_PROMPT_CHANGED, "The client's system prompt"),
)


@dataclass(frozen=True)
class CacheForecast:
    readable_tokens: int = 0
    # Why the remaining cacheable tokens are not in the cache. None if all of them should be.
    cause: MissCause | None = None
    evidence: str = ""
    # The earlier request that the prompt differs from, if an audited edit may be the reason.
    differs_from: PromptMetrics | None = None
    # Whether `readable_tokens` is a count that the provider reported.
    is_exact: bool = False


def forecast_cache_read(
    prompt: PromptMetrics, previous: PromptMetrics | None, earlier: Sequence[PromptMetrics], rules: CacheRules
) -> CacheForecast:
    """Predict the cache read of `prompt`.

    `previous` is the request whose history it extends. `earlier` lists requests to the same model, oldest first.
    """
    mode = rules.resolve_mode(prompt.mode)
    history_miss = None
    if prompt.history_tokens and mode == "full":
        history_miss = _diagnose_history_miss(prompt, previous, rules)
        if previous and not history_miss:
            return (
                CacheForecast(previous.input_tokens, is_exact=True)
                if previous.input_tokens >= rules.min_tokens
                else build_too_short_forecast(rules)
            )
    if prompt.prefix_tokens + (0 if mode == "prefix_only" else prompt.history_tokens) < rules.min_tokens:
        return build_too_short_forecast(rules)
    if mode == "off":
        return CacheForecast(0, MissCause.CACHING_OFF, f"{prompt.mode_source} had the prompt cache off.")
    recent = earlier[-LOOKBACK_REQUESTS:]
    prefix = _forecast_prefix_read(prompt, _filter_same_app(prompt, recent) if prompt.client else recent, rules)
    return replace(history_miss, readable_tokens=prefix.readable_tokens) if history_miss else prefix


def forecast_input_usage(prompt: PromptMetrics, forecast: CacheForecast, rules: CacheRules) -> Usage:
    """Return the input tokens of `prompt` by rate, if the cache holds what `forecast` predicts."""
    cacheable_tokens = {"full": prompt.input_tokens, "prefix_only": prompt.prefix_tokens, "off": 0}[
        rules.resolve_mode(prompt.mode)
    ]
    read_tokens = min(forecast.readable_tokens, prompt.input_tokens)
    write_end = cacheable_tokens if cacheable_tokens >= rules.min_tokens else 0
    return split_input_tokens(
        prompt.input_tokens, read_tokens, write_end, prompt.prefix_tokens, rules.get_long_cache(prompt)
    )


def build_too_short_forecast(rules: CacheRules) -> CacheForecast:
    return CacheForecast(0, MissCause.TOO_SHORT, f"This model caches nothing shorter than {rules.min_tokens:,} tokens.")


def _diagnose_history_miss(
    prompt: PromptMetrics, previous: PromptMetrics | None, rules: CacheRules
) -> CacheForecast | None:
    if previous and previous.model != prompt.model:
        moved = prompt.is_fallback or previous.is_fallback or (prompt.task_id and previous.task_id == prompt.task_id)
        cause = MissCause.FALLBACK if moved else MissCause.FIRST_USE
        return CacheForecast(0, cause, f"The request before it went to {previous.model}, which has a cache of its own.")
    if not previous or rules.resolve_mode(previous.mode) != "full" or not _is_same_server(prompt, previous, rules):
        return CacheForecast(0, MissCause.FIRST_USE, "No earlier request had put this history in the cache.")
    if prompt.started_at - previous.started_at > (lifetime := rules.get_history_lifetime(previous)):
        return _build_expired_forecast(prompt, previous, lifetime)
    if prompt.hashes != previous.hashes:
        return _build_changed_forecast(prompt, previous, rules)
    if prompt.client and previous.client and not prompt.extends(previous):
        dropped_count = previous.client.message_count - prompt.client.history_count
        change = f"dropped {dropped_count:,} of" if dropped_count > 0 else "edited"
        evidence = f"The client {change} the messages of its previous request, which loses all that follows."
        return CacheForecast(0, MissCause.CLIENT_HISTORY_CHANGED, evidence)
    if prompt.rewritten:
        return CacheForecast(0, MissCause.COMPACTION, "The history was condensed to fit the context budget.")
    return None


def _filter_same_app(prompt: PromptMetrics, earlier: Sequence[PromptMetrics]) -> list[PromptMetrics]:
    """Return the requests with the prefix of `prompt` or, if there are none, with what may be a version of it."""
    same_prefix = [request for request in earlier if request.hashes == prompt.hashes]
    return same_prefix or [request for request in earlier if _has_similar_prefix(prompt, request)]


def _has_similar_prefix(prompt: PromptMetrics, other: PromptMetrics) -> bool:
    """Return whether two gateway calls have the same tools, the same first layer, or nearly the same prefix size."""
    if not (prompt.client and other.client):
        return False
    tools_end, first_layer_end = prompt.end_offsets[:2]
    size_difference = abs(prompt.client.prefix_tokens - other.client.prefix_tokens)
    return (
        (tools_end > 0 and prompt.hashes[0] == other.hashes[0])
        or (first_layer_end > tools_end and prompt.hashes[1] == other.hashes[1])
        or size_difference < prompt.client.prefix_tokens * _SAME_APP_SIZE_TOLERANCE
    )


def _forecast_prefix_read(prompt: PromptMetrics, earlier: Sequence[PromptMetrics], rules: CacheRules) -> CacheForecast:
    newest = closest = None
    for request in reversed(earlier):
        # A request that was still in flight may not have written anything yet.
        if (
            request.ended_at > prompt.started_at
            or rules.resolve_mode(request.mode) == "off"
            or not _is_same_server(prompt, request, rules)
        ):
            continue
        newest = newest or request
        if (idle_time := prompt.started_at - request.started_at) > rules.long_lifetime:
            break
        if idle_time > rules.get_prefix_lifetime(request):
            continue
        if request.hashes == prompt.hashes:
            return (
                CacheForecast(prompt.prefix_tokens)
                if prompt.prefix_tokens >= rules.min_tokens
                else build_too_short_forecast(rules)
            )
        if not closest or prompt.count_shared_parts(request) > prompt.count_shared_parts(closest):
            closest = request
    if closest:
        return _build_changed_forecast(prompt, closest, rules)
    if prompt.is_fallback:
        return CacheForecast(
            0, MissCause.FALLBACK, "A model ahead of it in the chain had failed, and this one was cold."
        )
    if newest:
        return _build_expired_forecast(prompt, newest, rules.get_prefix_lifetime(newest))
    if rules.per_thread:
        return CacheForecast(
            0, MissCause.FIRST_USE, "This provider's cache follows a conversation, and this one was new."
        )
    return CacheForecast(
        0, MissCause.FIRST_USE, "No finished request of this agent had cached the prefix on this model."
    )


def _is_same_server(prompt: PromptMetrics, earlier_prompt: PromptMetrics, rules: CacheRules) -> bool:
    return not rules.per_thread or prompt.thread_id == earlier_prompt.thread_id


def _build_expired_forecast(prompt: PromptMetrics, cached_prompt: PromptMetrics, lifetime: timedelta) -> CacheForecast:
    idle, minutes = timesince(cached_prompt.started_at, prompt.started_at), lifetime / timedelta(minutes=1)
    return CacheForecast(0, MissCause.EXPIRED, f"Last used {idle} earlier. It was cached for {minutes:g} min.")


def _build_changed_forecast(prompt: PromptMetrics, cached_prompt: PromptMetrics, rules: CacheRules) -> CacheForecast:
    shared_count = prompt.count_shared_parts(cached_prompt)
    if prompt.client:
        cause, part = _CLIENT_PREFIX_PARTS[min(shared_count, 1)]
    else:
        cause, part = _PREFIX_PARTS[-1 if prompt.base_hashes == cached_prompt.base_hashes else shared_count]
    # The first cache boundary follows the first layer, not the tools.
    reusable_tokens = prompt.end_offsets[shared_count - 1] if shared_count > 1 else 0
    return CacheForecast(
        reusable_tokens if reusable_tokens >= rules.min_tokens else 0,
        cause,
        f"{part} differs from the cached one, which loses all that follows it.",
        None if prompt.client else cached_prompt,
    )
