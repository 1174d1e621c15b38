"""Saves and deletes a tenant's agents, keeping exactly one as the default."""

from collections.abc import Iterable

from django.db import transaction
from django.utils import timezone

from agents.models import Agent
from agents.profiles import delete_profile
from common.dependents import DependentWarning, build_warnings, find_dependents, find_unassigned_dependents
from common.errors import Conflict, NotFound
from tenants import audit
from tenants.audit import Actor
from tenants.models import Tenant


def _lock_default_agent(agent: Agent) -> Agent | None:
    """Lock `agent`'s tenant until the transaction ends, and return the tenant's default agent."""
    Tenant.objects.select_for_update(no_key=True).get(pk=agent.tenant_id)
    if not agent._state.adding and not Agent.objects.filter(pk=agent.pk).exists():
        raise NotFound("This agent has been deleted.")
    return Agent.objects.filter(tenant=agent.tenant_id, is_default=True).first()


@transaction.atomic
def save_agent(actor: Actor, agent: Agent, fields: Iterable[str] = ()) -> list[DependentWarning]:
    """Save `fields` of `agent`. If it becomes the default, return a warning for each dependent that now runs on it."""
    fields, moved_dependents = list(fields), []
    default = _lock_default_agent(agent)
    if default and (agent._state.adding or "is_default" in fields):
        if agent == default and not agent.is_default:
            raise Conflict("An organisation needs a default agent. Make another agent the default instead.")
        if agent != default and agent.is_default:
            audit.update_instance(actor, default, {"is_default": False})
            moved_dependents = find_unassigned_dependents(Agent, agent.tenant_id)
    audit.save_instance(actor, agent, fields)
    consequence = f"names no agent, so it now runs on '{agent}', under that agent's tool policy and approval rules"
    return build_warnings(moved_dependents, "default_agent_changed", consequence)


def build_deletion_warnings(agent: Agent) -> list[DependentWarning]:
    consequence = f"is not deleted, but starts no task until it is given an agent other than '{agent}'"
    return build_warnings(find_dependents(agent), "agent_deleted", consequence)


@transaction.atomic
def delete_agent(actor: Actor, agent: Agent) -> list[DependentWarning]:
    """Soft-delete `agent`, delete its profile and return a warning for each dependent.

    Dependents keep referring to the deleted agent, so none falls back to the default.
    """
    if agent == _lock_default_agent(agent):
        raise Conflict("The default agent cannot be deleted. Make another agent the default first.")
    audit.update_instance(actor, agent, {"deleted_at": timezone.now()}, action="deleted")
    delete_profile(agent.pk)
    return build_deletion_warnings(agent)
