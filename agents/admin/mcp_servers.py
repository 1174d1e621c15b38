from collections.abc import Callable, Iterable
from typing import Any

from django.contrib import admin, messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST
from unfold.decorators import display
from unfold.widgets import UnfoldAdminTextareaWidget

from agents.execution.direct_calls import list_offered_tools
from agents.mcp import servers
from agents.mcp.settings import build_masked_transport, build_transport_fields, check_availability
from agents.models import McpServer
from common.admin.base import render_json_block
from common.errors import ApiError
from common.json_values import JsonFormField
from runtime.text.input_errors import InvalidInput
from tenants.admin.audited import TenantOwnedAdmin, UniqueNameForm
from tenants.audit import Actor

_TOOLS_PER_PAGE = 100


class WriteOnlyTextarea(UnfoldAdminTextareaWidget):
    def format_value(self, value: Any) -> str:
        """Never render the value, even in an invalid form, since it may contain a secret."""
        return ""


class McpServerForm(UniqueNameForm):
    transport = JsonFormField(
        json_type=dict,
        required=False,
        widget=WriteOnlyTextarea(attrs={"spellcheck": "false", "autocomplete": "off"}),
        help_text='{"type": "http", "url": "https://example.com/mcp", "headers": {}} or '
        '{"type": "stdio", "command": "mcp-server-git", "args": [], "env": {}}. '
        "Header and env values are never shown again. When editing, leave it empty to keep the stored one.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.instance.managed |= self.instance._state.adding

    def clean(self) -> None:
        server, data = self.instance, self.cleaned_data
        try:
            check_availability(data.get("availability"), managed=server.managed)
        except InvalidInput as error:
            self.add_error("availability", str(error))
        if "transport" in data and (data["transport"] or server._state.adding):
            try:
                transport_values = build_transport_fields(data["transport"], managed=server.managed)
                server.endpoint, server.credentials = transport_values["endpoint"], transport_values["credentials"]
            except InvalidInput as error:
                self.add_error("transport", str(error))


@admin.register(McpServer)
class McpServerAdmin(TenantOwnedAdmin):
    form = McpServerForm
    change_form_outer_before_template: Any = "agents/tools/connection.html"
    change_form_outer_after_template: Any = "agents/tools/listing.html"
    list_display = ("name", "tenant", "show_state", "show_tool_count", "tool_prefix", "managed")
    list_select_related = ("tenant", "listing")
    list_filter = ("tenant", "enabled", "managed")
    search_fields = ("name", "tenant__name")
    ordering = ("tenant__name", "name")
    readonly_fields = ("show_transport", "managed")

    class Media:
        css = {"all": ["kernova/console.css", "kernova/tools.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[McpServer]:
        return servers.query_servers_with_listing().select_related("tenant").order_by(*self.ordering)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        stored_fields = ("managed", "show_transport") if obj else ()
        return ("tenant", "name", "tool_prefix", "enabled", *stored_fields, "transport", "availability")

    @display(description="State", label={"Connected": "success", "Unreachable": "danger"})
    def show_state(self, server: McpServer) -> str:
        if not server.enabled:
            return "Switched off"
        return "Unreachable" if server.last_error else "Connected" if server.connected else "Not connected"

    @admin.display(description="Tools")
    def show_tool_count(self, server: McpServer) -> int | None:
        return server.listing.tool_count if server.connected else None

    @admin.display(description="Stored transport")
    def show_transport(self, server: McpServer) -> str:
        return render_json_block(build_masked_transport(server))

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if server := context["original"]:
            page = Paginator(list_offered_tools(server), _TOOLS_PER_PAGE).get_page(request.GET.get("page"))
            context |= {"state": self.show_state(server), "page": page}
        return super().render_change_form(request, context, *args, **kwargs)

    def response_post_save_add(self, request: HttpRequest, obj: McpServer) -> Any:
        messages.info(request, "Press Connect to read its tools.")
        return redirect("admin:agents_mcpserver_change", obj.pk)

    def save_instance(self, actor: Actor, instance: McpServer, fields: Iterable[str]) -> None:
        servers.save_server(actor, instance, [*fields, *(["endpoint", "credentials"] if "transport" in fields else [])])

    def delete_instance(self, actor: Actor, instance: McpServer) -> None:
        servers.delete_server(actor, instance)

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self.connection_view))
        actions = {"connect": servers.connect_server, "disconnect": servers.disconnect_server}
        custom_urls = [
            path(f"<uuid:pk>/{name}/", view, {"action": action}, name=f"agents_mcpserver_{name}")
            for name, action in actions.items()
        ]
        return [*custom_urls, *super().get_urls()]

    def connection_view(
        self, request: HttpRequest, pk: Any, action: Callable[[Actor, McpServer], None]
    ) -> HttpResponse:
        server = get_object_or_404(McpServer, pk=pk)
        try:
            action(Actor.from_request(request), server)
            messages.success(request, f"{server} is {'connected' if server.connected else 'disconnected'}.")
        except ApiError as error:
            messages.error(request, error.message)
        return redirect("admin:agents_mcpserver_change", pk)
