"""The approvals page, where staff approve or deny tool calls for any tenant."""

from itertools import chain
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST

from agents.admin.pages import redirect_to_next_url, render_admin_page, render_approval_arguments
from agents.lifecycle.approvals import MAX_REASON_CHARACTERS, decide_approval
from agents.models import Approval
from agents.models.approvals import ApprovalStatus
from common.admin.base import ReadOnlyAdmin, render_json_block
from common.errors import ApiError, InvalidField
from common.json_values import parse_json
from tenants.audit import Actor

_PAGE_SIZE = 25


class DecisionForm(forms.Form):
    reason = forms.CharField(required=False, max_length=MAX_REASON_CHARACTERS)
    arguments = forms.CharField(required=False)

    def parse_arguments(self) -> dict[str, Any] | None:
        if not (text := self.cleaned_data["arguments"]):
            return None
        try:
            arguments = parse_json(text)
        except ValueError as error:
            raise InvalidField("arguments", f"This is not valid JSON: {error}.") from None
        if not isinstance(arguments, dict):
            raise InvalidField("arguments", "Must be an object.")
        return arguments


@admin.register(Approval)
class ApprovalAdmin(ReadOnlyAdmin):
    def get_queryset(self, request: HttpRequest) -> QuerySet[Approval]:
        return Approval.objects.select_related("tenant", "task__agent").defer("task__context")

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self.decision_view))
        statuses_by_verb = {"approve": ApprovalStatus.APPROVED, "deny": ApprovalStatus.DENIED}
        custom_urls = [
            path(f"<uuid:pk>/{verb}/", view, {"status": status}, name=f"agents_approval_{verb}")
            for verb, status in statuses_by_verb.items()
        ]
        return [*custom_urls, *super().get_urls()]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> TemplateResponse:
        """List the pending approvals by expiry or, with `show=past`, the others, newest first."""
        rows, show_past = self.get_queryset(request), request.GET.get("show") == "past"
        if show_past:
            rows = rows.exclude(status=ApprovalStatus.PENDING).order_by("-created_at")
        else:
            rows = rows.filter(status=ApprovalStatus.PENDING).order_by("expires_at")
        page = Paginator(rows, _PAGE_SIZE).get_page(request.GET.get("page"))
        return self._render_cards(request, list(page), page=page, show="past" if show_past else "waiting")

    def changeform_view(self, request: HttpRequest, object_id: str | None = None, *args: Any) -> HttpResponse:
        if (approval := self.get_object(request, object_id or "")) is None:
            raise Http404
        return self._render_cards(request, [approval])

    def _render_cards(
        self, request: HttpRequest, approvals: list[Approval], rejected_text: str = "", **context: Any
    ) -> TemplateResponse:
        cards = [
            (approval, render_approval_arguments(approval, rejected_text), render_json_block(approval.edited_arguments))
            for approval in approvals
        ]
        context |= {"cards": cards, "max_reason_length": MAX_REASON_CHARACTERS}
        return render_admin_page(request, "agents/tools/approvals.html", "Approvals", Approval, **context)

    def decision_view(self, request: HttpRequest, pk: Any, status: ApprovalStatus) -> HttpResponse:
        approval, form = get_object_or_404(Approval, pk=pk), DecisionForm(request.POST)
        try:
            if not form.is_valid():
                raise ApiError(f"Nothing was decided. {' '.join(map(str, chain(*form.errors.values())))}")
            arguments = form.parse_arguments() if status == ApprovalStatus.APPROVED else None
            decide_approval(Actor.from_request(request), approval, status, form.cleaned_data["reason"], arguments)
            messages.success(request, f"The call to {approval.tool} was {status}.")
        except InvalidField as error:
            # A redirect would discard the edit, and another click on Approve would then approve the original.
            messages.error(request, f"Nothing was decided. {error.message}")
            return self._render_cards(request, [approval], form.cleaned_data["arguments"])
        except ApiError as error:
            messages.error(request, error.message)
        return redirect_to_next_url(request, "admin:agents_approval_changelist")
