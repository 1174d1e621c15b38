from functools import cached_property
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from unfold.decorators import action, display
from unfold.widgets import (
    UnfoldAdminCheckboxSelectMultipleWidget,
    UnfoldAdminTextInputWidget,
    UnfoldBooleanSwitchWidget,
)

from common.catalogue import get_file_catalogue
from common.errors import InvalidField
from common.forms import LengthLimitedForm
from common.plugins import get_plugins
from runtime.text.strings import truncate_text
from tenants.accounts import start_erasure
from tenants.admin.tool_patterns import ToolPolicyAdmin
from tenants.audit import Actor
from tenants.models import Tenant

_ERASURE_EXPLANATION = (
    "This cancels its tasks and removes its goals, results, records, keys, secrets and hooks. "
    "Its costs stay, under an anonymous name. It cannot be undone."
)


class ErasureForm(LengthLimitedForm, forms.Form):
    confirm = forms.CharField(label="The organisation's slug", widget=UnfoldAdminTextInputWidget)


class TenantForm(forms.ModelForm[Tenant]):
    restricts_providers = forms.BooleanField(
        label="Restrict providers",
        required=False,
        widget=UnfoldBooleanSwitchWidget,
        help_text="When off, every provider is allowed, including those that are added later.",
    )
    allowed_providers = forms.MultipleChoiceField(
        choices=lambda: [(name, name) for name in get_file_catalogue().providers],
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="The only providers that get its data, under any key. With none selected, it can call no model.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["restricts_providers"] = self.instance.allowed_providers is not None
        # A plugin that is enabled but not installed stays a choice, so that saving the form does not disable it.
        descriptions = dict.fromkeys(self.instance.enabled_plugins, "not installed")
        for plugin in get_plugins().values():
            tools = truncate_text(", ".join(tool.unprefixed_name for tool in plugin.tools), 200)
            descriptions[plugin.id] = f"did not load. {plugin.error}" if plugin.error else tools
        self.fields["enabled_plugins"] = forms.MultipleChoiceField(
            choices=[(name, f"{name}: {description}") for name, description in sorted(descriptions.items())],
            required=False,
            widget=UnfoldAdminCheckboxSelectMultipleWidget,
            help_text="" if descriptions else "No plugin is installed.",
        )

    def clean_allowed_providers(self) -> list[str] | None:
        names: list[str] = self.cleaned_data["allowed_providers"]
        if self.cleaned_data["restricts_providers"]:
            return names
        if names and "restricts_providers" not in self.changed_data:
            raise forms.ValidationError("Turn on Restrict providers, or select none.")
        return None

    @cached_property
    def changed_data(self) -> list[str]:
        """Django sees no change between None and an empty list, which are opposites here."""
        names = super().changed_data
        return [*names, "allowed_providers"] if "restricts_providers" in names else names


@admin.register(Tenant)
class TenantAdmin(ToolPolicyAdmin):
    form = TenantForm
    list_display = ("name", "slug", "state", "daily_cap_usd", "monthly_cap_usd", "created_at")
    list_filter = ("paused",)
    search_fields = ("name", "slug")
    ordering = ("name",)
    readonly_fields = ("id", "erasure_started_at", "erased_at", "show_unmatched_patterns")
    actions_detail: Any = ("erase",)
    fieldsets = (
        (None, {"fields": ("name", "slug", "id", "paused")}),
        (
            "Limits",
            {
                "fields": (
                    "daily_cap_usd",
                    "monthly_cap_usd",
                    "user_daily_cap_usd",
                    "max_running_tasks",
                    "max_queued_tasks",
                    "max_requests_per_minute",
                )
            },
        ),
        ("Providers", {"fields": ("restricts_providers", "allowed_providers", "allow_platform_credentials")}),
        ("Tools", {"fields": ("tool_policy", "show_unmatched_patterns", "enabled_plugins")}),
    )

    @display(label={"active": "success", "paused": "warning", "erased": "danger"}, ordering="paused")
    def state(self, tenant: Tenant) -> str:
        return "erased" if tenant.erasure_started_at else "paused" if tenant.paused else "active"

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and obj.erasure_started_at:
            return [(None, {"fields": ("name", "id", "erasure_started_at", "erased_at")})]
        return super().get_fieldsets(request, obj)

    def get_prepopulated_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return {} if obj else {"slug": ["name"]}

    def response_post_save_add(self, request: HttpRequest, obj: Any) -> Any:
        self.message_user(request, "Now give it an API key.")
        return redirect(reverse("admin:tenants_apikey_add", query={"tenant": obj.pk}))

    @action(description="Erase", url_path="erase")
    def erase(self, request: HttpRequest, object_id: str) -> HttpResponse:
        tenant, form = self.get_object_or_404(request, object_id), ErasureForm(request.POST or None)
        if form.is_valid():
            try:
                start_erasure(Actor.from_request(request), tenant, form.cleaned_data["confirm"])
            except InvalidField as error:
                form.add_error("confirm", error.fields["confirm"])
            else:
                self.message_user(request, "The organisation is shut out, and a worker is removing its content.")
                return redirect("admin:tenants_tenant_change", tenant.pk)
        return self.render_confirmation_page(
            request, tenant, form, title=f"Erase {tenant}", explanation=_ERASURE_EXPLANATION, button="Erase for good"
        )

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not (obj and obj.erasure_started_at) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Deleting an organisation would take its cost history with it."""
        return False
