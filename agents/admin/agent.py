from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.views.decorators.http import require_POST

from agents.admin.profile import build_profile_context, reset_profile_view
from agents.admin.tool_diagnostics import render_diagnostics_page
from agents.configuration import build_deletion_warnings, delete_agent, save_agent
from agents.models import Agent
from common.admin.base import show_warnings
from tenants.admin.audited import TenantOwnedAdmin, UniqueNameForm
from tenants.admin.tool_patterns import ToolPolicyAdmin
from tenants.audit import Actor


@admin.register(Agent)
class AgentAdmin(ToolPolicyAdmin, TenantOwnedAdmin):
    form = UniqueNameForm
    change_form_outer_after_template: Any = "agents/tools/profile.html"
    list_display = ("name", "tenant", "role", "show_state", "updated_at", "show_tools_link")
    list_filter = ("tenant", "paused")
    search_fields = ("name", "tenant__name")
    ordering = ("tenant__name", "name")
    readonly_fields = ("id", "show_tools_link", "show_unmatched_patterns")
    fieldsets = (
        (None, {"fields": ("tenant", "name", "id", "role", "is_default", "paused", "description", "instructions")}),
        ("Tools", {"fields": ("show_tools_link", "tool_policy", "approval", "show_unmatched_patterns", "config")}),
    )

    class Media:
        css = {"all": ["kernova/console.css", "kernova/tools.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Agent]:
        return Agent.objects.order_by(*self.ordering)

    def get_urls(self) -> list[URLPattern]:
        diagnostics_url = path(
            "<uuid:agent_id>/tools/", self.admin_site.admin_view(render_diagnostics_page), name="agents_agent_tools"
        )
        reset_view = self.admin_site.admin_view(require_POST(reset_profile_view))
        reset_url = path("<uuid:agent_id>/reset-profile/", reset_view, name="agents_agent_reset_profile")
        return [diagnostics_url, reset_url, *super().get_urls()]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if agent := context["original"]:
            context |= build_profile_context(agent.pk)
        return super().render_change_form(request, context, *args, **kwargs)

    @admin.display(description="state")
    def show_state(self, agent: Agent) -> str | None:
        return ", ".join(["Default"] * agent.is_default + ["Paused"] * agent.paused) or None

    @admin.display(description="Tools")
    def show_tools_link(self, agent: Agent) -> str:
        if agent._state.adding:
            return "-"
        url = reverse("admin:agents_agent_tools", args=[agent.pk])
        return format_html('<a class="text-link" href="{}">Tool permission diagnostics</a>', url)

    def save_instance(self, actor: Actor, instance: Any, fields: Iterable[str]) -> None:
        instance.dependent_warnings = save_agent(actor, instance, fields)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        show_warnings(request, (warning.message for warning in obj.dependent_warnings))

    def delete_instance(self, actor: Actor, instance: Agent) -> None:
        delete_agent(actor, instance)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """List each agent with its dependents' warnings for the confirmation page. Deletion cascades to nothing."""
        outline: list[str | list[str]] = []
        for agent in objs:
            warning_messages = [warning.message for warning in build_deletion_warnings(agent)]
            outline += [str(agent), warning_messages] if warning_messages else [str(agent)]
        return outline, {"agents": len(objs)}, set(), []
