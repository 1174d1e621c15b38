"""Injects miss causes in random order into agents of random sizes. `pytest -s` prints the accuracy."""

import random
from collections import Counter

from agents.models.agent import get_or_create_default_agent
from routing.cooldowns import filter_active_cooldowns
from runtime.simulator import Fail
from tenants import audit
from tests.service.factories import ACTOR, TenantFactory, create_api_client
from tests.service.misses.test_causes import diagnose_causes, set_routing_policy
from tests.service.misses.workload import PROVIDERS, Workload, generate_text

SEEDS = [1]


def build_injections(workload, model, rng):
    def make_edit_action(record, field):
        return lambda: audit.update_instance(
            ACTOR, record, {field: f"{getattr(record, field)} {generate_text(5, rng.random())}"}
        )

    return {
        "": lambda: workload.advance_time(rng.randrange(200)),
        "expired": lambda: workload.advance_time(rng.randrange(1900, 90_000)),
        "instructions_changed": make_edit_action(workload.agent, "instructions"),
        "brand_changed": make_edit_action(workload.brand, "writing_guidance"),
        "reference_changed": make_edit_action(workload.playbook, "content"),
        "tools_changed": lambda: audit.update_instance(ACTOR, workload.agent, {"tool_policy": {"deny": ["segment.*"]}}),
        "unexplained": workload.simulator.drop_cache,
    }


def run_trial(simulator, model, rng):
    """Yield the injected cause and the diagnosed cause of every call."""
    tenant = TenantFactory()
    sizes = rng.choice([300, 900, 2500]), rng.choice([10, 200, 1500])
    workload = Workload(simulator, create_api_client(tenant), get_or_create_default_agent(tenant), *sizes)
    fallback_model = rng.choice([candidate for candidate in PROVIDERS if candidate != model])
    set_routing_policy(workload.agent, model, [fallback_model])
    # Grok's cache does not reach from one task to another.
    conversation = {"conversation_id": "chat"} if model == "grok-4.6" or rng.random() < 0.5 else {}

    def run_and_diagnose(injected, *steps):
        reads = rng.randrange(3)
        diagnosed = diagnose_causes(workload.run(*steps, reads=reads, synthesize=False, **conversation))
        return zip([injected] + [""] * (len(diagnosed) - 1), diagnosed, strict=True)

    simulator.drop_cache()
    yield from run_and_diagnose("first_use")
    injections = list(build_injections(workload, model, rng).items())
    for cause, inject in rng.sample(injections, len(injections)):
        inject()
        yield from run_and_diagnose(cause)
    yield from run_and_diagnose("fallback", Fail("overloaded"), "Done.")
    filter_active_cooldowns().delete()


def test_at_least_95_percent_of_injected_causes_are_diagnosed_correctly(db, simulator, use_providers):
    use_providers(*PROVIDERS.values())
    outcomes = Counter(
        (model, *pair)
        for seed in SEEDS
        for model in PROVIDERS
        for pair in run_trial(simulator, model, random.Random(f"{seed} {model}"))
    )
    injected = sum(count for (_, cause, _), count in outcomes.items() if cause)
    correct_count = sum(count for (_, cause, diagnosed), count in outcomes.items() if cause and cause == diagnosed)
    mismatches = {key: count for key, count in outcomes.items() if key[1] != key[2]}
    print(f"{correct_count} of {injected} diagnosed correctly, among {outcomes.total()} calls. Wrong: {mismatches}")
    assert correct_count >= 0.95 * injected, mismatches
    assert not [key for key in mismatches if not key[1]], "A call with no injected cause was diagnosed as a miss."
