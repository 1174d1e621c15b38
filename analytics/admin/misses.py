"""Admin list of cache misses, each with its call and the edit that probably caused it."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from agents.models import Agent
from analytics.admin.base import FilteredAdmin, paginate_newest_first
from analytics.misses.summary import filter_misses
from analytics.models import CacheMiss
from analytics.models.misses import MissCause
from analytics.reports.filters import ReportFilters
from tenants.models import AuditEntry


class MissFilters(ReportFilters):
    only = forms.ChoiceField(required=False, choices=MissCause.choices, label="Cause")
    edit = forms.ModelChoiceField(AuditEntry.objects.all(), required=False)
    before = forms.ModelChoiceField(CacheMiss.objects.only("created_at"), required=False)
    sort = page = format = None  # type: ignore[assignment]


@admin.register(CacheMiss)
class MissAdmin(FilteredAdmin):
    filters_class = MissFilters
    body_template = "analytics/misses/list.html"

    def build_report_context(self, request: HttpRequest, filters: MissFilters) -> dict[str, Any]:
        filter_values, misses = filters.cleaned_data, filter_misses(filters.selection)
        if filter_values["only"]:
            misses = misses.filter(cause=filter_values["only"])
        if filter_values["edit"]:
            misses = misses.filter(edit=filter_values["edit"])
        page, next_cursor = paginate_newest_first(misses, filter_values["before"], "call", "edit")
        agents = Agent.with_deleted.select_related("tenant").in_bulk({miss.agent_id for miss in page})
        return {"misses": [(miss, agents[miss.agent_id]) for miss in page], "next_cursor": next_cursor}
