"""Base admin classes for inbound hooks, outbound callbacks and their deliveries."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html

from common.admin.large_tables import LargeTableAdmin
from common.errors import ApiError
from common.json_values import parse_json
from runtime.text.strings import truncate_text
from tenants.admin.audited import TenantOwnedAdmin
from tenants.audit import Actor
from tenants.redaction import build_tenant_redactor

MAX_SHOWN_CHARACTERS = 50_000
# For a larger body, only the beginning is redacted, as text, because redacting megabytes of JSON takes seconds.
_MAX_PARSED_CHARACTERS = 200_000


def render_redacted_body(tenant_id: Any, body: str) -> str:
    """Render `body` with secrets masked. JSON is parsed first, because its field names help to identify secrets."""
    redactor = build_tenant_redactor(tenant_id)
    with suppress(ValueError):
        if len(body) <= _MAX_PARSED_CHARACTERS and isinstance(value := parse_json(body), dict | list):
            return _render_code_block(json.dumps(redactor.redact_json(value), indent=2, ensure_ascii=False))
    return _render_code_block(redactor.preview_text(body, MAX_SHOWN_CHARACTERS))


def _render_code_block(text: str) -> str:
    return format_html('<pre class="kn-code">{}</pre>', truncate_text(text, MAX_SHOWN_CHARACTERS))


class EndpointAdmin(TenantOwnedAdmin):
    """Admin for a hook or a callback, with a link to its deliveries."""

    list_filter = ("tenant", "enabled")

    @admin.display(description="log")
    def deliveries_link(self, endpoint: Any) -> str:
        url = reverse(f"admin:webhooks_{endpoint.deliveries.model._meta.model_name}_changelist")
        link = '<a class="text-primary-600 dark:text-primary-500" href="{}?{}__id__exact={}">Deliveries</a>'
        return format_html(link, url, self.opts.model_name, endpoint.pk)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Allow the deletion to cascade to the deliveries, which cannot be deleted individually."""
        return (
            [f"{endpoint}, with its deliveries" for endpoint in objs],
            {self.opts.verbose_name_plural: len(objs)},
            set(),
            [],
        )


class DeliveryLogAdmin(LargeTableAdmin):
    """Admin for deliveries. The detail page has a button for the list's single action."""

    # The name of the foreign key to the delivery's hook or callback.
    endpoint_field: str
    ordering = ("-created_at",)
    # Prefetched instead, because with a join the database sorts all of the tenant's rows.
    list_select_related = ()
    change_form_outer_before_template = "admin/webhooks/delivery_action.html"  # type: ignore[assignment]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request)
        return rows.defer("body").prefetch_related(f"{self.endpoint_field}__tenant")

    @admin.display(description="organisation")
    def tenant_name(self, delivery: Any) -> str:
        return str(getattr(delivery, self.endpoint_field).tenant)

    def apply_action(
        self, request: HttpRequest, rows: QuerySet[Any], action: Callable[[Actor, Any], object], success_text: str
    ) -> None:
        """Call `action` for each of `rows`, oldest first, and report the results. A rejected row does not stop the
        rest.
        """
        success_count, error_messages = 0, set()
        for pk in list(rows.order_by("created_at").values_list("pk", flat=True)):
            try:
                action(Actor.from_request(request), self.model.objects.get(pk=pk))
                success_count += 1
            except ApiError as error:
                error_messages.add(error.message)
        if success_count:
            messages.success(
                request, f"{success_count} {'delivery' if success_count == 1 else 'deliveries'} {success_text}."
            )
        for message in sorted(error_messages):
            messages.error(request, message)
