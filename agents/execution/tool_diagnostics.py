"""Tool permission diagnostics. Each decision comes from the `ToolExecutor` that a task would use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.conf import settings
from django.dispatch import receiver

from agents.execution.access import build_agent_access
from agents.execution.delegation import build_delegation_tools
from agents.execution.tool_registry import list_plugin_tools, list_registered_tools
from agents.mcp.tools import hide_unreachable_servers
from agents.models import Agent
from agents.models.agent import get_or_create_default_agent
from common.plugins import get_plugins
from runtime.agent.prompt import build_kernel_tools
from runtime.catalogue import load_catalogue
from runtime.policy import RoutingPolicy
from runtime.tools.base import Tool, ToolContext
from runtime.tools.executor import AccessDecision, ToolExecutor
from runtime.tools.policy import ToolPolicy
from tenants.models import ApiKey, Secret, Tenant
from tenants.tool_patterns import tools_requested


@dataclass(frozen=True)
class ToolDiagnosis:
    name: str
    # None when no tool has the name.
    tool: Tool | None
    decision: AccessDecision


@cache
def _load_platform_policy(models_file: str) -> ToolPolicy:
    return load_catalogue(models_file).tool_policy


def build_agent_executor(
    agent: Agent, key: ApiKey | None = None, context: Mapping[str, Any] | None = None, *, for_staff: bool = False
) -> ToolExecutor:
    """Return the executor that a task of `agent` would get if it were submitted now with `key` and `context`."""
    access = build_agent_access(
        agent,
        platform=_load_platform_policy(settings.KERNOVA_MODELS_FILE),
        secret_names=set(Secret.objects.filter(tenant=agent.tenant_id).values_list("name", flat=True)),
        key=key,
        context=context,
    )
    tools = [*list_registered_tools(agent), *list_plugin_tools(get_plugins() if for_staff else ())]
    return ToolExecutor(tools, lambda: access, ToolContext(str(agent.tenant_id), str(agent.pk)))


def diagnose_tool_access(
    agent: Agent,
    key: ApiKey | None = None,
    context: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    for_staff: bool = False,
) -> list[ToolDiagnosis]:
    """Return the access decision for the tool `name`, or for every tool in name order.

    `for_staff` includes the tools of disabled plugins.
    """
    executor = build_agent_executor(agent, key, context, for_staff=for_staff)
    hide_unreachable_servers(executor)
    tools = executor.tools | {tool.name: tool for tool in build_kernel_tools({}, RoutingPolicy())}
    selected_tools = (
        {name: tools.get(name) or executor.find_tool(name)} if name is not None else dict(sorted(tools.items()))
    )
    return [
        ToolDiagnosis(tool.name if tool else requested_name, tool, executor.check_access(tool))
        for requested_name, tool in selected_tools.items()
    ]


@receiver(tools_requested)
def _list_tenant_tools(tenant: Tenant, **_: Any) -> list[Tool]:
    """Return all of the tenant's tools, including `agent.*`, which a tenant with one agent is not offered yet."""
    built_in_tools = [*build_delegation_tools(()), *build_kernel_tools({}, RoutingPolicy())]
    return [*built_in_tools, *list_registered_tools(get_or_create_default_agent(tenant))]
