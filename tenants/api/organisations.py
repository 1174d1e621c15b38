from collections.abc import Iterable
from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers

from common.api.pagination import PageQuery
from common.api.serializers import StrictModelSerializer
from common.errors import Conflict
from common.plugins import get_plugins
from common.validators import validate_provider_names
from tenants.api.views import AuditedEditMixin, InternalViewSet
from tenants.models import Tenant


class OrganisationSerializer(StrictModelSerializer):
    enabled_plugins = serializers.ListField(child=serializers.CharField(), required=False)
    allowed_providers = serializers.ListField(
        child=serializers.CharField(),
        required=False,
        allow_null=True,
        validators=[validate_provider_names],
        help_text=Tenant._meta.get_field("allowed_providers").help_text,
    )

    class Meta:
        model = Tenant
        exclude = ["last_served_at"]
        extra_kwargs = {"name": {"required": False, "help_text": "The slug by default."}}

    def validate_enabled_plugins(self, names: list[str]) -> list[str]:
        """As in the admin, a plugin that is enabled but no longer installed may stay."""
        known_names = {*get_plugins(), *getattr(self.instance, "enabled_plugins", ())}
        if not known_names.issuperset(names):
            raise serializers.ValidationError(f"The installed plugins are: {', '.join(get_plugins()) or 'none'}.")
        return names


class OrganisationQuery(PageQuery):
    slug = serializers.CharField(required=False, help_text="Only the organisation with exactly this slug.")


class OrganisationViewSet(InternalViewSet, AuditedEditMixin):
    """The organisations, whose ids the other internal paths take."""

    queryset = Tenant.objects.all()
    serializer_class = OrganisationSerializer
    query_serializers = {"list": OrganisationQuery}
    ordering = ("slug",)

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(slug=self.query["slug"]) if "slug" in self.query else queryset

    def save_instance(self, instance: Tenant, fields: Iterable[str]) -> None:
        if instance.erasure_started_at:
            raise Conflict("This organisation has been erased.")
        instance.name = instance.name or instance.slug
        super().save_instance(instance, fields)
