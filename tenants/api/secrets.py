from rest_framework import serializers

from common.api.serializers import StrictModelSerializer
from tenants.api.views import AuditedViewSet
from tenants.models import Secret


class SecretSerializer(StrictModelSerializer):
    value = serializers.CharField(
        write_only=True, trim_whitespace=False, max_length=Secret._meta.get_field("value").max_length
    )

    class Meta:
        model = Secret
        fields = ["id", "name", "value", "created_at", "updated_at"]

    def validate_name(self, name: str) -> str:
        return self.check_unused_name(name, Secret.objects.all())


class SecretViewSet(AuditedViewSet):
    """Credentials for the organisation's tools. A value is encrypted at rest and never returned."""

    queryset = Secret.objects.all()
    serializer_class = SecretSerializer
