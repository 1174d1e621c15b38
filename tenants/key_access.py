"""An API key with a tool policy can access only the rows that keys with the same policy created."""

from typing import Any
from uuid import UUID

from django.db.models import Q

from common.errors import ApiError
from runtime.tools.policy import ToolPolicy
from tenants.models import ApiKey

type _NormalizedPolicy = tuple[frozenset[str] | None, frozenset[str]]


def _normalize_policy(tool_policy: Any) -> _NormalizedPolicy:
    """Return a comparable form of `tool_policy`, without the order and repetition of its patterns."""
    policy = ToolPolicy.parse(tool_policy)
    return None if policy.allow is None else frozenset(policy.allow), frozenset(policy.deny)


def find_peer_key_ids(key: ApiKey | None) -> tuple[UUID, ...] | None:
    """Return the ids of the tenant's keys with the tool policy of `key`, revoked ones included, or None if it has no
    policy.
    """
    if key is None or (policy := _normalize_policy(key.tool_policy)) == _normalize_policy(None):
        return None
    rows = ApiKey.objects.filter(tenant=key.tenant_id).order_by("pk").values_list("pk", "tool_policy")
    return tuple(key_id for key_id, tool_policy in rows if _normalize_policy(tool_policy) == policy)


def build_key_filter(key: ApiKey | None) -> Q:
    """Select the rows that `key` may access. The model's `key` field must be the key that created the row."""
    key_ids = find_peer_key_ids(key)
    return Q() if key_ids is None else Q(key__in=key_ids)


def require_unrestricted_key(key: ApiKey, action: str) -> None:
    """Raise a 403 error if `key` has a tool policy, for an `action` that covers the rows of every key."""
    if find_peer_key_ids(key) is not None:
        raise ApiError(f"A key with a tool policy cannot {action}.", code="forbidden", status=403)
