from collections.abc import Iterable
from functools import cached_property
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_field, extend_schema_serializer
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response

from agents.api.agents import AgentField
from agents.api.tools import require_thread_slot
from agents.execution.direct_calls import OfferedTool, call_tool_directly, list_offered_tools
from agents.mcp import servers
from agents.mcp.connections import format_managed_server_error
from agents.mcp.settings import build_masked_transport, build_transport_fields, check_availability
from agents.models import McpServer
from agents.models.agent import get_or_create_default_agent
from common.api.serializers import JsonObjectField, StrictModelSerializer, StrictSerializer
from runtime.text.input_errors import InvalidInput
from runtime.tools.executor import ToolOutput
from tenants.api.views import AuditedViewSet, InternalView
from tenants.concurrency import acquire_thread_slot
from tenants.models import Tenant
from tenants.redaction import build_tenant_redactor


@extend_schema_field(OpenApiTypes.OBJECT)
class TransportField(serializers.Field[Any, Any, Any, Any]):
    def to_internal_value(self, data: Any) -> dict[str, Any]:
        return {"transport": data}

    def to_representation(self, server: McpServer) -> dict[str, Any]:
        is_hidden = server.managed and not self.context["staff"]
        return {"type": server.endpoint["type"]} if is_hidden else build_masked_transport(server)


class McpServerSerializer(StrictModelSerializer):
    transport = TransportField(
        source="*",
        help_text='`{"type": "http", "url", "headers"}`, or for staff `{"type": "stdio", "command", "args", "env"}`. '
        "Header and environment values are never returned.",
    )
    connected = serializers.BooleanField(read_only=True)
    tool_count = serializers.IntegerField(source="listing.tool_count", read_only=True, allow_null=True)
    incomplete = serializers.CharField(
        source="listing.partial", read_only=True, allow_null=True, help_text="Why it may have more tools than listed."
    )

    class Meta:
        model = McpServer
        fields = [
            "id", "name", "tool_prefix", "transport", "enabled", "availability", "managed",
            "connected", "tool_count", "incomplete", "last_error", "created_at", "updated_at",
        ]  # fmt: skip

    def validate_name(self, name: str) -> str:
        return self.check_unused_name(name, McpServer.objects.all())

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        managed = self.instance.managed if isinstance(self.instance, McpServer) else self.context["staff"]
        try:
            check_availability(attrs.get("availability"), managed=managed)
        except InvalidInput as error:
            raise error.prepend_path("availability") from None
        try:
            transport_values = (
                build_transport_fields(attrs.pop("transport"), managed=managed) if "transport" in attrs else {}
            )
        except InvalidInput as error:
            raise error.prepend_path("transport") from None
        return attrs | transport_values | {"managed": managed}

    def to_representation(self, server: McpServer) -> dict[str, Any]:
        data = super().to_representation(server)
        if server.managed and not self.context["staff"]:
            # A managed server's condition may name the operator's environment variables.
            data["availability"] = None
            data["last_error"] = server.last_error and format_managed_server_error(server.name)
        return data


class McpToolSerializer(serializers.Serializer[OfferedTool]):
    name = serializers.CharField(source="tool.name")
    own_name = serializers.CharField(source="tool.unprefixed_name")
    description = serializers.CharField(source="tool.description")
    effect = serializers.CharField(source="tool.effect")
    parameters = JsonObjectField(source="tool.parameters")
    problem = serializers.CharField(help_text="Why no agent can use it, such as a name that is taken.")


@extend_schema_serializer(many=False)
class McpToolsSerializer(serializers.Serializer[Any]):
    results = McpToolSerializer(many=True)
    next = serializers.CharField(allow_null=True, help_text="Always null: the list has one page.")


class ConnectedServerSerializer(McpServerSerializer):
    tools = McpToolSerializer(many=True, read_only=True)

    class Meta(McpServerSerializer.Meta):
        fields = [*McpServerSerializer.Meta.fields, "tools"]


class McpCallSerializer(StrictSerializer):
    name = serializers.CharField(max_length=200, help_text="The tool's name, with or without the prefix.")
    arguments = JsonObjectField(default=dict)
    agent = AgentField(required=False, allow_null=True, help_text="Whose rules apply. The default agent's if left out.")


