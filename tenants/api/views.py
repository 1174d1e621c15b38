"""Base views. A tenant view sees one tenant's rows; an internal view is for InternalAdmins."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, cast

from django.conf import settings
from django.db import models
from rest_framework import mixins
from rest_framework.authentication import SessionAuthentication
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import BaseSerializer
from rest_framework.viewsets import GenericViewSet

from common.api.pagination import PageQuery
from common.api.serializers import StrictSerializer
from tenants import audit
from tenants.api.auth import HasScope, InternalAdmin, KeyAuthentication
from tenants.audit import Actor
from tenants.models import ApiKey, KeyScope, Tenant
from tenants.rate_limit import enforce_rate_limit


class ApiView(GenericAPIView[Any]):
    # By viewset action, or by lower-case method in a plain view. Other query parameters are refused.
    query_serializers: Mapping[str, type[StrictSerializer]] = {}
    ordering: tuple[str, ...] = ("-created_at", "-pk")
    # The validated query string.
    query: dict[str, Any]
    # The parser enters a slot here for a large body. A view closes it before any long wait.
    large_body_slot: ExitStack

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self.large_body_slot:
            return super().dispatch(*args, **kwargs)

    @property
    def actor(self) -> Actor:
        return Actor.from_request(self.request)

    def get_max_body_bytes(self) -> int:
        return settings.DATA_UPLOAD_MAX_MEMORY_SIZE

    def get_query_serializer_class(self, method: str) -> type[StrictSerializer]:
        action = getattr(self, "action", None) or method.lower()
        return self.query_serializers.get(action, PageQuery if action == "list" else StrictSerializer)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.validate_query(request)

    def validate_query(self, request: Request) -> None:
        serializer_class = self.get_query_serializer_class(request.method or "")
        serializer = serializer_class(data=request.query_params, context=self.get_serializer_context())
        serializer.is_valid(raise_exception=True)
        self.query = serializer.validated_data


class InternalView(ApiView):
    """By an internal key, or by login with a CSRF token."""

    authentication_classes = [KeyAuthentication, SessionAuthentication]
    permission_classes = [InternalAdmin]


class TenantView(ApiView):
    permission_classes = [HasScope]
    # A key needs any one of these scopes.
    scopes: tuple[str, ...] = (KeyScope.MANAGE,)

    @property
    def key(self) -> ApiKey:
        return cast(ApiKey, self.request.auth)

    @property
    def tenant(self) -> Tenant:
        return cast(Tenant, self.key.tenant)

    def check_throttles(self, request: Request) -> None:
        enforce_rate_limit(self.tenant)

    def get_queryset(self) -> models.QuerySet[Any]:
        if getattr(self, "swagger_fake_view", False):
            return super().get_queryset().none()
        return super().get_queryset().filter(self.build_access_filter(), tenant=self.tenant)

    def build_access_filter(self) -> models.Q:
        """Return the condition on the tenant's rows that the calling key may access."""
        return models.Q()

    def get_serializer_context(self) -> dict[str, Any]:
        # There is no key while the schema is generated.
        key = getattr(self.request, "auth", None)
        return {**super().get_serializer_context(), "tenant": getattr(key, "tenant", None), "key": key}


class TenantViewSet(TenantView, GenericViewSet[Any]):
    """Has no actions of its own."""


class InternalViewSet(InternalView, GenericViewSet[Any]):
    """Has no actions of its own."""


class AuditedEditMixin(mixins.ListModelMixin, mixins.CreateModelMixin, mixins.RetrieveModelMixin, ApiView):
    """List, create, read and PATCH, with every change in the audit log."""

    def build_instance(self, values: Mapping[str, Any]) -> Any:
        return self.get_queryset().model(**values)

    def save_instance(self, instance: Any, fields: Iterable[str]) -> None:
        audit.save_instance(self.actor, instance, fields)

    def perform_create(self, serializer: BaseSerializer[Any]) -> None:
        serializer.instance = self.build_instance(serializer.validated_data)
        self.save_instance(serializer.instance, serializer.validated_data)

    def partial_update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        instance = self.get_object()
        serializer = self.get_serializer(instance, data=request.data, partial=True)
        serializer.is_valid(raise_exception=True)
        for name, value in serializer.validated_data.items():
            setattr(instance, name, value)
        self.save_instance(instance, serializer.validated_data)
        return Response(serializer.data)


class AuditedModelMixin(AuditedEditMixin, mixins.DestroyModelMixin):
    def perform_destroy(self, instance: Any) -> None:
        audit.delete_instance(self.actor, instance)


class AuditedViewSet(TenantViewSet, AuditedModelMixin):
    """List, create, read, PATCH and delete the rows of one tenant."""

    def build_instance(self, values: Mapping[str, Any]) -> Any:
        return super().build_instance({**values, "tenant": self.tenant})
