import math
import time

from django.urls import reverse

from routing.catalogue import get_router
from runtime.fallback.cooldowns import Cooldown
from runtime.messages import UserMessage
from runtime.providers.failures import FailureReason
from runtime.requests import ModelRequest
from runtime.simulator.models import Model

EXAMPLE_POLICY = {
    "loop": {"model": "kimi-k3"},
    "synthesis": {
        "model": "gpt-6-astra",
        "reasoning_effort": "low",
        "max_output_tokens": 16384,
        "timeout_seconds": 180,
    },
    "max_task_cost_cents": 100,
}
HELLO_REQUEST = ModelRequest((UserMessage("Hello"),))


def get_policy_url(agent):
    return f"/api/v1/internal/tenants/{agent.tenant_id}/model-routing/{agent.pk}"


def get_editor_url(agent, view="change"):
    return reverse(f"admin:routing_agentrouting_{view}", args=[agent.pk])


def add_listed_models(simulator, provider, *names, **model_fields):
    """Add the models `names` to the simulated provider's model list."""
    simulator.models |= {(provider, name): Model(name, provider, **model_fields) for name in names}


def start_cooldown(model, reason=FailureReason.RATE_LIMIT, seconds=math.inf, *, whole_credential=False):
    router = get_router()
    scope = router.get_candidate(model).scope
    cooldown = Cooldown(reason, 1, time.time() + seconds, "HTTP 429: Rate limit reached.")
    router.cooldowns.update(scope.credential_scope if whole_credential else scope, lambda _: cooldown)
