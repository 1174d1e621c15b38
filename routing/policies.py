"""Reads and changes an agent's routing policy. Every change creates a version and an audit entry."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db import transaction

from agents import round_sql
from agents.models import Agent
from common.errors import ApiError, NotFound
from common.sql import fetch_rows
from routing.catalogue import get_refreshed_router
from routing.models import AgentRouting, PolicyVersion
from runtime.policy import RoutingPolicy
from runtime.text.strings import truncate_text
from tenants import audit
from tenants.audit import Actor


class StaleVersion(ApiError):
    status = 412
    code = "stale_version"


def load_policy(agent_id: UUID) -> tuple[RoutingPolicy, int]:
    """Return the agent's policy and its version, or the default policy and 0 if none is stored."""
    [(policy_json, version)] = fetch_rows(round_sql.select_routing_policy(agent_id)) or [("{}", 0)]
    return parse_stored_policy(policy_json), version


@lru_cache(maxsize=256)
def parse_stored_policy(policy_json: str) -> RoutingPolicy:
    return RoutingPolicy.parse(json.loads(policy_json))


def serialize_policy(policy: RoutingPolicy) -> dict[str, Any]:
    """Return the settings that differ from the defaults as JSON data, with whole-second timeouts as integers."""
    data = policy.model_dump(mode="json", exclude_defaults=True)
    for phase in (data.get("loop", {}), data.get("synthesis", {})):
        if (seconds := phase.get("timeout_seconds")) and seconds.is_integer():
            phase["timeout_seconds"] = int(seconds)
    return data


def save_policy(
    actor: Actor, agent: Agent, data: object, *, expected_version: int | None = None, note: str = ""
) -> AgentRouting:
    """Replace the whole policy. Raise `InvalidInput` for invalid `data`, or `StaleVersion` if the current version is
    not `expected_version`.
    """
    return _store_policy(actor, agent, _validate_policy(data), expected_version, note)


def _validate_policy(data: object) -> dict[str, Any]:
    return serialize_policy(RoutingPolicy.parse(data, get_refreshed_router().catalogue))


def get_routing(agent: Agent) -> AgentRouting:
    """Return the agent's row, or an unsaved one with the defaults. `select_related("routing")` avoids a query."""
    return getattr(agent, "routing", None) or AgentRouting(agent_id=agent.pk, tenant_id=agent.tenant_id)


@transaction.atomic
def _store_policy(
    actor: Actor, agent: Agent, policy: dict[str, Any], expected_version: int | None, note: str
) -> AgentRouting:
    # Lock the agent, because no routing row exists before the first policy is saved.
    if not Agent.objects.select_for_update(no_key=True).filter(pk=agent.pk).first():
        raise NotFound("This agent has been deleted.")
    routing = AgentRouting.objects.filter(pk=agent.pk).first() or AgentRouting(
        agent_id=agent.pk, tenant_id=agent.tenant_id
    )
    if expected_version not in (None, routing.version):
        raise StaleVersion(
            f"The policy of {agent} is at version {routing.version}, not {expected_version}. Nothing was saved."
        )
    if policy != routing.policy:
        before = {"version": routing.version, "policy": routing.policy}
        routing.policy, routing.version = policy, routing.version + 1
        routing.save()
        after = {"version": routing.version, "policy": policy}
        PolicyVersion.objects.create(agent=agent, author=truncate_text(actor.name, 200), note=note, **after)
        audit.record_change(actor, "updated", routing, before=before, after=after | ({"note": note} if note else {}))
    return routing


def revert_policy(actor: Actor, agent: Agent, version: int, *, expected_version: int | None = None) -> AgentRouting:
    """Save an earlier version as the newest. Version 0 is the defaults."""
    earlier = PolicyVersion.objects.filter(agent=agent, version=version).first()
    if version and earlier is None:
        raise NotFound(f"This agent's policy has no version {version}.")
    data = earlier.policy if earlier else {}
    return save_policy(actor, agent, data, expected_version=expected_version, note=f"Reverted to version {version}")


def save_policy_for_agents(actor: Actor, expected_versions: Mapping[Agent, int], data: object) -> None:
    """Save one policy for all agents in `expected_versions`, atomically."""
    policy = _validate_policy(data)
    with transaction.atomic():
        # Lock in sorted order, so that concurrent saves cannot deadlock.
        for agent in sorted(expected_versions, key=lambda agent: agent.pk):
            _store_policy(actor, agent, policy, expected_versions[agent], "")
