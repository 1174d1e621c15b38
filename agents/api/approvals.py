from typing import Any

from django.db.models import Q, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from agents.lifecycle.access import build_task_filter
from agents.lifecycle.approvals import MAX_REASON_CHARACTERS, decide_approval
from agents.models import Approval, Task
from agents.models.approvals import ApprovalStatus
from common.api.pagination import PageQuery
from common.api.serializers import JsonObjectField, StrictModelSerializer, StrictSerializer
from tenants.api.views import TenantViewSet
from tenants.models import KeyScope


class ApprovalSerializer(StrictModelSerializer):
    arguments = JsonObjectField(read_only=True, help_text="What the model asked for, with stored secrets masked.")
    edited_arguments = JsonObjectField(read_only=True, allow_null=True, help_text="What the approver sent instead.")

    class Meta:
        model = Approval
        fields = [
            "id", "task", "status", "tool", "arguments", "edited_arguments", "rule", "in_doubt", "reason", "decided_by",
            "created_at", "expires_at", "decided_at",
        ]  # fmt: skip
        read_only_fields = fields


class ApprovalQuery(PageQuery):
    status = serializers.ChoiceField(ApprovalStatus.choices, required=False)
    task = serializers.UUIDField(required=False, help_text="The id of a root task also finds its sub-agents'.")


class AnswerSerializer(StrictSerializer):
    reason = serializers.CharField(
        required=False,
        allow_blank=True,
        allow_null=True,
        max_length=MAX_REASON_CHARACTERS,
        help_text="The model sees it after a denial.",
    )


class ApproveSerializer(AnswerSerializer):
    arguments = JsonObjectField(required=False, allow_null=True, help_text="Replaces all of the call's arguments.")


class ApprovalViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, TenantViewSet):
    """Tool calls that wait, or waited, for a person."""

    queryset = Approval.objects.defer("parameters")
    serializer_class = ApprovalSerializer
    scopes = (KeyScope.APPROVE, KeyScope.SUBMIT)
    query_serializers = {"list": ApprovalQuery}

    def build_access_filter(self) -> Q:
        return build_task_filter(self.key, "task__")

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if task := self.query.get("task"):
            queryset = queryset.filter(task__in=Task.objects.filter(Q(pk=task) | Q(root=task)))
        return queryset.filter(status=self.query["status"]) if "status" in self.query else queryset

    @extend_schema(request=ApproveSerializer)
    @action(detail=True, methods=["post"], scopes=(KeyScope.APPROVE,))
    def approve(self, request: Request, pk: str) -> Response:
        """Lets the call be sent once. An approval that is no longer pending answers 409."""
        return self._submit_decision(ApprovalStatus.APPROVED, ApproveSerializer)

    @extend_schema(request=AnswerSerializer)
    @action(detail=True, methods=["post"], scopes=(KeyScope.APPROVE,))
    def deny(self, request: Request, pk: str) -> Response:
        """The task goes on without the call. An approval that is no longer pending answers 409."""
        return self._submit_decision(ApprovalStatus.DENIED, AnswerSerializer)

    def _submit_decision(self, status: ApprovalStatus, serializer_class: type[AnswerSerializer]) -> Response:
        approval, serializer = self.get_object(), serializer_class(data=self.request.data)
        serializer.is_valid(raise_exception=True)
        fields = serializer.validated_data
        decide_approval(self.actor, approval, status, fields.get("reason") or "", fields.get("arguments"))
        return Response(ApprovalSerializer(approval).data)
