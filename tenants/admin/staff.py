from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group, User
from django.http import HttpRequest
from unfold.forms import AdminPasswordChangeForm, UserChangeForm, UserCreationForm
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from common.admin.base import BaseAdmin
from common.forms import LengthLimitedForm
from tenants import audit
from tenants.access import filter_internal_admin_permission, is_internal_admin
from tenants.audit import Actor

admin.site.unregister([User, Group])


class StaffCreationForm(LengthLimitedForm, UserCreationForm):
    pass


class StaffPasswordForm(LengthLimitedForm, AdminPasswordChangeForm):
    pass


@admin.register(User)
class StaffAdmin(UserAdmin[User], BaseAdmin):
    form = UserChangeForm
    add_form = StaffCreationForm
    change_password_form = StaffPasswordForm
    list_display = ("username", "email", "is_active", "internal_admin", "last_login")
    list_filter = ("is_active",)
    filter_horizontal = ()
    fieldsets = (
        (None, {"fields": ("username", "password", "email")}),
        ("Access needs all three", {"fields": ("is_active", "is_staff", "user_permissions")}),
    )

    @admin.display(boolean=True, description="InternalAdmin")
    def internal_admin(self, user: User) -> bool:
        return is_internal_admin(user)

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        field = db_field.formfield(
            queryset=filter_internal_admin_permission(),
            widget=UnfoldAdminCheckboxSelectMultipleWidget,
            label="Permission",
        )
        field.help_text = ""
        field.label_from_instance = lambda permission: permission.name
        return field

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Staff are deactivated instead, so that their history stays."""
        return False

    # These two run after permissions are saved, and after a password change too.
    def log_addition(self, request: HttpRequest, obj: User, message: Any) -> Any:
        self._record_audit_entry(request, "created", obj)
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: User, message: Any) -> Any:
        self._record_audit_entry(request, "updated", obj)
        return super().log_change(request, obj, message)

    def _record_audit_entry(self, request: HttpRequest, action: str, user: User) -> None:
        after = audit.build_snapshot(user) | {"internal_admin": is_internal_admin(user)}
        audit.record_change(Actor.from_request(request), action, user, after=after)