class McpResultSerializer(serializers.Serializer[ToolOutput]):
    result = serializers.CharField(source="text")
    failed = serializers.BooleanField()
    in_doubt = serializers.BooleanField(source="outcome_unknown", help_text="No answer came, so the call may have run.")


class McpServerViewSet(AuditedViewSet):
    """The organisation's MCP servers. Those that staff registered can be seen and called, but not changed."""

    queryset = servers.query_servers_with_listing()
    serializer_class = McpServerSerializer
    lookup_value_converter = "uuid"
    is_staff_api = False

    def get_serializer_context(self) -> dict[str, Any]:
        return {**super().get_serializer_context(), "staff": self.is_staff_api}

    def check_object_permissions(self, request: Request, obj: McpServer) -> None:
        if obj.managed and not self.is_staff_api and self.action not in ("retrieve", "tools", "call"):
            raise PermissionDenied("Staff registered this MCP server, and only they can change it.")

    def save_instance(self, instance: McpServer, fields: Iterable[str]) -> None:
        servers.save_server(self.actor, instance, fields)

    def perform_destroy(self, instance: McpServer) -> None:
        servers.delete_server(self.actor, instance)

    @extend_schema(request=None, responses=ConnectedServerSerializer)
    @action(detail=True, methods=["post"])
    def connect(self, request: Request, **_: Any) -> Response:
        """Reads the server's tools and registers them. A server that cannot be reached answers 502."""
        server = self.get_object()
        with require_thread_slot(server.tenant_id):
            servers.connect_server(self.actor, server)
        return Response({**self.get_serializer(server).data, "tools": self._serialise_tools(server)})

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def disconnect(self, request: Request, **_: Any) -> Response:
        """Removes its tools, from running tasks too."""
        servers.disconnect_server(self.actor, server := self.get_object())
        return Response(self.get_serializer(server).data)

    @extend_schema(responses=McpToolsSerializer)
    @action(detail=True)
    def tools(self, request: Request, **_: Any) -> Response:
        """The tools that it last listed."""
        server = self.get_object()
        with acquire_thread_slot(server.tenant_id) as is_acquired:
            if is_acquired:
                servers.refresh_changed_listings(str(server.tenant_id))
        return Response({"results": self._serialise_tools(server), "next": None})

    @extend_schema(request=McpCallSerializer, responses=McpResultSerializer)
    @action(detail=True, methods=["post"])
    def call(self, request: Request, **_: Any) -> Response:
        """Calls one tool under an agent's rules. One that needs approval takes a key with the scope `approve`."""
        server = self.get_object()
        serializer = McpCallSerializer(data=request.data, context=self.get_serializer_context())
        serializer.is_valid(raise_exception=True)
        call = serializer.validated_data
        agent, key = (
            call.get("agent") or get_or_create_default_agent(self.tenant),
            None if self.is_staff_api else self.key,
        )
        with require_thread_slot(server.tenant_id):
            output = call_tool_directly(self.actor, server, call["name"], call["arguments"], agent, key)
        return Response(McpResultSerializer(output).data)

    def _serialise_tools(self, server: McpServer) -> Any:
        serialised_tools = list(map(McpToolSerializer().to_representation, list_offered_tools(server)))
        return build_tenant_redactor(server.tenant_id).redact_known_secrets(serialised_tools)


class InternalMcpServerViewSet(McpServerViewSet):
    """An organisation's MCP servers. One that is registered here may use stdio or a private address."""

    authentication_classes = InternalView.authentication_classes
    permission_classes: Any = InternalView.permission_classes
    is_staff_api = True

    @cached_property
    def tenant(self) -> Tenant:
        return get_object_or_404(Tenant.objects.all(), pk=self.kwargs["tenant_id"])

    def get_serializer_context(self) -> dict[str, Any]:
        # Also called while the schema is generated, when the path names no organisation.
        tenant = None if getattr(self, "swagger_fake_view", False) else self.tenant
        return {**super().get_serializer_context(), "tenant": tenant}
