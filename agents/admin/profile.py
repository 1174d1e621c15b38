"""The section of an agent's page that shows what it has learned, and the view that resets it."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from agents.models import Agent
from agents.profiles import delete_profile, read_profile
from runtime.agent.learning.shapes import build_schema
from runtime.text.tool_signature import format_result_type
from tenants import audit
from tenants.audit import Actor


def build_profile_context(agent_id: UUID) -> dict[str, Any]:
    profile = read_profile(agent_id).profile
    use_shares = profile.compute_use_shares()
    rows = [
        {
            "name": name,
            "use_percent": 100 * use_shares.get(name, 0),
            "is_in_prefix": name in profile.plan.tools,
            "result_type": format_result_type(build_schema(record.result_shape)),
        }
        for name, record in profile.tools.items()
        if name in use_shares or name in profile.plan.tools
    ]
    return {"profile": profile, "profile_rows": rows}


@transaction.atomic
def reset_profile_view(request: HttpRequest, agent_id: UUID) -> HttpResponse:
    agent = get_object_or_404(Agent.objects, pk=agent_id)
    delete_profile(agent.pk)
    audit.record_change(Actor.from_request(request), "profile_reset", agent)
    messages.success(request, f"The profile of {agent} was reset.")
    return redirect("admin:agents_agent_change", agent.pk)
