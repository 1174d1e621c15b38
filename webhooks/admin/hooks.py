from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from unfold.decorators import display
from unfold.widgets import UnfoldAdminPasswordWidget, UnfoldAdminTextInputWidget

from agents.models import Agent
from common.admin.widgets import ManyChoicesSelect
from tenants.admin.audited import UniqueNameForm
from webhooks.admin.base import DeliveryLogAdmin, EndpointAdmin, render_redacted_body
from webhooks.inbound import intake
from webhooks.models import HookDelivery, Webhook
from webhooks.signing_secrets import MAX_SECRET_CHARACTERS


class CommaSeparatedField(forms.Field):
    widget = UnfoldAdminTextInputWidget

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> list[str]:
        return [item.strip() for item in (value or "").split(",") if item.strip()]


def _format_agent(agent: Agent) -> str:
    return f"{agent} (deleted)" if agent.deleted_at else str(agent)


class WebhookForm(UniqueNameForm):
    secret = forms.CharField(
        max_length=MAX_SECRET_CHARACTERS,
        widget=UnfoldAdminPasswordWidget(attrs={"autocomplete": "new-password"}),
        help_text="The one that the sender signs with. When editing, leave it empty to keep it.",
    )
    events = CommaSeparatedField(
        required=False,
        help_text="The events that start a task, such as: push, issues.opened, invoice.*. Every event, when empty.",
    )

    class Meta:
        widgets = {"agent": ManyChoicesSelect}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adding = self.instance._state.adding
        self.fields["secret"].required = adding
        self.fields["goal"].widget.attrs["rows"] = 3
        agent_field: Any = self.fields["agent"]
        # A deleted agent stays selected, or the browser would submit the empty choice, which is the default agent.
        agents = Agent.with_deleted.filter(Q(deleted_at=None) | Q(pk=self.instance.agent_id))
        agents = (
            agents.select_related("tenant").only("name", "deleted_at", "tenant__name").order_by("tenant__name", "name")
        )
        agent_field.queryset = agents if adding else agents.filter(tenant=self.instance.tenant_id)
        agent_field.label_from_instance = lambda choice: f"{choice.tenant}: {_format_agent(choice)}"
        if self.instance.agent and self.instance.agent.deleted_at:
            agent_field.required, agent_field.help_text = (
                True,
                "The hook starts no task until you choose another agent.",
            )

    def clean_secret(self) -> Any:
        return self.cleaned_data["secret"] or self.instance.secret


@admin.register(Webhook)
class WebhookAdmin(EndpointAdmin):
    form = WebhookForm
    list_display = ("name", "tenant", "path", "agent_name", "enabled", "deliveries_link")
    list_select_related = ("tenant", "agent")
    search_fields = ("name", "tenant__name")
    ordering = ("tenant__name", "name")
    readonly_fields = ("path", "key", "deliveries_link")

    @admin.display(description="agent", ordering="agent")
    def agent_name(self, hook: Webhook) -> str | None:
        return _format_agent(hook.agent) if hook.agent else None

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        signature = ("secret", "signature_algorithm", "signature_header")
        return (
            (None, {"fields": ("tenant", "name", "enabled", *(("path", "key", "deliveries_link") if obj else ()))}),
            ("Task", {"fields": ("events", "agent", "goal", "priority")}),
            ("Request", {"fields": ("method", *signature, "id_header", "event_header", "deduplicate_bodies")}),
        )


@admin.register(HookDelivery)
class HookDeliveryAdmin(DeliveryLogAdmin):
    endpoint_field = "webhook"
    list_display = (
        "created_at",
        "tenant_name",
        "webhook",
        "event",
        "outcome_badge",
        "reason",
        "repeats",
        "replayed_by",
    )
    list_filter = ("outcome", "verified", "webhook__tenant")
    search_fields = ("=delivery_id", "event", "webhook__name")
    actions = ("replay",)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        populated_fields = [name for name in ("reason", "task", "replayed_by") if getattr(obj, name, None)]
        return (
            ("tenant_name", "webhook"),
            ("event", "delivery_id"),
            ("outcome_badge", "verified"),
            ("created_at", "repeats"),
            *populated_fields,
            "render_body",
        )

    @display(
        description="outcome", label={"accepted": "success", "ping": "info", "filtered": "info", "refused": "danger"}
    )
    def outcome_badge(self, delivery: HookDelivery) -> str:
        return delivery.outcome

    @admin.display(description="body, with secrets masked")
    def render_body(self, delivery: HookDelivery) -> str:
        if not delivery.verified:
            return "Not kept, because its signature was not verified."
        return render_redacted_body(delivery.webhook.tenant_id, delivery.body)

    @admin.action(description="Replay as new tasks")
    def replay(self, request: HttpRequest, deliveries: QuerySet[HookDelivery]) -> None:
        self.apply_action(request, deliveries, intake.replay_delivery, "replayed")
