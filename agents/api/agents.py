from collections.abc import Iterable
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from agents.configuration import delete_agent, save_agent
from agents.models import Agent
from common.api.pagination import PageQuery
from common.api.serializers import StrictModelSerializer, TenantRelatedField
from common.dependents import DependentWarning
from tenants.api.views import AuditedViewSet
from tenants.tool_patterns import find_pattern_warnings


@extend_schema_field(OpenApiTypes.UUID)
class AgentField(TenantRelatedField):
    """The id of one of the tenant's agents that has not been deleted."""

    queryset = Agent.objects.all()


class AgentSerializer(StrictModelSerializer):
    class Meta:
        model = Agent
        fields = [
            "id",
            "name",
            "description",
            "instructions",
            "role",
            "tool_policy",
            "approval",
            "config",
            "is_default",
            "paused",
            "created_at",
            "updated_at",
        ]
        read_only_fields = ["paused"]

    def validate_name(self, name: str) -> str:
        return self.check_unused_name(name, Agent.objects.all())


class AgentWarningSerializer(serializers.Serializer[Any]):
    code = serializers.CharField(help_text="`unmatched_pattern`, `default_agent_changed` or `agent_deleted`.")
    message = serializers.CharField()
    field = serializers.CharField(required=False, help_text="The list that holds `pattern`, such as `approval.skip`.")
    pattern = serializers.CharField(required=False)
    type = serializers.CharField(required=False, help_text="What depends on the agent, such as `webhook`.")
    id = serializers.CharField(required=False, help_text="The id of that dependent.")


class AgentDeletionSerializer(serializers.Serializer[Any]):
    warnings = AgentWarningSerializer(many=True)


class AgentDetailSerializer(AgentSerializer):
    warnings = serializers.SerializerMethodField()

    class Meta(AgentSerializer.Meta):
        fields = [*AgentSerializer.Meta.fields, "warnings"]

    @extend_schema_field(AgentWarningSerializer(many=True))
    def get_warnings(self, agent: Agent) -> Any:
        warnings = find_pattern_warnings(agent.tenant, agent.tool_policy, agent.approval)
        return AgentWarningSerializer([*self.context["dependent_warnings"], *warnings], many=True).data


class AgentQuery(PageQuery):
    name = serializers.CharField(required=False, help_text="Only the agent with exactly this name.")


class AgentViewSet(AuditedViewSet):
    """The organisation's agents. Deleting one keeps its tasks and their costs."""

    queryset = Agent.objects.all()
    query_serializers = {"list": AgentQuery}

    @cached_property
    def _dependent_warnings(self) -> list[DependentWarning]:
        """A shared list that is filled when the agent is saved, after the serializer has been built."""
        return []

    def get_serializer_context(self) -> dict[str, Any]:
        return {**super().get_serializer_context(), "dependent_warnings": self._dependent_warnings}

    def get_serializer_class(self) -> type[AgentSerializer]:
        # Warnings match every pattern against every tool, which is too slow for a page of agents.
        return AgentSerializer if self.action == "list" else AgentDetailSerializer

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(name=self.query["name"]) if "name" in self.query else queryset

    def save_instance(self, instance: Agent, fields: Iterable[str]) -> None:
        self._dependent_warnings.extend(save_agent(self.actor, instance, fields))

    @extend_schema(responses={200: AgentDeletionSerializer, 204: None})
    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """Answers 200 with a warning for each hook or other dependent of the agent, and 204 if it has none."""
        if warnings := delete_agent(self.actor, self.get_object()):
            return Response(AgentDeletionSerializer({"warnings": warnings}).data)
        return Response(status=204)
