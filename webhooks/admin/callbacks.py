from datetime import datetime

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string
from unfold.decorators import display
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from agents.models.tasks import EventType
from webhooks.admin.base import DeliveryLogAdmin, EndpointAdmin, render_redacted_body
from webhooks.models import Callback, CallbackDelivery
from webhooks.outbound import queue


class CallbackForm(forms.ModelForm[Callback]):
    events = forms.MultipleChoiceField(choices=EventType.choices, widget=UnfoldAdminCheckboxSelectMultipleWidget)


@admin.register(Callback)
class CallbackAdmin(EndpointAdmin):
    """Staff cannot add a callback or edit its URL and signing secret. Only the tenant can set those."""

    form = CallbackForm
    fields = ("tenant", "host", "deliveries_link", "enabled", "events", "include_children")
    readonly_fields = ("host", "deliveries_link")
    list_display = ("host", "tenant", "event_names", "enabled", "deliveries_link")
    ordering = ("tenant__name", "created_at")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def host(self, callback: Callback) -> str:
        return str(callback)

    @admin.display(description="events")
    def event_names(self, callback: Callback) -> str:
        return ", ".join(callback.events)


@admin.register(CallbackDelivery)
class CallbackDeliveryAdmin(DeliveryLogAdmin):
    endpoint_field = "callback"
    list_display = ("created_at", "tenant_name", "callback", "event", "status_badge", "last_error", "next_attempt_at")
    list_filter = ("status", "event", "callback__tenant")
    fields = (
        ("tenant_name", "callback"),
        ("event", "status_badge"),
        ("created_at", "next_attempt_at"),
        ("id", "task_id"),
        "render_attempts",
        "render_body",
    )
    actions = ("resend",)

    @display(description="status", label={"delivered": "success", "pending": "warning", "failed": "danger"})
    def status_badge(self, delivery: CallbackDelivery) -> str:
        return delivery.status

    def last_error(self, delivery: CallbackDelivery) -> str | None:
        return delivery.attempts[-1]["error"] if delivery.attempts else None

    @admin.display(description="attempts")
    def render_attempts(self, delivery: CallbackDelivery) -> str:
        attempts = [attempt | {"at": datetime.fromisoformat(attempt["at"])} for attempt in delivery.attempts]
        return render_to_string("admin/webhooks/attempts.html", {"attempts": attempts})

    @admin.display(description="body, with secrets masked")
    def render_body(self, delivery: CallbackDelivery) -> str:
        return render_redacted_body(delivery.callback.tenant_id, delivery.body)

    @admin.action(description="Send again now")
    def resend(self, request: HttpRequest, deliveries: QuerySet[CallbackDelivery]) -> None:
        self.apply_action(request, deliveries, queue.resend_delivery, "queued to be sent again")
