"""API key authentication and the permission classes."""

from typing import Any

from django.contrib.auth.models import AnonymousUser
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed, PermissionDenied
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from common.log_context import add_log_ids
from tenants.access import is_internal_admin
from tenants.models import Tenant
from tenants.models.keys import ApiKey, hash_token


def get_bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _find_key(token_hash: str) -> ApiKey | None:
    """Return the key with its tenant. Building this as an ORM query takes several times longer than both raw ones."""
    key_sql = "SELECT * FROM tenants_apikey WHERE token_hash = %s OR previous_token_hash = %s"
    key = next(iter(ApiKey.objects.raw(key_sql, [token_hash, token_hash])), None)
    if key and key.tenant_id:
        tenant_sql = "SELECT * FROM tenants_tenant WHERE id = %s AND erasure_started_at IS NULL"
        if not (tenants := list(Tenant.objects.raw(tenant_sql, [key.tenant_id.hex]))):
            return None
        key.tenant = tenants[0]
    return key


class KeyAuthentication(BaseAuthentication):
    """Sets `request.auth` to the `ApiKey`."""

    def get_token(self, request: Request) -> str | None:
        return get_bearer_token(request)

    def authenticate(self, request: Request) -> tuple[Any, ApiKey] | None:
        if (token := self.get_token(request)) is None:
            return None
        if (key := _find_key(hash_token(token))) is None:
            raise AuthenticationFailed("This API key is not known.")
        add_log_ids(tenant_id=key.tenant_id)
        if (state := key.get_token_state(token)) != "active":
            raise AuthenticationFailed(f"This API key is {state}.")
        return key.user or AnonymousUser(), key

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class HasScope(BasePermission):
    """A tenant's key that holds any one of the view's `scopes`."""

    def has_permission(self, request: Request, view: Any) -> bool:
        key = request.auth
        if not isinstance(key, ApiKey):
            return False
        if key.tenant_id is None:
            raise PermissionDenied("This path needs an organisation's API key, not an internal one.")
        if not any(scope in key.scopes for scope in view.scopes):
            raise PermissionDenied(f"This API key lacks the scope {' or '.join(view.scopes)}.")
        return True


class InternalAdmin(BasePermission):
    message = "This path needs the InternalAdmin permission."

    def has_permission(self, request: Request, view: Any) -> bool:
        return is_internal_admin(request.user)
