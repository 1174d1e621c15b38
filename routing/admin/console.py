"""The Model Routing console."""

from itertools import pairwise
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import BadRequest
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern

from agents.models import Agent
from common.admin.widgets import ManyChoicesSelect
from common.errors import ApiError, NotFound
from routing.admin.base import CustomPagesAdmin
from routing.admin.policy_form import PolicyForm, diff_policies
from routing.catalogue import get_refreshed_agent_router, get_refreshed_router
from routing.cost_preview import build_cost_preview
from routing.flags import list_policy_flags
from routing.models import AgentRouting
from routing.policies import StaleVersion, get_routing, revert_policy, save_policy_for_agents, serialize_policy
from routing.status import build_policy_preview
from runtime.catalogue import Catalogue
from runtime.policy import RoutingPolicy, get_tier
from runtime.router import Router
from runtime.text.input_errors import InvalidInput
from tenants.audit import Actor
from tenants.models import Tenant

EDITOR_URL_NAME = "admin:routing_agentrouting_change"
AGENTS_PER_PAGE = 50
VERSIONS_PER_PAGE = 10


class AgentPickerForm(forms.Form):
    tenant = forms.ModelChoiceField(
        Tenant.objects.order_by("name"),
        label="Organisation",
        empty_label="All organisations",
        required=False,
        widget=ManyChoicesSelect,
    )
    agent = forms.ModelChoiceField(
        Agent.objects.none(), empty_label="All agents", required=False, widget=ManyChoicesSelect
    )

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.selected_tenant = self._get_valid_value("tenant")
        agents = Agent.objects.filter(tenant=self.selected_tenant).only("name").order_by("name")
        self.fields["agent"].queryset = agents  # type: ignore[attr-defined]
        self.selected_agent = self._get_valid_value("agent")

    def _get_valid_value(self, name: str) -> Any:
        try:
            return self.fields[name].clean(self.data.get(name))
        except forms.ValidationError:
            return None


def _parse_version(text: str | None) -> int:
    try:
        return int(forms.IntegerField(min_value=0, max_value=2**31 - 1).clean(text))
    except forms.ValidationError:
        raise BadRequest("The form lacks a policy version.") from None


def _get_agent_or_404(agent_id: UUID) -> Agent:
    return get_object_or_404(Agent.objects.select_related("tenant", "routing"), pk=agent_id)


def _filter_sibling_agents(agent: Agent) -> QuerySet[Agent]:
    return Agent.objects.filter(tenant=agent.tenant_id).exclude(pk=agent.pk)


def _parse_checked_agents(request: HttpRequest) -> dict[str, str]:
    """Map the id of each checked agent to its policy version when the page was loaded."""
    return dict(value.partition(":")[::2] for value in request.POST.getlist("also"))


def _build_sibling_rows(request: HttpRequest, agent: Agent) -> list[tuple[str, str, str, bool]]:
    """Return checkbox rows for the tenant's other agents. There may be thousands, and a template renders strings
    several times faster than models and numbers.
    """
    checked_versions, rows = (
        _parse_checked_agents(request),
        _filter_sibling_agents(agent).order_by("name").values_list("pk", "name", "routing__version"),
    )
    return [
        (f"{pk}:{version or 0}", name, f"version {version}" if version else "defaults", str(pk) in checked_versions)
        for pk, name, version in rows
    ]


def _resolve_save_targets(request: HttpRequest, agent: Agent) -> dict[Agent, int]:
    checked_versions = _parse_checked_agents(request)
    siblings = (
        {
            str(sibling.pk): sibling
            for sibling in _filter_sibling_agents(agent).select_related("routing").defer("instructions", "config")
        }
        if checked_versions
        else {}
    )
    targets = {agent: _parse_version(request.POST.get("version"))}
    for agent_id, version in checked_versions.items():
        if agent_id not in siblings:
            raise NotFound(f"{agent.tenant} has no other agent with the id {agent_id}. Nothing was saved.")
        targets[siblings[agent_id]] = _parse_version(version)
    return targets


def _build_agent_summary(catalogue: Catalogue, agent: Agent) -> dict[str, Any]:
    routing = get_routing(agent)
    policy = RoutingPolicy.parse(routing.policy)
    return {
        "agent": agent,
        "version": routing.version,
        "policy": policy,
        "loop_tier": get_tier(catalogue, "loop", agent.role),
        "synthesis_tier": policy.should_synthesize(catalogue, agent.role)
        and get_tier(catalogue, "synthesis", agent.role),
        "budget": policy.get_budget_usd(catalogue),
        "flags": list_policy_flags(catalogue, policy),
    }


def _build_history_context(agent: Agent, page_number: str | None) -> dict[str, Any]:
    page = Paginator(agent.policy_versions.order_by("-version"), VERSIONS_PER_PAGE).get_page(page_number)
    # Add the version before the page, to compute what the page's oldest version changed.
    versions = [*page, agent.policy_versions.filter(version=page[-1].version - 1).first() if page else None]
    rows = [
        (version, list(diff_policies(previous.policy if previous else {}, version.policy)))
        for version, previous in pairwise(versions)
        if version
    ]
    return {"page": page, "history": rows}


