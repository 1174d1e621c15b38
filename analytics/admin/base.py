"""Base class of the analytics admin pages. One URL returns the full page or the fragment that HTMX swaps in."""

from datetime import timedelta
from typing import Any, ClassVar

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import render
from django.utils import timezone
from django.utils.cache import patch_vary_headers

from agents.models import Agent
from analytics.reports.filters import ReportFilters
from common.admin.base import ReadOnlyAdmin
from tenants.models import Tenant

PAGE_SIZE = 50
_PERIOD_DAYS_BY_TITLE = {"Today": 1, "7 days": 7, "30 days": 30, "90 days": 90}


class FilteredAdmin(ReadOnlyAdmin):
    filters_class: ClassVar[type[ReportFilters]]
    body_template: ClassVar[str]

    def build_report_context(self, request: HttpRequest, filters: Any) -> dict[str, Any] | HttpResponse:
        """Return the context for `body_template`, or a download response."""
        raise NotImplementedError

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        filters = self.filters_class(request.GET)
        report = self.build_report_context(request, filters) if filters.is_valid() else {}
        if isinstance(report, HttpResponse):
            return report
        context = {"filters": filters, "body_template": self.body_template, **_build_filter_context(filters), **report}
        if request.headers.get("HX-Target") == "div#report":
            # Status 200 even for invalid filters, because the page treats any other status as a failed request.
            response = render(request, "analytics/report.html", context)
        else:
            context |= self.admin_site.each_context(request) | {"title": self.opts.verbose_name_plural}
            response = render(request, "analytics/page.html", context, status=400 if filters.errors else 200)
        patch_vary_headers(response, ["HX-Target"])
        return response


def paginate_newest_first(rows: QuerySet[Any], before: Any, *prefetch_lookups: str) -> tuple[list[Any], int | None]:
    """Return the page of `rows` after the row `before`, and the next page's cursor (a row id) or None.

    Uses keyset pagination, because a count would scan every row.
    """
    if before:
        rows = rows.filter(created_at__lte=before.created_at).exclude(created_at=before.created_at, pk__gte=before.pk)
    # Prefetch, because with a join the query planner may not use the index that provides this order.
    fetched_rows = list(rows.order_by("-created_at", "-pk").prefetch_related(*prefetch_lookups)[: PAGE_SIZE + 1])
    return fetched_rows[:PAGE_SIZE], fetched_rows[PAGE_SIZE - 1].pk if len(fetched_rows) > PAGE_SIZE else None


def _build_filter_context(filters: ReportFilters) -> dict[str, Any]:
    filter_values, today = filters.cleaned_data, timezone.now().date()
    tenants = list(Tenant.objects.order_by("name").values_list("pk", "name"))
    tenant_id = tenants[0][0] if len(tenants) == 1 else filter_values.get("tenant")
    agents = Agent.with_deleted.filter(tenant=tenant_id) if tenant_id else Agent.objects.none()
    return {
        "filter_values": filter_values,
        "today": today,
        "periods": {title: today - timedelta(days - 1) for title, days in _PERIOD_DAYS_BY_TITLE.items()},
        "tenants": tenants,
        "agents": agents.order_by("name").values_list("pk", "name"),
    }
