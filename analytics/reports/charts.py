"""Builds the JSON data for the charts that static/kernova/reports.js draws."""

import json
from datetime import date
from typing import Any

from analytics.reports.figures import USAGE_FIGURES, compute_figures
from analytics.reports.queries import Sums, merge_sums
from analytics.reports.selection import CallSelection
from analytics.reports.tables import EFFICIENCY_TOTALS, Timeline

_MIN_DAYS = 7
_MAX_MODELS = 6


def _list_chart_days(selection: CallSelection, timeline: Timeline) -> list[date]:
    """Return the days to plot. Omit those before the first call, so that a few days of data fill the chart."""
    first_day = min((day for day, _ in timeline.sums_by_day_and_model), default=selection.start)
    return selection.days[-max((selection.end - first_day).days + 1, _MIN_DAYS) :]


def _serialize_chart(labels: list[Any], series: list[dict[str, Any]], unit: str, **layout: bool) -> str:
    names = [f"{label.day} {label:%b}" if isinstance(label, date) else label for label in labels]
    return json.dumps({"labels": names, "series": series, "unit": unit, **layout}, default=float)


def _build_daily_chart(selection: CallSelection, timeline: Timeline, unit: str, *series: tuple[str, str, str]) -> str:
    days, sums = _list_chart_days(selection, timeline), timeline.group_by("day")
    plotted_figures = [figure for figure in EFFICIENCY_TOTALS if any(figure.name == name for name, *_ in series)]
    daily_values = [compute_figures(plotted_figures, sums.get(day, Sums())) for day in days]
    plotted_series = [
        {"name": title, "tone": tone, "values": [day_values[name] for day_values in daily_values]}
        for name, title, tone in series
    ]
    return _serialize_chart(days, plotted_series, unit)


def build_input_spend_chart(selection: CallSelection, timeline: Timeline) -> str:
    series = ("uncached_input_cost_usd", "Without caching", "quiet"), ("input_cost_usd", "Input spend", "accent")
    return _build_daily_chart(selection, timeline, "usd", *series)


def build_hit_rate_chart(selection: CallSelection, timeline: Timeline) -> str:
    return _build_daily_chart(selection, timeline, "percent", ("hit_rate", "Hit rate", "accent"))


def build_saving_chart(timeline: Timeline) -> str:
    """Return a chart of the net saving of the models with the highest input spend."""
    measured = {model: sums for model, sums in timeline.group_by("model").items() if sums["measured"]}
    models = sorted(measured, key=lambda model: (-measured[model]["input_cost"], model))[:_MAX_MODELS]
    savings = [compute_figures(EFFICIENCY_TOTALS, measured[model])["net_saving_usd"] for model in models]
    return _serialize_chart(models, [{"name": "Net saving", "values": savings}], "usd", horizontal=True)


def build_spend_chart(selection: CallSelection, timeline: Timeline) -> str:
    """Return a chart of daily spend, stacked by model. Models beyond `_MAX_MODELS` are merged into "Others"."""
    days, sums_by_model = _list_chart_days(selection, timeline), timeline.group_by("model")
    ranked = sorted(sums_by_model, key=lambda model: (-sums_by_model[model]["cost"], model))
    stacks = {model: [model] for model in ranked[:_MAX_MODELS]}
    if remaining_models := ranked[_MAX_MODELS:]:
        stacks["Others"] = remaining_models

    def get_spend(day: date, models: list[str]) -> Any:
        sums = merge_sums(timeline.sums_by_day_and_model.get((day, model), Sums()) for model in models)
        return USAGE_FIGURES[0].compute(sums)

    series = [{"name": name, "values": [get_spend(day, models) for day in days]} for name, models in stacks.items()]
    return _serialize_chart(days, series, "usd", stacked=True)
