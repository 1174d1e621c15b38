"""The page of stored provider keys."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold.decorators import display
from unfold.widgets import UnfoldAdminPasswordWidget, UnfoldAdminSelectWidget, UnfoldAdminTextareaWidget

from common.catalogue import get_file_catalogue
from common.json_values import JsonFormField
from routing.credential_validation import MAX_SECRET_CHARACTERS
from routing.models import SECRET_FIELDS, ProviderCredential
from tenants.admin.audited import TenantOwnedAdmin


class WriteOnlyTextarea(UnfoldAdminTextareaWidget):
    def format_value(self, value: Any) -> None:
        """Show neither the stored value nor, after a validation error, the submitted one."""


class CredentialForm(forms.ModelForm[ProviderCredential]):
    provider = forms.ChoiceField(
        choices=lambda: [("", "Select a provider"), *((name, name) for name in get_file_catalogue().providers)],
        widget=UnfoldAdminSelectWidget,
    )
    api_key = forms.CharField(
        label="API key",
        required=False,
        max_length=MAX_SECRET_CHARACTERS,
        widget=UnfoldAdminPasswordWidget(attrs={"autocomplete": "new-password"}),
        help_text="Never shown again. Enter a new key to rotate it, or leave it empty to keep the stored one.",
    )
    headers = JsonFormField(
        json_type=dict,
        required=False,
        widget=WriteOnlyTextarea,
        help_text='Sent with every request, for example {"OpenAI-Project": "proj_123"}. Never shown again. '
        "Leave it empty to keep the stored headers, or enter {} to remove them.",
    )

    def _list_entered_secrets(self) -> list[str]:
        return [name for name in SECRET_FIELDS if self.data.get(name, "").strip()]

    def full_clean(self) -> None:
        """An invalid form is shown without its secrets, so saving it again would silently keep the stored ones."""
        super().full_clean()
        for name in self._list_entered_secrets():
            if self.errors and name not in self.errors:
                self.add_error(name, "Enter it again, because it was not saved.")

    def clean(self) -> None:
        super().clean()
        entered_names = self._list_entered_secrets()
        for name in set(SECRET_FIELDS).difference(entered_names):
            self.cleaned_data[name] = getattr(self.instance, name)
        if not self.instance._state.adding and "base_url" in self.cleaned_data:
            self.instance.check_address_change(self.cleaned_data["base_url"], entered_names)
        if (tenant := self.cleaned_data.get("tenant")) and tenant.erasure_started_at:
            self.add_error("tenant", "This organisation has been erased.")


class OwnerFilter(admin.SimpleListFilter):
    title = parameter_name = "owner"

    def lookups(self, *_: Any) -> list[tuple[str, str]]:
        return [("platform", "The operator"), ("tenant", "Organisations")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(tenant__isnull=self.value() == "platform") if self.value() else queryset


@admin.register(ProviderCredential)
class CredentialAdmin(TenantOwnedAdmin):
    form = CredentialForm
    list_display = ("__str__", "get_owner", "base_url", "weight", "enabled", "updated_at")
    list_filter = (OwnerFilter, "provider", "enabled")
    search_fields = ("name", "id", "tenant__name", "tenant__slug")
    ordering = ("provider", "name", "created_at")
    fieldsets = (
        (None, {"fields": ("provider", "tenant", "name", "api_key", "weight", "enabled")}),
        ("Address", {"fields": ("base_url", "headers", "get_header_names")}),
    )
    readonly_fields = ("get_header_names",)

    @display(description="Owner", ordering="tenant__name")
    def get_owner(self, credential: ProviderCredential) -> str:
        return str(credential.tenant or "The operator")

    @display(description="Stored headers")
    def get_header_names(self, credential: ProviderCredential) -> str:
        """Query them, because `credential` has the unsaved headers of an invalid form."""
        stored = ProviderCredential.objects.filter(pk=credential.pk).first()
        return ", ".join(stored.header_names if stored else ()) or "None"

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return (*super().get_readonly_fields(request, obj), *(["provider"] if obj else []))
