"""Reprices an agent's recent tasks, supplying its saved policy and earlier policy versions."""

from dataclasses import replace

from agents.models import Agent
from analytics.repricing.comparison import Repricing, reprice_tasks
from analytics.repricing.sample import sample_recent_tasks, sum_gateway_calls
from routing.policies import get_routing
from runtime.policy import RoutingPolicy
from runtime.router import Router


def build_cost_preview(router: Router, agent: Agent, draft: RoutingPolicy) -> Repricing:
    sample = sample_recent_tasks(agent)
    # Version 0, the defaults, has no row.
    version_numbers = {sampled_task.task.policy_version or 0 for sampled_task in sample} - {0}
    used_versions = agent.policy_versions.filter(version__in=version_numbers)
    versions = {row.version: RoutingPolicy.parse(row.policy) for row in used_versions}
    saved = RoutingPolicy.parse(get_routing(agent).policy)
    repricing = reprice_tasks(sample, router, agent.role, versions=versions, saved=saved, draft=draft)
    gateway_calls, gateway_cost_usd = sum_gateway_calls(agent)
    return replace(repricing, gateway_calls=gateway_calls, gateway_cost_usd=gateway_cost_usd)
