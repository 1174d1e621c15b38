"""Runs real tasks on the simulator, for the cache-miss and cost-preview tests."""

import itertools
import random
from datetime import timedelta

from django.db.models import F

from agents.models import Brand, Playbook, Task
from analytics.models import LlmCall
from runtime.simulator import Call, Say
from tenants import audit
from tenants.models import AuditEntry
from tests.service.engine import run_task
from tests.service.factories import ACTOR, ProductFactory

PROVIDERS = {
    "claude-sonnet-5": "anthropic",
    "gpt-5.6-terra": "openai",
    "grok-4.6": "xai",
    "kimi-k3": "moonshot",
    "gemini-3.1-pro-preview": "gemini",
}
_TEXT = "steel kettle boils water quickly and the handle stays cool while every order ships within two days"


def generate_text(word_count, seed=0):
    return " ".join(random.Random(seed).choices(_TEXT.split(), k=word_count))


class Workload:
    """An agent with three large prompt layers, whose tasks read products."""

    def __init__(self, simulator, api, agent, layer_words=1500, result_words=700):
        self.simulator, self.api, self.agent = simulator, api, agent
        tenant = agent.tenant
        audit.update_instance(ACTOR, agent, {"instructions": generate_text(layer_words, 1)})
        self.brand = Brand.objects.create(tenant=tenant, name="Acme", writing_guidance=generate_text(layer_words, 2))
        self.playbook = Playbook.objects.create(tenant=tenant, name="Returns", content=generate_text(layer_words, 3))
        self.products = [ProductFactory(tenant=tenant, description=generate_text(result_words, n)) for n in range(8)]
        self._numbers = itertools.count(1)

    def build_read_step(self, product_index, **options):
        return Say(calls=[Call("product_get", {"id": self.products[product_index].pk})], **options)

    def run(self, *steps, reads=2, status="completed", **fields):
        """Run a task with the scripted `steps` and return it. Further requests get the simulator's default reply."""
        self.simulator.script(*steps or [*map(self.build_read_step, range(reads)), generate_text(150)])
        goal = f"Request {next(self._numbers)}: compare our kettles."
        task = run_task(self.api, goal, agent=str(self.agent.pk), **fields)
        assert status in (None, task["status"]), task
        return Task.objects.get(pk=task["id"])

    def advance_time(self, seconds):
        """Advance the simulator's clock by `seconds`, and backdate the stored rows by the same amount."""
        self.simulator.advance(seconds)
        offset = timedelta(seconds=seconds)
        Task.objects.update(created_at=F("created_at") - offset, started_at=F("started_at") - offset)
        for model in (LlmCall, AuditEntry):
            model.objects.update(created_at=F("created_at") - offset)
