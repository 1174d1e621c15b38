from typing import Any

from django.db.models import Q, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.request import Request
from rest_framework.response import Response

from agents.api.task_serializers import TaskSerializer
from agents.api.user_fields import UserField
from agents.lifecycle.access import build_task_filter
from agents.lifecycle.retry_chain import IS_RETRIED
from agents.models import Task
from common.api.pagination import PageQuery
from common.errors import NotFound
from tenants.api.views import TenantView
from tenants.models import KeyScope


class TurnSerializer(TaskSerializer):
    """One task of a conversation: `goal` is the user's message, and `result` the agent's answer."""

    class Meta(TaskSerializer.Meta):
        fields = read_only_fields = [
            "id", "status", "goal", "result", "output", "error", "agent", "user", "metadata", "created_at",
            "finished_at",
        ]  # fmt: skip


class TranscriptQuery(PageQuery):
    user = UserField(required=False, help_text="Answer 404 unless the conversation belongs to this end user.")


class TranscriptView(mixins.ListModelMixin, TenantView):
    queryset = Task.objects.defer("context")
    serializer_class = TurnSerializer
    scopes = (KeyScope.SUBMIT,)
    query_serializers = {"get": TranscriptQuery}
    ordering = ("created_at", "pk")

    def build_access_filter(self) -> Q:
        return build_task_filter(self.key)

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        turns = queryset.filter(conversation_id=self.kwargs["conversation_id"])
        owner = turns.order_by("created_at").values_list("user", flat=True).first()
        if owner is None or self.query.get("user", owner) != owner:
            raise NotFound("No conversation has this id.")
        return turns.filter(~IS_RETRIED)

    @extend_schema(responses=TurnSerializer(many=True))
    def get(self, request: Request, conversation_id: str) -> Response:
        """The conversation's turns, oldest first. A retried task is replaced by its retry."""
        return self.list(request)
