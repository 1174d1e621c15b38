"""The cache-miss panel of the Cache Efficiency console, and the internal cache-miss endpoint."""

from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_safe
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from analytics.api import EfficiencyQuery
from analytics.misses.summary import MAX_PENDING_COUNT, build_miss_summary, filter_misses
from analytics.models import CacheMiss
from analytics.models.misses import MissCause
from analytics.reports.filters import ReportFilters
from common.api.errors import build_validation_error
from common.api.pagination import PageQuery
from common.api.serializers import UsdField
from tenants.api.views import InternalView

_FILTER_NAMES = ("start", "end", "tenant", "agent", "model", "phase")


def _extract_filter_params(query: QueryDict) -> QueryDict:
    """Return the filter parameters of `query`. The caller validates the others, such as sorting and paging."""
    filter_params = QueryDict(mutable=True)
    for name in _FILTER_NAMES:
        if name in query:
            filter_params.setlist(name, query.getlist(name))
    return filter_params


@require_safe
def render_panel(request: HttpRequest) -> HttpResponse:
    query = _extract_filter_params(request.GET)
    filters = ReportFilters(query)
    summary = build_miss_summary(filters.selection) if filters.is_valid() else None
    context = {"filters": filters, "query": query, "summary": summary, "max_pending_count": MAX_PENDING_COUNT}
    return render(request, "analytics/misses/panel.html", context)


class MissQuery(EfficiencyQuery):
    sort = None  # type: ignore[assignment]
    limit, cursor = PageQuery().get_fields().values()  # type: ignore[assignment]
    cause = serializers.ChoiceField(MissCause.values, required=False, help_text="Narrows `results`, not the totals.")


class EditSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField(help_text="Of the entry in the audit log.")
    created_at = serializers.DateTimeField()
    actor_name = serializers.CharField()
    action = serializers.CharField()
    object_type = serializers.CharField()
    object_id = serializers.CharField()
    object_name = serializers.CharField()


class MissSerializer(serializers.Serializer[CacheMiss]):
    call_id = serializers.IntegerField()
    task_id = serializers.UUIDField(source="call.task_id", allow_null=True, help_text="Null for a gateway call.")
    request_id = serializers.CharField(source="call.request_id", help_text="Of a gateway call. Otherwise empty.")
    tenant_id = serializers.UUIDField()
    agent_id = serializers.UUIDField()
    created_at = serializers.DateTimeField()
    model = serializers.CharField()
    phase = serializers.CharField()
    cause = serializers.ChoiceField(MissCause.values)
    evidence = serializers.CharField()
    tokens = serializers.IntegerField()
    cost_usd = UsdField()
    edit = EditSerializer(allow_null=True)


class MissTotalSerializer(serializers.Serializer[Any]):
    misses = serializers.IntegerField()
    tokens = serializers.IntegerField(help_text="Input that a cache could have served.")
    cost_usd = UsdField(help_text="What those tokens were billed, less the price of reading them from the cache.")


class CauseTotalSerializer(MissTotalSerializer):
    cause = serializers.ChoiceField(MissCause.values)
    title = serializers.CharField()
    advice = serializers.CharField()


class MissReportSerializer(serializers.Serializer[Any]):
    start = serializers.DateField()
    end = serializers.DateField()
    totals = MissTotalSerializer()
    causes = CauseTotalSerializer(many=True)
    pending_calls = serializers.IntegerField(
        help_text=f"Finished but not diagnosed yet, counted up to {MAX_PENDING_COUNT}."
    )
    results = MissSerializer(many=True)
    next = serializers.URLField(allow_null=True)


class CacheMissesView(InternalView):
    query_serializers = {"get": MissQuery}
    serializer_class = MissReportSerializer

    def get(self, request: Request) -> Response:
        """What cache misses cost, by likely cause, and the misses, newest first. Each cause is an inference."""
        filters = ReportFilters(_extract_filter_params(request.query_params))
        if not filters.is_valid():
            raise build_validation_error({name: [*errors] for name, errors in filters.errors.items()})
        selection = filters.selection
        summary, misses = build_miss_summary(selection), filter_misses(selection).prefetch_related("call", "edit")
        results = self.paginate_queryset(misses.filter(cause=self.query["cause"]) if "cause" in self.query else misses)
        page = self.get_paginated_response(results).data
        body = {"start": selection.start, "end": selection.end, "totals": summary, **vars(summary), **page}
        return Response(self.get_serializer(body).data)
