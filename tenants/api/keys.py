from datetime import timedelta
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from common.api.serializers import StrictModelSerializer, StrictSerializer
from tenants.accounts import DEFAULT_OVERLAP, MAX_OVERLAP, rotate_key
from tenants.api.auth import get_bearer_token
from tenants.api.views import TenantView
from tenants.models import ApiKey, KeyScope


class KeySerializer(StrictModelSerializer):
    scopes = serializers.ListField(child=serializers.CharField(), read_only=True)

    class Meta:
        model = ApiKey
        fields = ["id", "name", "prefix", "scopes", "expires_at", "previous_expires_at", "created_at"]
        read_only_fields = fields


class RotatedKeySerializer(KeySerializer):
    api_key = serializers.SerializerMethodField(help_text="The new token. It is shown only here.")

    class Meta(KeySerializer.Meta):
        fields = [*KeySerializer.Meta.fields, "api_key"]

    def get_api_key(self, key: ApiKey) -> str:
        return str(self.context["token"])


class RotationSerializer(StrictSerializer):
    overlap_seconds = serializers.IntegerField(
        min_value=0,
        max_value=int(MAX_OVERLAP.total_seconds()),
        default=int(DEFAULT_OVERLAP.total_seconds()),
        help_text="How long the old token goes on working.",
    )


class OwnKeyView(TenantView):
    """The key that makes this request."""

    scopes = tuple(KeyScope.values)
    serializer_class = KeySerializer

    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return Response(KeySerializer(self.key).data)


class RotateKeyView(TenantView):
    """Give this key a new token. Its scopes, tool policy and expiry stay as they are."""

    scopes = tuple(KeyScope.values)

    @extend_schema(request=RotationSerializer, responses=RotatedKeySerializer)
    def post(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        serializer = RotationSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        overlap = timedelta(seconds=serializer.validated_data["overlap_seconds"])
        key, token = rotate_key(self.actor, self.key, overlap, presented_token=get_bearer_token(request))
        return Response(RotatedKeySerializer(key, context={"token": token}).data, headers={"Cache-Control": "no-store"})
