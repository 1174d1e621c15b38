from typing import Any

from django.contrib.auth.views import PasswordChangeView
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.urls import reverse
from unfold.forms import AdminOwnPasswordChangeForm, AuthenticationForm
from unfold.sites import UnfoldAdminSite

from common.forms import LengthLimitedForm
from tenants.access import is_internal_admin


class LoginForm(LengthLimitedForm, AuthenticationForm):
    def confirm_login_allowed(self, user: Any) -> None:
        if not is_internal_admin(user):
            raise ValidationError(
                "This account lacks the InternalAdmin permission. `kernova create_admin NAME` makes one that has it."
            )


class OwnPasswordForm(LengthLimitedForm, AdminOwnPasswordChangeForm):
    pass


class InternalAdminSite(UnfoldAdminSite):
    login_form = LoginForm
    index_title = "Overview"

    def has_permission(self, request: HttpRequest) -> bool:
        return is_internal_admin(request.user)

    def password_change(self, request: HttpRequest, extra_context: Any = None) -> Any:
        """Use `OwnPasswordForm`. Unfold's own view does not let a subclass choose the form."""
        view = PasswordChangeView.as_view(
            form_class=OwnPasswordForm,
            success_url=reverse("admin:password_change_done"),
            extra_context=self.each_context(request) | (extra_context or {}),
        )
        request.current_app = self.name
        return view(request)

    def get_urls(self) -> list[Any]:
        """Omit Django's `view_on_site`: no model has a public page, and that view fails on a malformed id."""
        return [pattern for pattern in super().get_urls() if getattr(pattern, "name", None) != "view_on_site"]
