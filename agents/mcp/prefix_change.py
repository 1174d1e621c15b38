"""Rejects a change of `tool_prefix` after which a `deny` or `require` pattern would no longer match a tool."""

import json
from collections.abc import Iterator, Sequence

from django.db.models import Model

from agents.models import Agent, McpListing, McpServer
from common.errors import Conflict
from runtime.tools.mcp import ToolListing
from runtime.tools.policy import ApprovalRules, PolicyLayer, ToolPolicy, find_policy_denial
from runtime.toolset import build_wire_names
from tenants.models import ApiKey, Tenant


def _iterate_restrictions(server: McpServer) -> Iterator[tuple[Model, str, Sequence[str]]]:
    agents = list(Agent.objects.filter(tenant=server.tenant_id).only("name", "tool_policy", "approval"))
    owners: list[Tenant | ApiKey | Agent] = [server.tenant, *ApiKey.objects.filter(tenant=server.tenant_id), *agents]
    for owner in owners:
        yield owner, "tool_policy.deny", ToolPolicy.parse(owner.tool_policy).deny
    for agent in agents:
        yield agent, "approval.require", ApprovalRules.parse(agent.approval).get_pattern_lists()["require"]


def _find_matching_pattern(layer: PolicyLayer, prefix: str, unprefixed_name: str) -> str | None:
    name = prefix + unprefixed_name
    denial = find_policy_denial((name, unprefixed_name), [layer], (build_wire_names([name])[name],))
    return denial.pattern if denial else None


def check_prefix_change(server: McpServer, old_prefix: str) -> None:
    if server.tool_prefix == old_prefix or not (stored := McpListing.objects.filter(server=server.pk).first()):
        return
    unprefixed_names = [tool.name for tool in ToolListing.from_json(json.loads(stored.content)).tools]
    for owner, field, patterns in _iterate_restrictions(server):
        layer = PolicyLayer(field, ToolPolicy(deny=tuple(patterns)))
        for unprefixed_name in unprefixed_names if patterns else ():
            pattern = _find_matching_pattern(layer, old_prefix, unprefixed_name)
            if pattern and not _find_matching_pattern(layer, server.tool_prefix, unprefixed_name):
                raise Conflict(
                    f"tool_prefix: '{pattern}' in {field} of the {owner._meta.verbose_name} '{owner}' would no longer "
                    f"match this server's tool '{unprefixed_name}'. Add a pattern for the new name first.",
                    code="rule_depends_on_prefix",
                )