def _find_concurrent_changes(agent: Agent, version: int) -> dict[str, Any] | None:
    """Return the latest policy version and its changes since `version`, or None if there is no newer one."""
    if version == get_routing(agent).version:
        return None
    opened, latest = agent.policy_versions.filter(version=version).first(), agent.policy_versions.last()
    if latest is None:
        return None
    return {"latest": latest, "changes": list(diff_policies(opened.policy if opened else {}, latest.policy))}


def _build_preview_context(router: Router, agent: Agent, form: PolicyForm) -> dict[str, Any]:
    invalid = bool(form.errors)
    return {
        "agent": agent,
        "form": form,
        "preview": build_policy_preview(router, form.policy, agent.role, str(agent.tenant_id)),
        "repricing": build_cost_preview(router, agent, form.policy),
        "unsaved": invalid or serialize_policy(form.policy) != get_routing(agent).policy,
    }


@admin.register(AgentRouting)
class RoutingConsole(CustomPagesAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.build_url_pattern("", self.agents_view, "changelist", "GET", "HEAD"),
            self.build_url_pattern("<uuid:agent_id>/", self.editor_view, "change", "GET", "HEAD", "POST"),
            self.build_url_pattern("<uuid:agent_id>/preview/", self.preview_view, "preview", "POST"),
            self.build_url_pattern("<uuid:agent_id>/revert/", self.revert_view, "revert", "POST"),
        ]

    def agents_view(self, request: HttpRequest) -> HttpResponse:
        picker = AgentPickerForm(request.GET)
        if picker.selected_agent:
            return redirect(EDITOR_URL_NAME, picker.selected_agent.pk)
        agents = Agent.objects.select_related("tenant", "routing").order_by("tenant__name", "tenant", "name")
        if picker.selected_tenant:
            agents = agents.filter(tenant=picker.selected_tenant)
        page, catalogue = (
            Paginator(agents, AGENTS_PER_PAGE).get_page(request.GET.get("page")),
            get_refreshed_router().catalogue,
        )
        rows = [_build_agent_summary(catalogue, agent) for agent in page]
        return self.render_page(request, "agents", {"picker": picker, "page": page, "rows": rows})

    def editor_view(self, request: HttpRequest, agent_id: UUID) -> HttpResponse:
        agent = _get_agent_or_404(agent_id)
        router = get_refreshed_agent_router(agent)
        form = PolicyForm(router.catalogue, get_routing(agent).policy, request.POST or None)
        # A form with errors keeps its original version, or its next save would silently overwrite a concurrent change.
        version = (
            _parse_version(request.POST.get("version")) if request.method == "POST" else get_routing(agent).version
        )
        conflict = None
        if form.is_valid():
            try:
                return self._save_policy(request, agent, form.policy)
            except StaleVersion as error:
                messages.error(request, error.message)
                agent = _get_agent_or_404(agent_id)
                conflict, version = _find_concurrent_changes(agent, version), get_routing(agent).version
            except (ApiError, InvalidInput) as error:
                messages.error(request, str(error))
        elif form.is_bound:
            messages.error(request, "Nothing was saved. Correct the marked fields.")
        context = {
            "picker": AgentPickerForm({"tenant": agent.tenant_id, "agent": agent.pk}),
            "version": version,
            "current_version": get_routing(agent).version,
            "conflict": conflict,
            "flags": list_policy_flags(router.catalogue, RoutingPolicy.parse(get_routing(agent).policy)),
            "siblings": _build_sibling_rows(request, agent),
        }
        history = _build_history_context(agent, request.GET.get("page"))
        return self.render_page(request, "editor", context | history | _build_preview_context(router, agent, form))

    def _save_policy(self, request: HttpRequest, agent: Agent, policy: RoutingPolicy) -> HttpResponse:
        targets = _resolve_save_targets(request, agent)
        save_policy_for_agents(Actor.from_request(request), targets, serialize_policy(policy))
        saved_for = agent if len(targets) == 1 else f"{len(targets)} agents"
        messages.success(request, f"Saved for {saved_for}. New tasks use it; running tasks keep their policy.")
        return redirect(EDITOR_URL_NAME, agent.pk)

    def preview_view(self, request: HttpRequest, agent_id: UUID) -> HttpResponse:
        agent = _get_agent_or_404(agent_id)
        router = get_refreshed_agent_router(agent)
        form = PolicyForm(router.catalogue, get_routing(agent).policy, request.POST)
        concurrent_changes = _find_concurrent_changes(agent, _parse_version(request.POST.get("version")))
        return render(
            request,
            "routing/live.html",
            _build_preview_context(router, agent, form) | {"concurrent_changes": concurrent_changes},
        )

    def revert_view(self, request: HttpRequest, agent_id: UUID) -> HttpResponse:
        target_version, expected_version = (
            _parse_version(request.POST.get("to")),
            _parse_version(request.POST.get("version")),
        )
        try:
            revert_policy(
                Actor.from_request(request),
                _get_agent_or_404(agent_id),
                target_version,
                expected_version=expected_version,
            )
            messages.success(
                request, f"Reverted to version {target_version}." if target_version else "The defaults are restored."
            )
        except (ApiError, InvalidInput) as error:
            messages.error(request, f"Not reverted. {error}")
        return redirect(EDITOR_URL_NAME, agent_id)
