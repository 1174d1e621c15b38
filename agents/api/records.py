from typing import Any

from django.db.models import Q, QuerySet
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from agents.api.user_fields import UserField
from agents.models.records import SCOPE_FILTERS, Memory, Record, ScopeType
from agents.records.memory_scope import build_memory_filter
from agents.records.search import search_records
from agents.records.serializers import SERIALIZERS
from common.api.pagination import PageQuery
from runtime.search.tokenizer import MAX_QUERY_CHARACTERS
from tenants.api.views import AuditedViewSet


class RecordQuery(PageQuery):
    query = serializers.CharField(
        required=False,
        allow_blank=True,
        max_length=MAX_QUERY_CHARACTERS,
        help_text="Search: one page of the best matches, best first.",
    )
    archived = serializers.BooleanField(default=False, help_text="List the archived records instead.")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        for name in ("archived", "cursor"):
            if attrs.get("query") and attrs.get(name):
                raise serializers.ValidationError({name: "A search gives one page of unarchived records."})
        return attrs


class MemoryQuery(RecordQuery):
    scope = serializers.ChoiceField(ScopeType.choices, required=False)
    conversation_id = serializers.CharField(required=False, max_length=200, help_text="Only this conversation's.")
    user = UserField(required=False, help_text="Only this end user's.")


class RecordViewSet(AuditedViewSet):
    ordering = ("-id",)
    query_serializers = {"list": RecordQuery}

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.action != "list":
            return queryset
        return queryset.filter(self.build_query_filter(), archived=self.query["archived"])

    def build_query_filter(self) -> Q:
        return Q()

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        if not self.query.get("query"):
            return super().list(request, *args, **kwargs)
        model, partition = self.get_queryset().model, self.build_access_filter() & self.build_query_filter()
        records = search_records(
            model, self.tenant.pk, self.query["query"], self.query["limit"], partitions=[partition]
        )
        return Response({"results": self.get_serializer(records, many=True).data, "next": None})


class ScopedRecordViewSet(RecordViewSet):
    query_serializers = {"list": MemoryQuery}

    def build_access_filter(self) -> Q:
        return build_memory_filter(self.key)

    def build_query_filter(self) -> Q:
        condition = SCOPE_FILTERS[self.query["scope"]] if "scope" in self.query else Q()
        if "conversation_id" in self.query:
            condition &= Q(conversation_id=self.query["conversation_id"])
        if "user" in self.query:
            condition &= Q(conversation_id="", user=self.query["user"])
        return condition


def build_record_viewset(model: type[Record]) -> type[RecordViewSet]:
    attributes = {
        "__doc__": f"The organisation's {model._meta.verbose_name_plural}.",
        "queryset": model._default_manager.all(),
        "serializer_class": SERIALIZERS[model],
    }
    return type(f"{model.__name__}ViewSet", (ScopedRecordViewSet if model is Memory else RecordViewSet,), attributes)
