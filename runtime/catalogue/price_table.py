"""Looks up a model in the price table that the `genai-prices` package bundles. It makes no request."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

lazy import genai_prices

from runtime.catalogue import Prices, Provider
from runtime.catalogue.schema import LongContext

_TABLE_KEYS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_long": "cache_write_1h_mtok",
}


def look_up_model_fields(provider: Provider, name: str) -> dict[str, Any]:
    """Return the table's `Model` fields for `name` at `provider.base_url`, or {} if it has no usable prices."""
    if not provider.base_url:
        return {}
    try:
        entry = genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=provider.base_url).model
        # Some providers have off-peak prices, and a reservation needs the highest.
        now = datetime.now(UTC)
        hourly_prices = (entry.get_prices(now.replace(hour=hour)) for hour in range(24))
        price = max(hourly_prices, key=lambda price: _get_base_rate(getattr(price, "input_mtok", None)) or 0)
        rates = {field: getattr(price, key, None) for field, key in _TABLE_KEYS.items()}
        fields = {
            "usd_per_million_tokens": Prices.model_validate({field: _get_base_rate(rates[field]) for field in rates}),
            "long_context": _build_long_context(rates["input"], rates["output"]),
        }
    except LookupError, ValueError, ArithmeticError:
        return {}
    return fields | ({"context_tokens": entry.context_window} if entry.context_window else {})


def _get_base_rate(rate: Any) -> Decimal | None:
    """`rate` is a number, a tiered price or None."""
    return None if rate is None else Decimal(getattr(rate, "base", rate))


def _build_long_context(input_rate: Any, output_rate: Any) -> LongContext | None:
    """Build the long-context pricing. If there are several tiers, the highest rate applies from the first threshold."""
    tiers_by_rate = [getattr(rate, "tiers", []) for rate in (input_rate, output_rate)]
    if not any(tiers_by_rate):
        return None
    input_multiplier, output_multiplier = (
        max((tier.price / rate.base for tier in tiers), default=Decimal(1))
        for rate, tiers in zip((input_rate, output_rate), tiers_by_rate, strict=True)
    )
    return LongContext(
        from_input_tokens=min(tier.start for tiers in tiers_by_rate for tier in tiers) + 1,
        input_multiplier=input_multiplier,
        output_multiplier=output_multiplier,
    )
