from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from kernova_site.operations.user_erasure import erase_user
from tenants.api.views import TenantView
from tenants.key_access import require_unrestricted_key


class UserView(TenantView):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, user: str) -> Response:
        """Cancel an end user's tasks and erase their content and memories for good. Their costs stay."""
        require_unrestricted_key(self.key, "erase a user")
        erase_user(self.actor, self.tenant, user)
        return Response(status=204)
