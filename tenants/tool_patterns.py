"""Warnings about patterns that match none of a tenant's tools."""

from dataclasses import dataclass
from typing import Any

from django.dispatch import Signal

from runtime.tools.executor import ToolExecutor
from runtime.tools.patterns import find_unmatched_patterns
from runtime.tools.policy import ApprovalRules, ToolPolicy
from tenants.models import Tenant

# Sent with `tenant`; each receiver returns a list of tools. A signal, because this app cannot import `agents`.
tools_requested = Signal()


@dataclass(frozen=True)
class PatternWarning:
    field: str
    pattern: str
    message: str
    code: str = "unmatched_pattern"


def find_pattern_warnings(tenant: Tenant, tool_policy: Any, approval: Any = None) -> list[PatternWarning]:
    rules_by_field: dict[str, ToolPolicy | ApprovalRules] = {
        "tool_policy": ToolPolicy.parse(tool_policy),
        "approval": ApprovalRules.parse(approval),
    }
    pattern_lists = [
        (f"{field}.{list_name}", patterns, list_name in ("deny", "require"))
        for field, rules in rules_by_field.items()
        for list_name, patterns in rules.get_pattern_lists().items()
        if patterns
    ]
    if not pattern_lists:
        return []
    responses: list[tuple[Any, Any]] = tools_requested.send(Tenant, tenant=tenant)
    tools = [tool for _, received_tools in responses for tool in received_tools]
    names = {name for tool in tools for name in tool.names}
    executor = ToolExecutor(tools)
    names_by_wire_name = {wire_name: tool.name for tool in tools for wire_name in executor.get_wire_names(tool)}
    warnings = []
    for field, patterns, matches_wire_names in pattern_lists:
        candidates = names.union(names_by_wire_name) if matches_wire_names else names
        for pattern in find_unmatched_patterns(patterns, candidates):
            message = f"{field}: '{pattern}' matches no tool."
            if name := names_by_wire_name.get(pattern):
                message += f" This list takes the registered name, '{name}'."
            warnings.append(PatternWarning(field, pattern, message))
    return warnings
