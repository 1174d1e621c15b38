"""The InternalAdmin permission, which alone gives access to the admin and the internal API."""

from ipaddress import IPv4Address, IPv6Network, ip_address
from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import Permission
from django.db.models import Q, QuerySet
from django.http import HttpRequest


def filter_internal_admin_permission() -> QuerySet[Permission]:
    return Permission.objects.filter(content_type__app_label="tenants", codename="internal_admin")


def is_internal_admin(user: Any) -> bool:
    """Return whether `user` is active staff with the permission, directly or by a group. Being a superuser is not
    enough.
    """
    if not (user and user.is_active and user.is_staff):
        return False
    # A page checks this dozens of times, and a user object lives for one request.
    if not hasattr(user, "cached_is_internal_admin"):
        user.cached_is_internal_admin = (
            filter_internal_admin_permission().filter(Q(user=user) | Q(group__user=user)).exists()
        )
    return bool(user.cached_is_internal_admin)


def get_login_client_address(request: HttpRequest) -> str | None:
    """Return the address that failed logins count against. For IPv6 it is the /64, which one subscriber controls."""
    try:
        address = ip_address(request.META.get("REMOTE_ADDR", ""))
    except ValueError:
        return None
    if isinstance(address, IPv4Address):
        return str(address)
    # A dual-stack proxy writes IPv4 addresses as ::ffff:a.b.c.d, and those all lie in one /64.
    return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False).network_address)


class InternalAdminBackend(ModelBackend):
    """Treats the InternalAdmin permission as every per-model permission."""

    def has_perm(self, user_obj: Any, perm: str, obj: Any = None) -> bool:
        return is_internal_admin(user_obj)

    def has_module_perms(self, user_obj: Any, app_label: str) -> bool:
        return is_internal_admin(user_obj)
