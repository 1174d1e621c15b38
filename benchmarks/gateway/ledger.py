"""Kernova's side of the benchmark in the database: its tenant, its ledger and the periodic jobs that read it."""

import time

from agents.models import Agent
from analytics.misses.job import diagnose_calls
from analytics.models import LlmCall
from analytics.models.ledger import CallStatus
from analytics.reports.rollup import roll_up_calls
from benchmarks.gateway.client import InvalidRun
from benchmarks.gateway.protocols import PROTOCOLS
from routing.catalogue import get_router
from routing.models import AgentRouting
from runtime.billing.attempts import CostSource
from tenants.accounts import create_tenant
from tenants.audit import Actor


def create_gateway_key() -> str:
    """Create a tenant with daily and monthly caps and an agent named after each upstream model. Return its key."""
    tenant, api_key = create_tenant(Actor.from_system("benchmark"), "wholesaler")
    tenant.daily_cap_usd = tenant.monthly_cap_usd = 100_000
    tenant.save()
    for protocol in PROTOCOLS.values():
        agent = Agent.objects.create(tenant=tenant, name=protocol.model)
        AgentRouting.objects.create(agent=agent, tenant=tenant, version=1, policy={"loop": {"model": protocol.model}})
    return api_key


def check_ledger(model: str, request_count: int) -> None:
    """Raise `InvalidRun` unless the calls not yet rolled up are `request_count` settled and priced calls to `model`."""
    new_calls = LlmCall.objects.filter(rolled_up=False)
    settled_calls = new_calls.filter(
        phase="gateway", model=model, status=CallStatus.SUCCEEDED, billing=CostSource.REPORTED, cost_usd__gt=0
    )
    if not (row_count := new_calls.count()) == (settled_count := settled_calls.count()) == request_count:
        raise InvalidRun(f"{request_count} requests left {row_count} ledger rows, {settled_count} of them settled.")


def run_periodic_jobs() -> float:
    """Roll up and diagnose the new calls as a worker would, and return the CPU seconds that this took."""
    start_seconds = time.thread_time()
    roll_up_calls()
    diagnose_calls(get_router().catalogue)
    return time.thread_time() - start_seconds
