from collections.abc import Iterable
from copy import copy
from typing import Any

from django.core.exceptions import ValidationError
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from agents.api.agents import AgentField
from agents.api.submissions import PriorityField
from common.api.pagination import PageQuery
from common.api.serializers import StrictModelSerializer
from common.errors import ApiError
from tenants.api.views import AuditedViewSet
from webhooks.models import HookDelivery, Webhook
from webhooks.models.hooks import validate_event_patterns
from webhooks.signing_secrets import MAX_SECRET_CHARACTERS


class WebhookSerializer(StrictModelSerializer):
    secret = serializers.CharField(write_only=True, trim_whitespace=False, max_length=MAX_SECRET_CHARACTERS)
    agent = AgentField(required=False, allow_null=True, help_text="The default agent, when left out.")
    priority = PriorityField(required=False)
    events = serializers.ListField(
        child=serializers.CharField(),
        required=False,
        validators=[validate_event_patterns],
        help_text="The events that start a task, such as `issues.opened` or `invoice.*`. Every event, when empty.",
    )
    path = serializers.CharField(read_only=True)

    class Meta:
        model = Webhook
        fields = [
            "id", "name", "path", "enabled", "method", "secret", "signature_header", "signature_algorithm", "id_header",
            "event_header", "deduplicate_bodies", "events", "agent", "goal", "priority", "created_at", "updated_at",
        ]  # fmt: skip

    def validate_name(self, name: str) -> str:
        return self.check_unused_name(name, Webhook.objects.all())

    def validate_secret(self, secret: str) -> str:
        if secret.isspace():
            raise ValidationError("This field may not be blank.")
        return secret

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        hook: Any = copy(self.instance) or Webhook(tenant=self.context["tenant"])
        for name, value in attrs.items():
            setattr(hook, name, value)
        hook.clean()
        return attrs

    def to_representation(self, instance: Webhook) -> dict[str, Any]:
        return super().to_representation(instance) | {"signature_header": instance.header_to_verify}


class HookDeliverySerializer(StrictModelSerializer):
    task_id = serializers.UUIDField(allow_null=True)

    class Meta:
        model = HookDelivery
        fields = [
            "id", "outcome", "error_code", "reason", "verified", "event", "delivery_id", "task_id", "repeats",
            "created_at",
        ]  # fmt: skip


class WebhookViewSet(AuditedViewSet):
    """Addresses at which a signed request starts a task."""

    queryset = Webhook.objects.select_related("tenant")
    serializer_class = WebhookSerializer
    query_serializers = {"deliveries": PageQuery}

    def save_instance(self, instance: Webhook, fields: Iterable[str]) -> None:
        if instance._state.adding:
            instance.key = self.key
        # Setting a hook's secret or goal allows running tasks with the tools of the key that created the hook.
        elif self.key.tool_policy and self.key.tool_policy != (instance.key and instance.key.tool_policy):
            message = "A key with a tool policy can change only the hooks that are bound by the same policy."
            raise ApiError(message, code="forbidden", status=403)
        super().save_instance(instance, fields)

    @extend_schema(responses=HookDeliverySerializer(many=True))
    @action(detail=True)
    def deliveries(self, request: Request, pk: str) -> Response:
        """The requests that reached the hook, and why any was refused."""
        page = self.paginate_queryset(self.get_object().deliveries.defer("body"))
        return self.get_paginated_response(HookDeliverySerializer(page, many=True).data)
