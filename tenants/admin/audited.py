"""Base classes of the admin pages whose changes are recorded in the audit log."""

from collections.abc import Iterable
from typing import Any, ClassVar

from django import forms
from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.http import HttpRequest, HttpResponseRedirect
from django.urls import reverse
from django.utils.http import urlencode

from common.admin.base import BaseAdmin
from tenants import audit
from tenants.audit import Actor


class AuditedAdmin(BaseAdmin):
    """Writes through the audit log, which is also what its History button shows."""

    def save_instance(self, actor: Actor, instance: Any, fields: Iterable[str]) -> None:
        audit.save_instance(actor, instance, fields)

    def delete_instance(self, actor: Actor, instance: Any) -> None:
        audit.delete_instance(actor, instance)

    def save_model(self, request: HttpRequest, obj: models.Model, form: Any, change: bool) -> None:
        self.save_instance(Actor.from_request(request), obj, form.changed_data)

    def delete_model(self, request: HttpRequest, obj: models.Model) -> None:
        self.delete_instance(Actor.from_request(request), obj)

    @transaction.atomic
    def delete_queryset(self, request: HttpRequest, queryset: models.QuerySet[Any]) -> None:
        for instance in queryset:
            self.delete_instance(Actor.from_request(request), instance)

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        query = urlencode({"object_type": self.opts.label_lower, "object_id": object_id})
        return HttpResponseRedirect(f"{reverse('admin:tenants_auditentry_changelist')}?{query}")


class UniqueNameForm(forms.ModelForm[Any]):
    """Django skips a uniqueness rule when one of its fields, here the organisation, is read-only."""

    def clean_name(self) -> str:
        name: str = self.cleaned_data["name"]
        tenant = self.cleaned_data.get("tenant") or self.instance.tenant_id
        if type(self.instance).objects.filter(tenant=tenant, name=name).exclude(pk=self.instance.pk).exists():
            raise ValidationError(f"Another {self.instance._meta.verbose_name} has this name.")
        return name


class TenantOwnedAdmin(AuditedAdmin):
    """A row never moves to another organisation."""

    autocomplete_fields = ("tenant",)
    list_select_related: ClassVar[tuple[str, ...]] = ("tenant",)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return (*super().get_readonly_fields(request, obj), *(["tenant"] if obj else []))
