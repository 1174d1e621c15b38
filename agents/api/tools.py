"""The API for tool permission diagnostics: which tools an agent may use, and the reason for each denial."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from drf_spectacular.utils import extend_schema, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from agents.execution.tool_diagnostics import ToolDiagnosis, diagnose_tool_access
from agents.models import Agent
from common.api.serializers import StrictSerializer
from common.errors import RateLimited
from common.json_values import MAX_FIELD_CHARACTERS, parse_json
from runtime.tools.executor import ToolExecutor
from tenants.api.views import TenantView
from tenants.concurrency import acquire_thread_slot
from tenants.models import KeyScope


@contextmanager
def require_thread_slot(tenant_id: UUID) -> Iterator[None]:
    """Hold a thread slot or raise `RateLimited`, so that one tenant's slow MCP server cannot use every web thread."""
    with acquire_thread_slot(tenant_id) as is_acquired:
        if not is_acquired:
            raise RateLimited("Too many requests are being held open. Try again shortly.", retry_after=1)
        yield


class DiagnosticSerializer(serializers.Serializer[Any]):
    reason = serializers.CharField()
    message = serializers.CharField()


class ToolDecisionSerializer(serializers.Serializer[ToolDiagnosis]):
    name = serializers.CharField()
    effect = serializers.CharField(source="tool.effect", allow_null=True, help_text="read, write or destructive.")
    allowed = serializers.BooleanField(source="decision.allowed")
    needs_approval = serializers.BooleanField(source="decision.needs_approval")
    decided_by = serializers.CharField(
        source="decision.decided_by", help_text="registry, policy, availability, schema, approval or default."
    )
    message = serializers.CharField(source="decision.message")
    layer = serializers.CharField(source="decision.denial.layer", allow_null=True)
    pattern = serializers.CharField(source="decision.denial.pattern", allow_null=True)
    diagnostics = DiagnosticSerializer(source="decision.diagnostics", many=True)


@extend_schema_serializer(many=False)
class ToolDecisionsSerializer(serializers.Serializer[Any]):
    results = ToolDecisionSerializer(many=True)
    next = serializers.CharField(allow_null=True, help_text="Always null: the list has one page.")


class ContextQuery(StrictSerializer):
    context = serializers.CharField(
        required=False, max_length=MAX_FIELD_CHARACTERS, help_text="A task's `context`, as a JSON object."
    )  # type: ignore[assignment]

    def validate_context(self, text: str) -> dict[str, Any]:
        try:
            context = parse_json(text)
        except ValueError as error:
            raise serializers.ValidationError(f"Not valid JSON: {error}.") from None
        if not isinstance(context, dict):
            raise serializers.ValidationError("Must be an object.")
        return context


class _ToolDiagnosticsView(TenantView):
    queryset = Agent.objects.select_related("tenant")
    lookup_url_kwarg = "agent_id"
    scopes = (KeyScope.MANAGE, KeyScope.SUBMIT)
    query_serializers = {"get": ContextQuery}
    pagination_class = None

    def diagnose_tools(self, name: str | None = None) -> list[ToolDiagnosis]:
        agent = self.get_object()
        with require_thread_slot(agent.tenant_id):
            return diagnose_tool_access(agent, self.key, self.query.get("context"), name=name)


class AgentToolsView(_ToolDiagnosticsView):
    @extend_schema(operation_id="agents_tools_list", responses=ToolDecisionsSerializer)
    def get(self, request: Request, agent_id: UUID) -> Response:
        """Every tool, and whether a task that this key gave the agent now could run it."""
        return Response(ToolDecisionsSerializer({"results": self.diagnose_tools(), "next": None}).data)


class AgentToolView(_ToolDiagnosticsView):
    @extend_schema(responses=ToolDecisionSerializer)
    def get(self, request: Request, agent_id: UUID, name: str) -> Response:
        """The same for one tool. An unknown name is answered too, with `decided_by: registry`."""
        unknown = ToolDiagnosis(name, None, ToolExecutor([]).check_access(None))
        return Response(ToolDecisionSerializer(next(iter(self.diagnose_tools(name)), unknown)).data)
