"""Template filters and tags that format report figures. The CSV and the API return exact values."""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from django import template
from django.utils.safestring import SafeString

from analytics.reports.figures import Figure
from analytics.reports.tables import ReportRow

register = template.Library()

MISSING_VALUE = "–"


@register.filter
def dollars(amount: Decimal | None) -> str:
    """Format `amount` with 2 decimal places, or 4 or 6 below $1 so that a cheap call does not show as zero."""
    if amount is None:
        return MISSING_VALUE
    magnitude = abs(amount)
    decimal_places = 2 if magnitude >= 1 or not magnitude else 4 if magnitude >= Decimal("0.001") else 6
    return f"{'−' if amount < 0 else ''}${magnitude:,.{decimal_places}f}"


@register.filter
def percent(share: float | None) -> str:
    return MISSING_VALUE if share is None else f"{share:.1%}".replace("-", "−")


@register.filter
def count(number: int) -> str:
    return f"{number:,}"


@register.filter
def tokens(number: int) -> str:
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:,.2f}{suffix}"
    return count(number)


@register.filter
def duration(milliseconds: int | None) -> str:
    if milliseconds is None:
        return MISSING_VALUE
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:,.1f} s"


_FORMATTERS: dict[str, Callable[[Any], str]] = {
    formatter.__name__: formatter for formatter in (dollars, percent, count, tokens, duration)
}


def _render_cell(figure: Figure, value: Any) -> str:
    """Render a table cell. It contains only the figure's title and a number, so it needs no escaping."""
    sign_class = " kn-negative" if value and value < 0 else ""
    return f'<td data-label="{figure.title}" class="kn-number{sign_class}">{_FORMATTERS[figure.kind](value)}</td>'


@register.simple_tag
def row_cells(columns: Iterable[Figure], row: ReportRow) -> str:
    return SafeString("".join(_render_cell(figure, figure.compute(row.sums)) for figure in columns))


@register.simple_tag
def total_cells(columns: Iterable[Figure], totals: Mapping[str, Any]) -> str:
    """Render the cells of the totals row, leaving figures without a total blank."""
    return SafeString(
        "".join(_render_cell(figure, totals[figure.name]) if figure.has_total else "<td></td>" for figure in columns)
    )


@register.filter
def label(row: ReportRow, dimension: str) -> str:
    value = row.labels[dimension]
    return f"{value:%a} {value.day} {value:%b %Y}" if dimension == "day" else str(value)
