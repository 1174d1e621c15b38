"""Compares a call's cache reads with the forecast, and computes the cost of the difference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from analytics.misses.forecast import CacheForecast, build_too_short_forecast, forecast_cache_read
from analytics.misses.prompts import CacheRules, PromptMetrics
from analytics.models import LlmCall
from analytics.models.misses import MissCause
from runtime.catalogue.pricing import Usage

# Automatic caches match whole blocks, so a hit may be this many tokens below the forecast.
_BLOCK_TOKENS = 300
# Allowed shortfall as a fraction of the forecast, for a size that the provider reported and for an estimated one.
_REPORTED_TOLERANCE = 0.05
_ESTIMATED_TOLERANCE = 0.3
# These causes always lose cached tokens, so no tolerance applies.
_CERTAIN_CAUSES = (
    MissCause.INSTRUCTIONS_CHANGED,
    MissCause.BRAND_CHANGED,
    MissCause.REFERENCE_CHANGED,
    MissCause.COMPACTION,
)

_UNEXPLAINED = CacheForecast(0, MissCause.UNEXPLAINED, "The same tokens were sent within the cache's lifetime.")
_KEY_CHANGED = CacheForecast(
    0, MissCause.KEY_CHANGED, "The same tokens were last sent with another provider key, or before its rotation."
)


@dataclass(frozen=True)
class MissedRange:
    """The prompt's tokens from `start` up to `end`, which were not read from the cache."""

    start: int
    end: int
    forecast: CacheForecast


def find_missed_ranges(
    prompt: PromptMetrics, previous: PromptMetrics | None, earlier: Sequence[PromptMetrics], rules: CacheRules
) -> Iterator[MissedRange]:
    """Yield the ranges of `prompt` that missed the cache. Tokens sent for the first time are never a miss."""
    # Without a minimum, every gateway call with a one-line system prompt would have a miss.
    ranges = _compare_with_forecast(prompt, previous, earlier, rules)
    return (missed for missed in ranges if not prompt.client or missed.end - missed.start >= _BLOCK_TOKENS)


def _compare_with_forecast(
    prompt: PromptMetrics, previous: PromptMetrics | None, earlier: Sequence[PromptMetrics], rules: CacheRules
) -> Iterator[MissedRange]:
    expected = forecast_cache_read(prompt, previous, earlier, rules)
    repeated_end = min(
        expected.readable_tokens if expected.is_exact else prompt.prefix_tokens + prompt.history_tokens,
        prompt.input_tokens,
    )
    is_history_uncached = (
        prompt.history_tokens and rules.resolve_mode(prompt.mode) == "prefix_only" and repeated_end >= rules.min_tokens
    )
    cacheable_end = prompt.prefix_tokens if is_history_uncached else repeated_end
    position = prompt.cache_read_tokens
    if _is_below_expected(position, expected.readable_tokens, exact=expected.is_exact):
        if not _may_be_below_min_tokens(expected, earlier, rules):
            is_key_changed = _is_key_changed(prompt, previous if expected.is_exact else None, earlier)
            end = min(expected.readable_tokens, cacheable_end)
            yield MissedRange(position, end, _KEY_CHANGED if is_key_changed else _UNEXPLAINED)
            position = expected.readable_tokens
        elif not expected.cause:
            expected = build_too_short_forecast(rules)
    if expected.cause and position < cacheable_end:
        is_predicted = expected.cause in _CERTAIN_CAUSES or (
            expected.readable_tokens and position <= expected.readable_tokens + _BLOCK_TOKENS
        )
        if is_predicted or _is_below_expected(position, cacheable_end):
            yield MissedRange(position, cacheable_end, expected)
            position = cacheable_end
    if is_history_uncached and position < repeated_end:
        evidence = f"{prompt.mode_source} cached the prefix only, not the history."
        yield MissedRange(max(position, cacheable_end), repeated_end, CacheForecast(0, MissCause.CACHING_OFF, evidence))


def _is_key_changed(prompt: PromptMetrics, previous: PromptMetrics | None, earlier: Sequence[PromptMetrics]) -> bool:
    """Return whether `previous`, or else the last request with the same prefix, was sent with another credential."""
    source = previous or next((request for request in reversed(earlier) if request.hashes == prompt.hashes), None)
    return source is not None and source.credential not in ("", prompt.credential)


def _is_below_expected(read_tokens: int, expected_tokens: int, *, exact: bool = False) -> bool:
    tolerance = max(_BLOCK_TOKENS, expected_tokens * (_REPORTED_TOLERANCE if exact else _ESTIMATED_TOLERANCE))
    return expected_tokens - read_tokens > (tolerance if read_tokens else 0)


def _may_be_below_min_tokens(expected: CacheForecast, earlier: Sequence[PromptMetrics], rules: CacheRules) -> bool:
    """Return whether `expected.readable_tokens` is an estimate whose true value may be below `rules.min_tokens`.

    A cache hit of about that size in `earlier` rules this out.
    """
    if expected.is_exact or expected.readable_tokens * (1 - _ESTIMATED_TOLERANCE) >= rules.min_tokens:
        return False
    return not any(
        0 < request.cache_read_tokens <= expected.readable_tokens + _BLOCK_TOKENS and not request.history_tokens
        for request in earlier
    )


def compute_extra_cost(call: LlmCall, missed_range: MissedRange) -> Decimal:
    """Return the extra cost of the missed tokens at the rates of `call`. A prompt's tokens are ordered: reads,
    long-lived writes, other writes, uncached.
    """
    long_end = call.cache_read_tokens + call.cache_write_long_tokens
    write_end = call.cache_read_tokens + call.cache_write_tokens
    tokens = missed_range.end - missed_range.start
    long_written, written = (max(min(missed_range.end, end) - missed_range.start, 0) for end in (long_end, write_end))
    billed = Usage(fresh_input=tokens - written, cache_write=written - long_written, cache_write_long=long_written)
    return max(
        call.rates.compute_input_cost(billed) - call.rates.compute_input_cost(Usage(cache_read=tokens)), Decimal(0)
    )
