from typing import Any

from django import forms
from django.contrib import admin
from unfold.widgets import UnfoldAdminPasswordWidget

from tenants.admin.audited import TenantOwnedAdmin, UniqueNameForm
from tenants.models import Secret


class SecretForm(UniqueNameForm):
    value = forms.CharField(
        strip=False,
        max_length=Secret._meta.get_field("value").max_length,
        widget=UnfoldAdminPasswordWidget(attrs={"autocomplete": "new-password"}),
        help_text="Never shown again. When editing, leave it empty to keep the stored value.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["value"].required = self.instance._state.adding

    def clean_value(self) -> Any:
        return self.cleaned_data["value"] or self.instance.value


@admin.register(Secret)
class SecretAdmin(TenantOwnedAdmin):
    form = SecretForm
    fields = ("tenant", "name", "value")
    list_display = ("name", "tenant", "updated_at")
    list_filter = ("tenant",)
    search_fields = ("name",)
    ordering = ("name",)
