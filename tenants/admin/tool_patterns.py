from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html_join

from common.admin.base import show_warnings
from tenants.admin.audited import AuditedAdmin
from tenants.models import Tenant
from tenants.tool_patterns import find_pattern_warnings


def _get_warning_messages(owner: Any) -> list[str]:
    if owner._state.adding or (tenant := owner if isinstance(owner, Tenant) else owner.tenant) is None:
        return []
    warnings = find_pattern_warnings(tenant, owner.tool_policy, getattr(owner, "approval", None))
    return [warning.message for warning in warnings]


class ToolPolicyAdmin(AuditedAdmin):
    """For a model with a `tool_policy`. List `show_unmatched_patterns` among its read-only fields."""

    @admin.display(description="Unmatched patterns")
    def show_unmatched_patterns(self, owner: Any) -> str:
        return format_html_join("", "<p>{}</p>", zip(_get_warning_messages(owner))) or "None"

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        show_warnings(request, _get_warning_messages(obj))
