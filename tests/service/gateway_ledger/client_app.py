"""Makes calls as the gateway does, without HTTP."""

from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

from django.db.models import F

from analytics.ledger.reservations import DatabaseLedger
from analytics.ledger.scope import BudgetScope
from analytics.misses.lifetimes import load_long_cache_choices
from analytics.models import LlmCall
from gateway.cache_metrics import build_cache_metrics
from routing.catalogue import get_tenant_router
from runtime.messages import AssistantMessage, UserMessage
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.router import Terms
from runtime.toolset import ToolSchema, ToolSet
from tests.service.misses.workload import generate_text

SONNET = "claude-sonnet-5"


def build_tools(*names):
    return ToolSet.of(ToolSchema.of(name, generate_text(200), {"type": "object"}) for name in names)


def build_ledger(agent, user=""):
    return DatabaseLedger(BudgetScope(agent.tenant_id, agent.pk, None, user, 3, f"req_{uuid4().hex}"))


def advance_time(simulator, seconds):
    simulator.advance(seconds)
    LlmCall.objects.update(created_at=F("created_at") - timedelta(seconds=seconds))


class ClientApp:
    """An app with its own system prompt, tools and one conversation."""

    def __init__(self, agent, system_words=2_000, user=""):
        self.agent, self.user = agent, user
        self.layers, self.tools = (generate_text(system_words, system_words),), ToolSet()
        self.messages, self.models = [], (SONNET,)

    def send_turn(self, word_count=600, **fields):
        """Extend the conversation by one question and its reply, and return the successful call."""
        self.messages.append(UserMessage(f"{uuid4().int} {generate_text(word_count)}"))
        long_cache = load_long_cache_choices(self.agent.pk).get("gateway", {})
        request = ModelRequest(
            tuple(self.messages), self.layers, self.tools, cache="full", phase="gateway", long_cache=long_cache
        )
        request = replace(request, **fields)
        request = replace(request, cache_metrics=build_cache_metrics(request, self.agent.tenant_id))
        router = get_tenant_router(self.agent.tenant_id, self.agent.pk)
        assert router.complete(request, Chain(self.models), Terms(build_ledger(self.agent, self.user))).success
        self.messages.append(AssistantMessage(f"Reply {uuid4().int}."))
        return LlmCall.objects.latest("pk")
