"""The Cache Efficiency console and the Usage page."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TextIO, cast

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.http import content_disposition_header, urlencode

from analytics.admin.base import PAGE_SIZE, FilteredAdmin
from analytics.models.rollups import CacheEfficiency, Usage
from analytics.reports import charts
from analytics.reports.caps import list_cap_usage
from analytics.reports.export import write_csv
from analytics.reports.figures import EFFICIENCY_COLUMNS, USAGE_FIGURES, Figure
from analytics.reports.forms import EfficiencyFilters, UsageFilters
from analytics.reports.selection import CallSelection
from analytics.reports.tables import DIMENSIONS, Report, ReportRow

_DIMENSION_TITLES = {"tenant": "Organisation", "agent": "Agent", "model": "Model", "day": "Day", "phase": "Phase"}
_MAX_CAPS_SHOWN = 5


def _build_query_string(selection: CallSelection, row: ReportRow | None = None) -> str:
    """Return `selection` as a query string, restricted to the calls of `row` if one is given."""
    labels = selection.lookups | (row.labels if row else {})
    period = {"start": labels.get("day", selection.start), "end": labels.get("day", selection.end)}
    return urlencode(period | {name: labels[key] for name, key in DIMENSIONS.items() if key in labels.keys() - {"day"}})


def _build_heading(name: str, title: str, sort: str, description: str = "") -> dict[str, str]:
    """Return the context of a sortable column heading. The first click sorts names ascending, figures and days
    descending.
    """
    order = {name: "ascending", f"-{name}": "descending"}.get(sort, "")
    sort_descending = order == "ascending" if order else bool(description) or name == "day"
    return {"title": title, "description": description, "order": order, "sort": f"-{name}" if sort_descending else name}


class ConsoleAdmin(FilteredAdmin):
    columns: ClassVar[Sequence[Figure]]
    slug: ClassVar[str]

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name=f"analytics_{self.opts.model_name}_changelist")]

    def get_default_sort(self, filters: Any) -> str:
        raise NotImplementedError

    def build_extra_context(self, filters: Any, report: Report) -> dict[str, Any]:
        raise NotImplementedError

    def build_report_context(
        self, request: HttpRequest, filters: EfficiencyFilters | UsageFilters
    ) -> dict[str, Any] | HttpResponse:
        filter_values, selection = filters.cleaned_data, filters.selection
        sort, page = filter_values["sort"] or self.get_default_sort(filters), filter_values["page"] or 1
        if filter_values["format"]:
            return self._build_csv_response(filters.build_report(sort), selection)
        report = filters.build_report(sort, slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE))
        return {
            "report": report,
            "totals": report.totals,
            "columns": self.columns,
            "label_headings": {name: _build_heading(name, _DIMENSION_TITLES[name], sort) for name in report.dimensions},
            "headings": [
                _build_heading(figure.name, figure.title, sort, figure.description) for figure in self.columns
            ],
            "rows": [(row, _build_query_string(selection, row)) for row in report.rows],
            "query": _build_query_string(selection),
            "page": page,
            "pages": math.ceil(report.row_count / PAGE_SIZE),
            **self.build_extra_context(filters, report),
        }

    def _build_csv_response(self, report: Report, selection: CallSelection) -> HttpResponse:
        filename = f"{self.slug}-{selection.start}-to-{selection.end}.csv"
        headers = {"Content-Disposition": content_disposition_header(as_attachment=True, filename=filename)}
        response = HttpResponse(content_type="text/csv; charset=utf-8", headers=headers)
        write_csv(report, cast(TextIO, response))
        return response


@admin.register(CacheEfficiency)
class EfficiencyConsole(ConsoleAdmin):
    filters_class = EfficiencyFilters
    body_template = "analytics/efficiency.html"
    columns = EFFICIENCY_COLUMNS
    slug = "cache-efficiency"

    def get_default_sort(self, filters: EfficiencyFilters) -> str:
        return "-input_cost_usd"

    def build_extra_context(self, filters: EfficiencyFilters, report: Report) -> dict[str, Any]:
        return {
            "spend_chart": charts.build_input_spend_chart(filters.selection, report.timeline),
            "saving_chart": charts.build_saving_chart(report.timeline),
            "hit_rate_chart": charts.build_hit_rate_chart(filters.selection, report.timeline),
        }


class UsagePageFilters(UsageFilters):
    default_grouping = ("agent",)


@admin.register(Usage)
class UsagePage(ConsoleAdmin):
    filters_class = UsagePageFilters
    body_template = "analytics/usage.html"
    columns = USAGE_FIGURES
    slug = "usage"

    def get_default_sort(self, filters: UsageFilters) -> str:
        return "-day" if "day" in filters.cleaned_data["group_by"] else "-cost_usd"

    def build_extra_context(self, filters: UsageFilters, report: Report) -> dict[str, Any]:
        caps = list_cap_usage(filters.selection.tenant_id)
        return {
            "spend_chart": charts.build_spend_chart(filters.selection, report.timeline),
            "groupings": {name: title for name, title in _DIMENSION_TITLES.items() if name != "phase"},
            "caps": caps[:_MAX_CAPS_SHOWN],
            "cap_count": len(caps),
        }
