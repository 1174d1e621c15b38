from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from common.api.serializers import StrictModelSerializer
from tenants import audit
from tenants.api.views import TenantView
from tenants.models import Tenant


class OwnOrganisationSerializer(StrictModelSerializer):
    class Meta:
        model = Tenant
        read_only_fields = ["id", "slug", "name", "daily_cap_usd", "monthly_cap_usd"]
        fields = [*read_only_fields, "user_daily_cap_usd"]


class OwnOrganisationView(TenantView):
    serializer_class = OwnOrganisationSerializer

    def get(self, request: Request) -> Response:
        """The organisation of this key, and its caps."""
        return Response(self.get_serializer(self.tenant).data)

    @extend_schema(request=OwnOrganisationSerializer)
    def patch(self, request: Request) -> Response:
        """Set the daily cap of each end user. Staff set the other fields."""
        serializer = self.get_serializer(self.tenant, data=request.data, partial=True)
        serializer.is_valid(raise_exception=True)
        audit.update_instance(self.actor, self.tenant, serializer.validated_data)
        return Response(serializer.data)
