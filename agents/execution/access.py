"""Loads the tool policies and approval rules that apply to a task."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from agents.models import Agent
from common.sql import Rows
from runtime.tools.availability import AvailabilitySignals
from runtime.tools.executor import Access
from runtime.tools.patterns import add_valid_prefixes
from runtime.tools.policy import ApprovalRules, PolicyLayer, ToolPolicy
from tenants.models import ApiKey


class _StoredRules(NamedTuple):
    """The stored rules of one task, in the column order of `round_sql.select_tool_rules`."""

    tenant_policy: Any
    plugins: Any
    agent_policy: Any
    approval: Any
    config: Any
    # None for a task that no key submitted.
    key_policy: Any
    context: Mapping[str, Any]


def build_agent_access(
    agent: Agent,
    *,
    platform: ToolPolicy,
    secret_names: Collection[str],
    key: ApiKey | None = None,
    context: Mapping[str, Any] | None = None,
) -> Access:
    """Return the `Access` that a root task of `agent` would have if it were submitted with `key` and `context`."""
    tenant, key_policy = agent.tenant, key.tool_policy if key else None
    agent_rules = agent.tool_policy, agent.approval, agent.config
    rules = _StoredRules(tenant.tool_policy, tenant.enabled_plugins, *agent_rules, key_policy, context or {})
    return _build_access([rules], platform, secret_names)


def _build_access(lineage: Sequence[_StoredRules], platform: ToolPolicy, secret_names: Collection[str]) -> Access:
    """Combine the rules of `lineage`, root first.

    A sub-agent inherits its ancestors' rules rather than a list of tool names, so it never has more access than they
    do.
    """
    *ancestors, task = lineage
    agent_layer = _build_policy_layer("agent", task.agent_policy)
    inherited = tuple(_build_policy_layer("parent task", ancestor.agent_policy) for ancestor in ancestors)
    signals = AvailabilitySignals(secret_names, os.environ, task.config, task.plugins, task.context)
    return Access(
        layers=(
            PolicyLayer("platform", platform),
            _build_policy_layer("tenant", task.tenant_policy),
            agent_layer,
            *([] if task.key_policy is None else [_build_policy_layer("key", task.key_policy)]),
            *inherited,
            *(
                _build_policy_layer("parent task's key", ancestor.key_policy)
                for ancestor in ancestors
                if ancestor.key_policy is not None
            ),
        ),
        agent_layers=(agent_layer, *inherited),
        approval=tuple(_load_approval_rules(owner.approval) for owner in (task, *ancestors)),
        signals=signals,
        inherited_signals=tuple(
            replace(signals, config=ancestor.config, context=ancestor.context) for ancestor in ancestors
        ),
    )


def build_access_loader(
    read_rules: Callable[[], list[Rows]], platform: ToolPolicy, secret_names: Collection[str]
) -> Callable[[], Access]:
    """Return a function that calls `read_rules` each time, and parses the rules only if they changed."""
    cached: tuple[list[Rows], Access] | None = None

    def load_access() -> Access:
        nonlocal cached
        results = read_rules()
        if cached is None or cached[0] != results:
            lineage = [_StoredRules(*(json.loads(column or "null") for column in row)) for (row,) in results]
            cached = results, _build_access(lineage, platform, secret_names)
        return cached[1]

    return load_access


def _build_policy_layer(name: str, policy: Any) -> PolicyLayer:
    parsed = ToolPolicy.parse(policy)
    return PolicyLayer(name, replace(parsed, deny=add_valid_prefixes(parsed.deny)))


def _load_approval_rules(approval: Any) -> ApprovalRules:
    parsed = ApprovalRules.parse(approval)
    globs = add_valid_prefixes(rule for rule in parsed.require if isinstance(rule, str))
    return replace(parsed, require=(*globs, *(rule for rule in parsed.require if not isinstance(rule, str))))
