from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from unfold.decorators import action, display
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget, UnfoldAdminIntegerFieldWidget

from common.admin.base import show_warnings
from common.dependents import build_warnings, find_dependents
from common.errors import ApiError
from tenants.accounts import DEFAULT_OVERLAP, MAX_OVERLAP, revoke_key, rotate_key
from tenants.admin.audited import TenantOwnedAdmin
from tenants.admin.tool_patterns import ToolPolicyAdmin
from tenants.audit import Actor
from tenants.models import ApiKey, KeyScope

_HOUR = timedelta(hours=1)


class KeyForm(forms.ModelForm[ApiKey]):
    scopes = forms.MultipleChoiceField(
        choices=KeyScope.choices,
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="An internal key needs none.",
    )


class RotationForm(forms.Form):
    overlap_hours = forms.IntegerField(
        min_value=0,
        max_value=MAX_OVERLAP // _HOUR,
        initial=DEFAULT_OVERLAP // _HOUR,
        widget=UnfoldAdminIntegerFieldWidget,
        help_text="How long the old token goes on working. Give 0 if it has leaked.",
    )


@admin.register(ApiKey)
class ApiKeyAdmin(ToolPolicyAdmin, TenantOwnedAdmin):
    form = KeyForm
    fields = ("name", "tenant", "user", "scopes", "tool_policy", "show_unmatched_patterns", "expires_at")
    list_display = ("name", "prefix", "tenant", "user", "format_scopes", "status", "expires_at", "created_at")
    list_filter = ("tenant",)
    list_select_related = ("tenant", "user")
    search_fields = ("name", "prefix")
    ordering = ("-created_at",)
    actions = ("revoke",)
    actions_detail: Any = ("rotate",)

    @admin.display(description="scopes")
    def format_scopes(self, key: ApiKey) -> str:
        return ", ".join(key.scopes)

    @display(label={"active": "success", "expired": "warning", "revoked": "danger"})
    def status(self, key: ApiKey) -> str:
        return key.state

    @admin.action(description="Revoke selected keys")
    def revoke(self, request: HttpRequest, keys: QuerySet[ApiKey]) -> None:
        for key in keys:
            revoke_key(Actor.from_request(request), key)
        self.message_user(request, "The selected keys no longer work.")
        dependents = (dependent for key in keys for dependent in find_dependents(key))
        warnings = build_warnings(
            dependents, "key_revoked", "was made by a revoked key, and still works under its policy"
        )
        show_warnings(request, (warning.message for warning in warnings))

    @action(description="Rotate", url_path="rotate")
    def rotate(self, request: HttpRequest, object_id: str) -> HttpResponse:
        key, form = self.get_object_or_404(request, object_id), RotationForm(request.POST or None)
        if form.is_valid():
            try:
                overlap = form.cleaned_data["overlap_hours"] * _HOUR
                return self._render_token_page(request, *rotate_key(Actor.from_request(request), key, overlap))
            except ApiError as error:
                form.add_error("overlap_hours", error.message)
        explanation = "The key gets a new token. Its scopes, tool policy and expiry stay as they are."
        return self.render_confirmation_page(
            request, key, form, title=f"Rotate {key}", explanation=explanation, button="Rotate"
        )

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return (*self.fields, *(["previous_expires_at"] if obj and obj.previous_expires_at else []))

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return ("previous_expires_at", "show_unmatched_patterns", *(["tenant", "user"] if obj else []))

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """A key is revoked instead, so that its tasks keep its tool policy."""
        return False

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if not change:
            obj.token_to_show = obj.generate_token()
        super().save_model(request, obj, form, change)

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: Any = None) -> TemplateResponse:
        return self._render_token_page(request, obj, obj.token_to_show)

    def _render_token_page(self, request: HttpRequest, key: ApiKey, token: str) -> TemplateResponse:
        """Show `token` on a page of its own, because a flash message would store it in a cookie."""
        context = {**self.admin_site.each_context(request), "title": "New API key", "key": key, "token": token}
        return TemplateResponse(request, "admin/tenants/key_issued.html", context)
