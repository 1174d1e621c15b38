"""Finds the audited edit that most likely changed a part of the prompt."""

from datetime import datetime
from typing import Any

from django.db.models import Q

from analytics.models import LlmCall
from analytics.models.misses import MissCause
from tenants.models import AuditEntry

_MAX_CANDIDATES = 50
# For each cause: the audited object types that affect that part of the prompt, and their relevant fields (empty for
# all).
_SOURCES: dict[MissCause, dict[str, tuple[str, ...]]] = {
    MissCause.INSTRUCTIONS_CHANGED: {"agents.agent": ("instructions",)},
    MissCause.BRAND_CHANGED: {"agents.brand": ()},
    MissCause.REFERENCE_CHANGED: {"agents.playbook": (), "agents.strategy": (), "agents.product": ()},
    MissCause.TOOLS_CHANGED: {
        "agents.agent": ("tool_policy", "config"),
        "agents.mcpserver": (),
        "routing.agentrouting": ("tool_schemas", "scripts"),
        "tenants.secret": ("name",),
        "tenants.tenant": ("tool_policy", "enabled_plugins"),
    },
}
_AGENT_SCOPED_TYPES = ("agents.agent", "routing.agentrouting")


def find_likely_edit(call: LlmCall, cause: MissCause, since: datetime) -> AuditEntry | None:
    """Return the last edit matching `cause` between `since`, when the cached prompt was built, and `call`, or None."""
    entries = AuditEntry.objects.filter(
        ~Q(object_type__in=_AGENT_SCOPED_TYPES) | Q(object_id=str(call.agent_id)),
        tenant=call.tenant_id,
        object_type__in=_SOURCES[cause],
        created_at__range=(since, call.created_at),
    )
    newest = entries.order_by("-created_at", "-pk")[:_MAX_CANDIDATES]
    return next((entry for entry in newest if _affects_prompt(entry, cause)), None)


def _affects_prompt(entry: AuditEntry, cause: MissCause) -> bool:
    if entry.action == "profile_reset":
        return cause == MissCause.TOOLS_CHANGED
    if entry.object_type == "agents.mcpserver":
        return entry.action != "called"
    before, after = _extract_prompt_state(entry.before), _extract_prompt_state(entry.after)
    if fields := _SOURCES[cause][entry.object_type]:
        return any(before.get(name) != after.get(name) for name in fields)
    return any(state and not state.get("archived") and state.get("status") != "draft" for state in (before, after))


def _extract_prompt_state(snapshot: Any) -> dict[str, Any]:
    """Return the audited fields of `snapshot`. For a routing policy, return only its efficiency settings, which can
    change a prompt.
    """
    state: dict[str, Any] = snapshot or {}
    return dict(state["policy"].get("efficiency", {})) if "policy" in state else state
