from decimal import Decimal

from django import template

from runtime.catalogue import Model
from runtime.catalogue.pricing import format_usd

register = template.Library()


@register.filter
def price(model: Model, kind: str) -> str:
    """Format the `kind` rate of `model` unrounded, with at least two decimal places. A tilde marks an estimate."""
    rate: Decimal = getattr(model.get_rates(), kind)
    formatted = f"{rate:.2f}" if rate == round(rate, 2) else format_usd(rate)
    return f"{'~' if model.estimated_prices else ''}${formatted}"
