"""The tool permission diagnostics page: each of an agent's tools, with its access decision."""

from typing import Any

from django import forms
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from unfold.widgets import UnfoldAdminSelectWidget, UnfoldAdminTextInputWidget

from agents.admin.pages import render_admin_page
from agents.execution.tool_diagnostics import ToolDiagnosis, diagnose_tool_access
from agents.models import Agent
from common.forms import LengthLimitedForm
from common.json_values import JsonFormField
from runtime.tools.availability import EnvCondition
from tenants.models import ApiKey

_PAGE_SIZE = 100


class DiagnosticsForm(LengthLimitedForm, forms.Form):
    q = forms.CharField(label="Tool name contains", required=False, widget=UnfoldAdminTextInputWidget)
    key = forms.ModelChoiceField(
        ApiKey.objects.none(), label="Caller's key", required=False, empty_label="None", widget=UnfoldAdminSelectWidget
    )
    context = JsonFormField(
        json_type=dict, label="Task context (JSON)", required=False, widget=UnfoldAdminTextInputWidget
    )

    def __init__(self, agent: Agent, data: Any) -> None:
        super().__init__(data)
        self.fields["key"].queryset = ApiKey.objects.filter(tenant=agent.tenant_id)  # type: ignore[attr-defined]


def render_diagnostics_page(request: HttpRequest, agent_id: Any) -> HttpResponse:
    agent = get_object_or_404(Agent.objects.select_related("tenant"), pk=agent_id)
    form, matches = DiagnosticsForm(agent, request.GET), []
    if form.is_valid():
        query = form.cleaned_data
        diagnoses = diagnose_tool_access(agent, query["key"], query["context"], for_staff=True)
        matches = [diagnosis for diagnosis in diagnoses if query["q"].lower() in diagnosis.name.lower()]
        matches.sort(key=lambda diagnosis: (diagnosis.decision.allowed, not diagnosis.decision.needs_approval))
    page = Paginator(matches, _PAGE_SIZE).get_page(request.GET.get("page"))
    rows = [(diagnosis, _list_missing_variables(diagnosis)) for diagnosis in page]
    allowed_count = sum(diagnosis.decision.allowed for diagnosis in matches)
    context = {"original": agent, "form": form, "page": page, "rows": rows, "allowed_count": allowed_count}
    return render_admin_page(request, "agents/tools/diagnostics.html", f"Tools of {agent}", Agent, **context)


def _list_missing_variables(diagnosis: ToolDiagnosis) -> list[str]:
    """Return the names of the unset environment variables, which only staff may see."""
    return [
        diagnostic.condition.name
        for diagnostic in diagnosis.decision.diagnostics
        if isinstance(diagnostic.condition, EnvCondition)
    ]
