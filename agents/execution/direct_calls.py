"""Lists and calls an MCP server's tools directly, outside any task."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from agents.execution.tool_diagnostics import build_agent_executor
from agents.execution.tool_registry import list_registered_tools
from agents.mcp import connections
from agents.mcp.servers import ServerUnavailableError, refresh_changed_listings
from agents.mcp.tools import CONNECT_TIMEOUT_SECONDS, ServerTool
from agents.models import Agent, McpServer
from agents.models.agent import get_or_create_default_agent
from common.errors import ApiError, Conflict, InvalidField, NotFound
from runtime.text.strings import dump_compact_json
from runtime.tools.availability import AvailabilitySignals, diagnose_availability
from runtime.tools.base import Tool
from runtime.tools.executor import ToolExecutor, ToolOutput
from tenants import audit
from tenants.audit import Actor
from tenants.models import ApiKey, KeyScope
from tenants.redaction import build_tenant_redactor

_MAX_AUDITED_CHARACTERS = 4_000


@dataclass(frozen=True)
class OfferedTool:
    tool: ServerTool
    # The tool that is registered under this name for the tenant. None if the name is reserved.
    registered_tool: Tool | None

    @property
    def problem(self) -> str:
        """The reason that no agent can use the tool, or an empty string."""
        if self.registered_tool is not self.tool:
            owner = (
                f"the MCP server '{self.registered_tool.server.name}'"
                if isinstance(self.registered_tool, ServerTool)
                else "Kernova"
            )
            return f"The name '{self.tool.name}' is taken by {owner}. Give this server another tool_prefix."
        diagnostics = diagnose_availability(self.tool.availability, AvailabilitySignals())
        return " ".join(diagnostic.message for diagnostic in diagnostics if diagnostic.reason == "tool-unusable")


def list_offered_tools(server: McpServer) -> list[OfferedTool]:
    tools, server_id = list_registered_tools(get_or_create_default_agent(server.tenant)), str(server.pk)
    tools_by_name = ToolExecutor(tools).tools
    own_tools = (tool for tool in tools if isinstance(tool, ServerTool) and tool.server.server_id == server_id)
    return [OfferedTool(tool, tools_by_name.get(tool.name)) for tool in own_tools]


def call_tool_directly(
    actor: Actor, server: McpServer, name: str, arguments: dict[str, Any], agent: Agent, key: ApiKey | None
) -> ToolOutput:
    """Call the tool `name` under the rules that a task of `agent` and `key` would have. `key` is None for staff."""
    if agent.tenant.paused or agent.paused:
        raise Conflict("Staff have paused this organisation or agent.", code="paused")
    refresh_changed_listings(str(server.tenant_id))
    tool, executor = _get_server_tool(server, name), build_agent_executor(agent, key)
    decision = executor.check_access(tool, arguments)
    if not decision.allowed:
        raise ApiError(f"{tool.name} cannot be used. {decision.message}", code="tool_refused", status=403)
    if decision.needs_approval and key and KeyScope.APPROVE not in key.scopes:
        message = f"{decision.message} To call it directly, the key needs the scope approve."
        raise ApiError(message, code="approval_required", status=403)
    if argument_error := tool.schema.find_argument_error(arguments):
        raise InvalidField("arguments", argument_error)
    if errors := connections.find_unreachable_servers([tool.server], CONNECT_TIMEOUT_SECONDS):
        raise ServerUnavailableError(errors[tool.server.server_id])
    redactor = build_tenant_redactor(server.tenant_id)
    arguments_preview = redactor.preview_json(arguments, _MAX_AUDITED_CHARACTERS)
    arguments_preview = (
        arguments_preview if isinstance(arguments_preview, str) else dump_compact_json(arguments_preview)
    )
    # Audited before the call, so that a call that never returns is recorded too.
    audit.record_change(
        actor, "called", server, after={"tool": tool.name, "arguments": arguments_preview, "agent": agent.name}
    )
    output = executor.run_call(tool, arguments, uuid.uuid4().hex, tool.timeout_seconds)
    return replace(output, text=redactor.redact_known_secrets(output.text))


def _get_server_tool(server: McpServer, name: str) -> ServerTool:
    if not server.connected:
        raise Conflict("This MCP server is not connected.", code="server_disconnected")
    offered = list_offered_tools(server)
    match = (
        {entry.tool.name: entry for entry in offered} | {entry.tool.unprefixed_name: entry for entry in offered}
    ).get(name)
    if match is None:
        raise NotFound(f"This MCP server has no tool named '{name}'.")
    if match.problem:
        raise Conflict(match.problem, code="tool_unusable")
    return match.tool
