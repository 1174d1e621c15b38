from typing import Any

from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.template.response import TemplateResponse
from django.utils.http import url_has_allowed_host_and_scheme

from agents.models import Approval
from agents.models.approvals import ApprovalStatus
from common.admin.base import format_visible_json, render_json_block


def render_admin_page(
    request: HttpRequest, template: str, title: str, model: type[Model] | None, **context: Any
) -> TemplateResponse:
    """Render `template` in the admin's layout, with the navigation of `model` if there is one."""
    request.current_app = admin.site.name
    site_context = admin.site.each_context(request) | {"title": title, "opts": model and model._meta}
    return TemplateResponse(request, template, site_context | context)


def redirect_to_next_url(request: HttpRequest, default_url_name: str, *url_arguments: object) -> HttpResponse:
    """Redirect to the form's `next` field if it is a local path, and otherwise to `default_url_name`."""
    next_url = request.POST.get("next", "")
    is_local_url = next_url.startswith("/") and url_has_allowed_host_and_scheme(next_url, allowed_hosts=None)
    return redirect(next_url) if is_local_url else redirect(default_url_name, *url_arguments)


def render_approval_arguments(approval: Approval, rejected_text: str = "") -> str:
    """Render the arguments and, while `approval` is pending, an editor that belongs to the form `approval-<id>`.

    With `rejected_text`, the editor is open and contains that text.
    """
    block = render_json_block(approval.arguments)
    if approval.status != ApprovalStatus.PENDING:
        return block
    text = rejected_text or format_visible_json(approval.arguments)
    context = {"approval": approval, "block": block, "text": text, "row_count": min(text.count("\n") + 1, 20)}
    return render_to_string("agents/tools/arguments.html", context | {"is_open": bool(rejected_text)})
