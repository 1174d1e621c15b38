"""The most probable cost of an attempt whose usage no provider reported. A budget holds the upper bound instead."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from runtime.catalogue import Catalogue, Model
from runtime.catalogue.pricing import LongCache, Usage


@dataclass(frozen=True)
class UsageProfile:
    """What similar calls reported recently. The defaults apply when there were none."""

    # The provider's token count divided by that of the budgeting tokenizer.
    token_ratio: float = 1
    # About one tool call, or two sentences.
    output_tokens: int = 50
    # Whether a call with the same prefix was made within the lifetime of the provider's cache.
    is_prefix_cached: bool = False


def estimate_usage(model: Model, metrics: Mapping[str, Any], max_output_tokens: int, profile: UsageProfile) -> Usage:
    """Return the probable usage. `metrics` is the request's `cache_metrics`; only `input_tokens` is required."""
    input_tokens = round(metrics["input_tokens"] * profile.token_ratio)
    output_tokens = min(profile.output_tokens, max_output_tokens)
    mode = "full" if model.cache == "automatic" else metrics.get("mode", "off")
    sections = [*metrics.get("layers", ()), *filter(None, [metrics.get("tools")])]
    prefix_tokens = min(round(sum(section["tokens"] for section in sections) * profile.token_ratio), input_tokens)
    cacheable_tokens = {"full": input_tokens, "prefix_only": prefix_tokens, "off": 0}[mode]
    if model.cache == "none" or cacheable_tokens < model.cache_min_tokens:
        return Usage(input_tokens, output=output_tokens)
    history_tokens = round(metrics.get("history_tokens", 0) * profile.token_ratio)
    read_tokens = min(prefix_tokens + history_tokens, cacheable_tokens) if profile.is_prefix_cached else 0
    if read_tokens < model.cache_min_tokens:
        read_tokens = 0
    write_offset = cacheable_tokens if model.cache == "explicit" else 0
    usage = split_input_tokens(
        input_tokens, read_tokens, write_offset, prefix_tokens, metrics.get("long_cache", "none")
    )
    return replace(usage, output=output_tokens)


def split_input_tokens(
    input_tokens: int, read_tokens: int, write_offset: int, prefix_tokens: int, long_cache: LongCache
) -> Usage:
    """Return the usage of a prompt that is read up to `read_tokens`, and then written up to `write_offset`."""
    long_offset = min({"none": 0, "prefix": prefix_tokens, "all": write_offset}[long_cache], write_offset)
    written_tokens, long_tokens = max(write_offset - read_tokens, 0), max(long_offset - read_tokens, 0)
    return Usage(input_tokens - read_tokens - written_tokens, read_tokens, written_tokens - long_tokens, long_tokens)


def estimate_cost(model: Model, metrics: Mapping[str, Any], max_output_tokens: int, profile: UsageProfile) -> Decimal:
    usage = estimate_usage(model, metrics, max_output_tokens, profile)
    return model.get_rates(usage.input).compute_cost(usage)


def get_shared_cache_seconds(catalogue: Catalogue, model: Model, metrics: Mapping[str, Any]) -> int:
    """Return how long other tasks can read one task's cached prefix: 0 if the provider routes by conversation."""
    if catalogue.providers[model.provider].conversation_header:
        return 0
    return model.long_cache_seconds if model.long_cache_seconds and "long_cache" in metrics else model.cache_seconds


def get_default_profile(metrics: Mapping[str, Any]) -> UsageProfile:
    """Return the profile for a ledger that stores no calls. The prefix counts as cached only after the first round."""
    return UsageProfile(is_prefix_cached=bool(metrics.get("history_tokens")))
