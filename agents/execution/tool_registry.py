"""Every tool that is registered for a tenant. Which of them a task may use is the executor's decision."""

from collections.abc import Container
from functools import cache

from agents.execution.delegation import load_delegation_tools
from agents.mcp.settings import build_ssrf_guard
from agents.mcp.tools import load_server_tools
from agents.models import Agent
from agents.records.tools import RECORD_TOOLS
from common.plugins import get_plugins
from runtime.tools.base import Tool
from runtime.tools.fetch import build_http_fetch_tool


@cache
def _get_fetch_tool() -> Tool:
    return build_http_fetch_tool(build_ssrf_guard())


def list_plugin_tools(plugin_ids: Container[str]) -> list[Tool]:
    return [tool for plugin in get_plugins().values() if plugin.id in plugin_ids for tool in plugin.tools]


def list_registered_tools(agent: Agent) -> list[Tool]:
    """Return the tools registered for `agent`. If two have the same name, the first takes precedence.

    This runs on every claim, so it contacts no server. Disabled plugins are omitted, because a plugin's tool names may
    be confidential to another tenant.
    """
    return [
        *RECORD_TOOLS,
        *load_delegation_tools(agent),
        _get_fetch_tool(),
        *list_plugin_tools(agent.tenant.enabled_plugins),
        *load_server_tools(agent.tenant_id),
    ]
