"""Filter forms of the Cache Efficiency and Usage reports, with the sorting and grouping that each allows."""

from collections.abc import Sequence
from dataclasses import replace

from django import forms
from django.core.exceptions import ValidationError

from analytics.reports.figures import USAGE_FIGURES, Figure
from analytics.reports.filters import ReportFilters, quote_value
from analytics.reports.selection import CallSelection
from analytics.reports.tables import (
    ALL_ROWS,
    EFFICIENCY_DIMENSIONS,
    EFFICIENCY_FIGURES,
    USAGE_DIMENSIONS,
    USER_USAGE_DIMENSIONS,
    Report,
    build_efficiency_report,
    build_usage_report,
    resolve_usage_dimensions,
)


def _validate_choice(value: str, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise ValidationError(f"{quote_value(value)} is not one of {', '.join(allowed)}.")
    return value


def _validate_sort(sort: str, dimensions: Sequence[str], figures: Sequence[Figure]) -> str:
    if sort:
        _validate_choice(sort.removeprefix("-"), [*dimensions, *(figure.name for figure in figures)])
    return sort


class EfficiencyFilters(ReportFilters):
    def clean_sort(self) -> str:
        return _validate_sort(self.cleaned_data["sort"], EFFICIENCY_DIMENSIONS, EFFICIENCY_FIGURES)

    def build_report(self, sort: str, window: slice = ALL_ROWS) -> Report:
        return build_efficiency_report(self.selection, sort, window)


class UsageFilters(ReportFilters):
    group_by = forms.CharField(required=False)
    field_order = ["group_by"]

    dimensions: Sequence[str] = USAGE_DIMENSIONS
    default_grouping: Sequence[str] = USAGE_DIMENSIONS

    def clean_group_by(self) -> list[str]:
        raw_value = self.cleaned_data["group_by"]
        names = (
            {_validate_choice(name.strip(), self.dimensions) for name in raw_value.split(",")} if raw_value else None
        )
        return [name for name in self.dimensions if name in (names or self.default_grouping)]

    def clean_sort(self) -> str:
        dimensions = resolve_usage_dimensions(self.cleaned_data.get("group_by", self.dimensions))
        return _validate_sort(self.cleaned_data["sort"], dimensions, USAGE_FIGURES)

    def build_report(self, sort: str, window: slice = ALL_ROWS) -> Report:
        return build_usage_report(self.selection, self.cleaned_data["group_by"], sort, window)


class UserUsageFilters(UsageFilters):
    user = forms.CharField(required=False, strip=False)

    dimensions = USER_USAGE_DIMENSIONS

    @property
    def selection(self) -> CallSelection:
        return replace(super().selection, user=self.cleaned_data["user"] or None)
