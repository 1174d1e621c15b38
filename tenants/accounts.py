"""Creates tenants, staff users and their API keys."""

import secrets
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from common.errors import Conflict, InvalidField
from tenants import audit
from tenants.access import filter_internal_admin_permission
from tenants.audit import Actor
from tenants.models import ApiKey, KeyScope, Tenant
from tenants.models.keys import hash_token

DEFAULT_OVERLAP = timedelta(days=1)
MAX_OVERLAP = timedelta(days=30)
ERASED_ACTION = "erased"


def issue_key(actor: Actor, **fields: Any) -> tuple[ApiKey, str]:
    """Create an API key, and return it with its token. Only the token's hash is stored."""
    key = ApiKey(**fields)
    token = key.generate_token()
    key.full_clean(exclude=["revoked_at"])
    audit.save_instance(actor, key)
    return key, token


def revoke_key(actor: Actor, key: ApiKey) -> None:
    audit.update_instance(actor, key, {"revoked_at": key.revoked_at or timezone.now()}, action="revoked")


@transaction.atomic
def rotate_key(
    actor: Actor, key: ApiKey, overlap: timedelta, *, presented_token: str | None = None
) -> tuple[ApiKey, str]:
    """Give `key` a new token and return both. The previous token works for `overlap`, under the same policy and
    revocation.

    Raise `Conflict` if the key is not active, or if `presented_token` is not its current token.
    """
    key = ApiKey.objects.select_for_update(no_key=True).get(pk=key.pk)
    if key.state != "active":
        raise Conflict(f"This API key is {key.state}.")
    # Otherwise the holder of a leaked token could take over the key during the overlap.
    if presented_token is not None and hash_token(presented_token) != key.token_hash:
        raise Conflict("This token has been replaced. Only the newest one can rotate the key.", code="already_rotated")
    key.previous_token_hash, key.previous_expires_at = key.token_hash, timezone.now() + overlap
    token = key.generate_token()
    audit.save_instance(
        actor, key, ["prefix", "token_hash", "previous_token_hash", "previous_expires_at"], action="rotated"
    )
    return key, token


@transaction.atomic
def start_erasure(actor: Actor, tenant: Tenant, confirmation: str) -> None:
    """Pause and anonymise `tenant`, which disables its keys. A worker then deletes its content."""
    if confirmation != tenant.slug:
        raise InvalidField("confirm", f"Give the slug, {tenant.slug}, to erase it permanently.")
    if tenant.erasure_started_at is None:
        Tenant.objects.filter(pk=tenant.pk).update(
            slug=f"erased-{tenant.pk.hex}",
            name=f"Erased organisation {tenant.pk.hex[:8]}",
            paused=True,
            erasure_started_at=timezone.now(),
        )
        tenant.refresh_from_db()
        audit.record_change(actor, ERASED_ACTION, tenant)


@transaction.atomic
def create_tenant(actor: Actor, slug: str, name: str = "") -> tuple[Tenant, str]:
    """Return the new tenant and a token with every scope. Raise Django's `ValidationError` for an invalid `slug` or
    `name`.
    """
    tenant = Tenant(slug=slug, name=name or slug)
    tenant.full_clean(exclude=["last_served_at"])
    audit.save_instance(actor, tenant)
    _, token = issue_key(actor, tenant=tenant, name="First key", scopes=KeyScope.values)
    return tenant, token


@transaction.atomic
def create_admin(actor: Actor, username: str) -> tuple[User, str, str]:
    """Return the new InternalAdmin, a random password and an internal token. Raise Django's `ValidationError`."""
    password = secrets.token_hex(12)
    user = User(username=username, is_staff=True)
    user.set_password(password)
    user.full_clean()
    audit.save_instance(actor, user)
    user.user_permissions.add(filter_internal_admin_permission().get())
    _, token = issue_key(actor, user=user, name="First key")
    return user, password, token
