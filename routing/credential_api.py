"""The APIs of provider keys: a tenant's own, and the internal one for all of them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from common.api.pagination import PageQuery
from common.api.serializers import JsonObjectField, StrictModelSerializer, StrictSerializer
from common.errors import InvalidField
from routing import credential_validation as validation
from routing.cooldowns import filter_active_cooldowns
from routing.models import CooldownEntry, ProviderCredential
from tenants.api.views import AuditedModelMixin, AuditedViewSet, InternalViewSet
from tenants.models import Tenant


class KeyCooldownSerializer(StrictSerializer):
    model = serializers.CharField(help_text="Empty if it applies to every model.")
    reason = serializers.CharField()
    detail = serializers.CharField(help_text="The provider's error.")
    ends_at = serializers.DateTimeField(allow_null=True, help_text="Null if only a new key or staff can end it.")


class ProviderKeySerializer(StrictModelSerializer):
    api_key = serializers.CharField(
        write_only=True, max_length=validation.MAX_SECRET_CHARACTERS, validators=[validation.validate_api_key]
    )
    cooldowns = serializers.SerializerMethodField(help_text="The failures for which the key is being skipped now.")

    class Meta:
        model = ProviderCredential
        fields = ["id", "provider", "name", "api_key", "weight", "enabled", "cooldowns", "created_at", "updated_at"]

    @cached_property
    def _active_cooldowns(self) -> list[CooldownEntry]:
        """One query for all rows of a list, which share this serializer."""
        return list(filter_active_cooldowns())

    @extend_schema_field(KeyCooldownSerializer(many=True))
    def get_cooldowns(self, credential: ProviderCredential) -> Any:
        # By fingerprint, because a call in flight may start a cooldown for a value that was just replaced.
        fingerprint = credential.build_endpoint().credential if credential.get_base_url() else None
        entries = [entry for entry in self._active_cooldowns if entry.credential == fingerprint]
        return KeyCooldownSerializer(entries, many=True).data

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if isinstance(credential := self.instance, ProviderCredential):
            for name in ("provider", "tenant"):
                if attrs.get(name, current := getattr(credential, name)) != current:
                    raise serializers.ValidationError({name: "It cannot be changed. Add another key instead."})
            credential.check_address_change(attrs.get("base_url", credential.base_url), attrs.keys())
        return attrs


class CredentialSerializer(ProviderKeySerializer):
    tenant = serializers.PrimaryKeyRelatedField(
        queryset=Tenant.objects.filter(erasure_started_at=None),
        pk_field=serializers.UUIDField(),
        allow_null=True,
        required=False,
        help_text="The only organisation that the key serves. Null for a key of the operator.",
    )
    api_key = serializers.CharField(
        write_only=True,
        required=False,
        max_length=validation.MAX_SECRET_CHARACTERS,
        validators=[validation.validate_api_key],
        help_text="Required, unless the provider needs no key.",
    )
    headers = JsonObjectField(write_only=True, required=False, validators=[validation.validate_headers])
    header_names = serializers.ListField(child=serializers.CharField(), read_only=True)

    class Meta(ProviderKeySerializer.Meta):
        fields = [*ProviderKeySerializer.Meta.fields, "tenant", "base_url", "headers", "header_names"]

    def validate_tenant(self, tenant: Tenant | None) -> Tenant | None:
        # DRF reads an empty string as null, which would let a tenant's key serve every tenant.
        if self.initial_data["tenant"] == "":
            raise serializers.ValidationError("Must be an organisation's id, or null.")
        return tenant


class ProviderKeyViewSet(AuditedViewSet):
    """The organisation's own keys for model providers. A key is encrypted at rest and never returned."""

    queryset = ProviderCredential.objects.all()
    serializer_class = ProviderKeySerializer

    def save_instance(self, instance: ProviderCredential, fields: Iterable[str]) -> None:
        if instance._state.adding:
            allowed_providers = self.tenant.allowed_providers
            if allowed_providers is not None and instance.provider not in allowed_providers:
                raise InvalidField("provider", f"This organisation may not use {instance.provider}.")
            if not instance.get_base_url():
                raise InvalidField("provider", f"Only staff can add a key for {instance.provider}, with its address.")
        instance.clean()
        super().save_instance(instance, fields)


class CredentialQuery(PageQuery):
    tenant = serializers.UUIDField(required=False, help_text="Only this organisation's own keys.")
    provider = serializers.CharField(required=False)


class CredentialViewSet(InternalViewSet, AuditedModelMixin):
    """The stored provider keys of the operator and of every organisation. No key or header value is returned."""

    queryset = ProviderCredential.objects.all()
    serializer_class = CredentialSerializer
    query_serializers = {"list": CredentialQuery}

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{name: self.query[name] for name in ("tenant", "provider") if name in self.query})

    def save_instance(self, instance: ProviderCredential, fields: Iterable[str]) -> None:
        instance.clean()
        super().save_instance(instance, fields)
