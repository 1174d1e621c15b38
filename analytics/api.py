"""Report endpoints. A tenant can read its own usage; the other reports require the InternalAdmin permission."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from django.utils.http import urlencode
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from agents.api.user_fields import UserField
from analytics.reports.caps import list_cap_usage
from analytics.reports.figures import USAGE_FIGURES, Figure
from analytics.reports.filters import DEFAULT_DAYS, MAX_DAYS
from analytics.reports.forms import EfficiencyFilters, UserUsageFilters
from analytics.reports.tables import (
    EFFICIENCY_DIMENSIONS,
    EFFICIENCY_FIGURES,
    EFFICIENCY_TOTALS,
    USER_USAGE_DIMENSIONS,
    list_label_names,
)
from common.api.errors import build_validation_error
from common.api.serializers import StrictSerializer, UsdField
from tenants.api.views import ApiView, InternalView, TenantView
from tenants.key_access import require_unrestricted_key
from tenants.models import KeyScope, Tenant

_OptionalTextField = partial(serializers.CharField, required=False, allow_blank=True)
_FIELD_CLASS_BY_FIGURE_KIND: Mapping[str, Any] = {
    "dollars": partial(UsdField, min_value=None),
    "percent": serializers.FloatField,
}


class ReportQuery(StrictSerializer):
    """Declares the query parameters. `ReportFilters` validates the filter values."""

    start = _OptionalTextField(
        help_text=f"The first UTC day, as YYYY-MM-DD. The period is {DEFAULT_DAYS} days by default."
    )
    end = _OptionalTextField(help_text=f"The last UTC day, today by default. The period is at most {MAX_DAYS} days.")
    agent = _OptionalTextField(help_text="An agent's id.")
    model = _OptionalTextField()
    phase = _OptionalTextField()
    sort = _OptionalTextField(help_text="The name of a field of the rows, after a minus for descending order.")
    limit = serializers.IntegerField(min_value=1, max_value=10_000, default=1_000)
    cursor = serializers.IntegerField(
        min_value=0, max_value=10**9, default=0, help_text="Set by the `next` address of the page before."
    )


class EfficiencyQuery(ReportQuery):
    tenant = _OptionalTextField(help_text="An organisation's id.")


class OwnUsageQuery(ReportQuery):
    group_by = _OptionalTextField(
        help_text=f"Any of {', '.join(USER_USAGE_DIMENSIONS)}, with commas between. All but user by default."
    )
    user = UserField(required=False, help_text="Only this end user's calls.")


class UsageQuery(OwnUsageQuery, EfficiencyQuery):
    pass


class CapUseSerializer(serializers.Serializer[Any]):
    tenant_id = serializers.UUIDField()
    tenant = serializers.CharField()
    period = serializers.CharField(help_text="`day` or `month`: the current one, whatever the report's period.")
    cap_usd = UsdField()
    spent_usd = UsdField()
    held_usd = UsdField(help_text="How much more the calls whose cost was estimated can have cost.")
    reserved_usd = UsdField(help_text="Reserved for calls that are in flight.")
    share = serializers.FloatField(help_text="`spent_usd` and `held_usd` together, as a share of the cap.")


def _create_serializer_class(name: str, fields: dict[str, Any]) -> Any:
    return type(f"{name}Serializer", (serializers.Serializer,), fields)


def _build_figure_fields(figures: Sequence[Figure]) -> dict[str, Any]:
    return {
        figure.name: _FIELD_CLASS_BY_FIGURE_KIND.get(figure.kind, serializers.IntegerField)(
            help_text=figure.description, allow_null=True
        )
        for figure in figures
    }


def _create_report_serializer_class(
    name: str, dimensions: Sequence[str], figures: Sequence[Figure], totals: Sequence[Figure], **extra_fields: Any
) -> Any:
    labels = {label: serializers.CharField(required=False) for label in list_label_names(dimensions)}
    if "user" in labels:
        labels["user"] = UserField(required=False, help_text="Null for calls without a user, or of an erased one.")
    fields = {
        "start": serializers.DateField(),
        "end": serializers.DateField(),
        "totals": _create_serializer_class(f"{name}Totals", _build_figure_fields(totals))(
            help_text="Of all pages together."
        ),
        **extra_fields,
        "results": _create_serializer_class(f"{name}Row", labels | _build_figure_fields(figures))(many=True),
        "next": serializers.URLField(allow_null=True),
    }
    return _create_serializer_class(f"{name}Report", fields)


class ReportView(ApiView):
    filters_class: ClassVar[type[EfficiencyFilters | UserUsageFilters]]

    def build_response(self, tenant: Tenant | None = None) -> Response:
        query = self.request.query_params.copy()
        for name in ("limit", "cursor"):
            query.pop(name, None)
        filters = self.filters_class(query, tenant=tenant)
        if not filters.is_valid():
            raise build_validation_error({name: [*errors] for name, errors in filters.errors.items()})
        selection, start_index = filters.selection, self.query["cursor"]
        stop_index = start_index + self.query["limit"]
        report = filters.build_report(filters.cleaned_data["sort"], slice(start_index, stop_index))
        next_query = urlencode(
            sorted({**dict(self.request.query_params.lists()), "cursor": stop_index}.items()), doseq=True
        )
        body = {
            "start": selection.start,
            "end": selection.end,
            "totals": report.totals,
            # Evaluated only if the serializer has this field.
            "caps": partial(list_cap_usage, selection.tenant_id),
            "results": report.iter_records(),
            "next": self.request.build_absolute_uri(f"?{next_query}") if stop_index < report.row_count else None,
        }
        return Response(self.get_serializer(body).data)


class CacheEfficiencyView(ReportView, InternalView):
    filters_class = EfficiencyFilters
    query_serializers = {"get": EfficiencyQuery}
    serializer_class = _create_report_serializer_class(
        "Efficiency", EFFICIENCY_DIMENSIONS, EFFICIENCY_FIGURES, EFFICIENCY_TOTALS
    )

    def get(self, request: Request) -> Response:
        """What caching saved, by organisation, agent, model and phase. Only measured, successful calls count."""
        return self.build_response()


class UsageView(ReportView, InternalView):
    filters_class = UserUsageFilters
    query_serializers = {"get": UsageQuery}
    serializer_class = _create_report_serializer_class(
        "Usage", USER_USAGE_DIMENSIONS, USAGE_FIGURES, USAGE_FIGURES, caps=CapUseSerializer(many=True)
    )

    def get(self, request: Request) -> Response:
        """Every organisation's spend, which adds up to the ledger, and its use of its caps."""
        return self.build_response()


class OwnUsageView(ReportView, TenantView):
    filters_class = UserUsageFilters
    query_serializers = {"get": OwnUsageQuery}
    serializer_class = UsageView.serializer_class
    scopes = (KeyScope.SUBMIT, KeyScope.MANAGE)

    def get(self, request: Request) -> Response:
        """The organisation's spend, and its use of its caps."""
        if "user" in self.query or "user" in self.query.get("group_by", ""):
            require_unrestricted_key(self.key, "read usage by user")
        return self.build_response(tenant=self.tenant)
