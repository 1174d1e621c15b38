"""Creates ledger rows directly, for tests of the reports computed from them."""

from decimal import Decimal

from django.utils import timezone

from agents.models import Task
from analytics.models import LlmCall


def make_cache_metrics(prefix="p1", tools="t1", **extra_fields):
    layers = [{"hash": "platform", "tokens": 300}, {"hash": prefix, "tokens": 900}] if prefix else []
    return {"mode": "full", "layers": layers, "tools": tools and {"hash": tools, "tokens": 200}, **extra_fields}


def make_task(agent, status="completed", **fields):
    return Task.objects.create(tenant_id=agent.tenant_id, agent=agent, goal="Do the work.", status=status, **fields)


def make_call(task, **fields):
    """Create a call. Defaults: 1,000 input tokens (600 read, 200 written) and 100 output tokens, for $0.00202."""
    defaults = {
        "created_at": timezone.now(),
        "phase": "loop",
        "provider": "anthropic",
        "model": "claude-sonnet-5",
        "status": "succeeded",
        "billing": "reported",
        "reserved_usd": Decimal("0.05"),
        "cost_usd": Decimal("0.00202"),
        "latency_ms": 800,
        "input_tokens": 1000,
        "cache_read_tokens": 600,
        "cache_write_tokens": 200,
        "output_tokens": 100,
        "input_rate": Decimal(2),
        "cache_read_rate": Decimal("0.2"),
        "cache_write_rate": Decimal("2.5"),
        "cache_write_long_rate": Decimal(4),
        "output_rate": Decimal(10),
        "cache_metrics": make_cache_metrics(),
    }
    return LlmCall.objects.create(tenant_id=task.tenant_id, agent_id=task.agent_id, task=task, **defaults | fields)
