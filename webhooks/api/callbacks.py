import uuid
from collections.abc import Iterable
from typing import Any

from django.db import transaction
from django.db.models import Q
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response

from agents.models.tasks import EventType
from common.api.pagination import PageQuery
from common.api.serializers import StrictModelSerializer
from common.errors import Conflict
from tenants.api.views import AuditedViewSet
from tenants.key_access import build_key_filter
from tenants.models import Tenant
from webhooks.models import Callback, CallbackDelivery
from webhooks.models.callbacks import DeliveryStatus, validate_events
from webhooks.outbound import queue
from webhooks.signing_secrets import MAX_SECRET_CHARACTERS, validate_standard_secret

# Limited because each callback can block a thread in every worker.
MAX_CALLBACKS = 20


class CallbackSerializer(StrictModelSerializer):
    events = serializers.ListField(
        child=serializers.CharField(),
        required=False,
        allow_empty=False,
        validators=[validate_events],
        help_text=f"Any of {', '.join(EventType.values)}. All of them, when left out.",
    )
    secret = serializers.CharField(
        write_only=True,
        required=False,
        max_length=MAX_SECRET_CHARACTERS,
        validators=[validate_standard_secret],
        help_text="Generated, when left out.",
    )

    class Meta:
        model = Callback
        fields = ["id", "url", "events", "include_children", "enabled", "secret", "created_at", "updated_at"]

    def validate_events(self, events: list[str]) -> list[str]:
        return list(dict.fromkeys(events))


class CreatedCallbackSerializer(CallbackSerializer):
    secret = serializers.CharField(required=False, help_text="Only if it was generated. It is never shown again.")


class AttemptSerializer(serializers.Serializer[Any]):
    at = serializers.DateTimeField()
    duration_ms = serializers.IntegerField()
    response_status = serializers.IntegerField(allow_null=True)
    error = serializers.CharField(allow_null=True)


class CallbackDeliverySerializer(StrictModelSerializer):
    attempts = AttemptSerializer(many=True)

    class Meta:
        model = CallbackDelivery
        fields = ["id", "event", "task_id", "status", "attempts", "next_attempt_at", "created_at"]


class DeliveryQuery(PageQuery):
    status = serializers.ChoiceField(DeliveryStatus.choices, required=False)


class CallbackViewSet(AuditedViewSet):
    """Addresses to which Kernova sends signed events."""

    queryset = Callback.objects.all()
    serializer_class = CallbackSerializer
    query_serializers = {"deliveries": DeliveryQuery}

    def build_access_filter(self) -> Q:
        return build_key_filter(self.key)

    @extend_schema(responses={201: CreatedCallbackSerializer})
    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        serializer = self.get_serializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        self.perform_create(serializer)
        generated = "secret" not in serializer.validated_data
        return Response((CreatedCallbackSerializer(serializer.instance) if generated else serializer).data, status=201)

    @transaction.atomic
    def save_instance(self, instance: Callback, fields: Iterable[str]) -> None:
        if instance._state.adding:
            instance.key = self.key
            Tenant.objects.select_for_update(no_key=True).get(pk=self.tenant.pk)
            if Callback.objects.filter(tenant=self.tenant).count() >= MAX_CALLBACKS:
                raise Conflict(f"An organisation has at most {MAX_CALLBACKS} callbacks.", code="too_many_callbacks")
        super().save_instance(instance, fields)

    @extend_schema(responses=CallbackDeliverySerializer(many=True))
    @action(detail=True)
    def deliveries(self, request: Request, pk: str) -> Response:
        """The events that were sent or are still pending, each with its attempts."""
        rows = self.get_object().deliveries.defer("body")
        page = self.paginate_queryset(rows.filter(status=self.query["status"]) if "status" in self.query else rows)
        return self.get_paginated_response(CallbackDeliverySerializer(page, many=True).data)

    @extend_schema(
        request=None,
        responses={202: CallbackDeliverySerializer},
        parameters=[OpenApiParameter("delivery_id", uuid.UUID, OpenApiParameter.PATH)],
    )
    @action(detail=True, methods=["post"], url_path="deliveries/(?P<delivery_id>[^/.]+)/resend")
    def resend(self, request: Request, pk: str, delivery_id: str) -> Response:
        """Send an event again now, under the same `webhook-id`."""
        delivery = get_object_or_404(self.get_object().deliveries.all(), pk=delivery_id)
        queue.resend_delivery(self.actor, delivery)
        return Response(CallbackDeliverySerializer(delivery).data, status=202)
