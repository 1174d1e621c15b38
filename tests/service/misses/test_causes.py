"""Injects each miss cause through real tasks, and checks that it is the only one diagnosed."""

from dataclasses import replace
from decimal import Decimal

import pytest
from django.urls import reverse

from agents import profiles
from analytics.models import CacheMiss
from kernova_site.tasks import diagnose_cache_misses
from routing.cooldowns import filter_active_cooldowns, reset_cooldowns
from routing.models import ProviderCredential
from routing.policies import save_policy
from runtime.agent.learning.profile import PrefixPlan
from runtime.simulator import Fail
from tenants import audit
from tenants.models import AuditEntry
from tests.service.factories import ACTOR
from tests.service.misses.workload import PROVIDERS, Workload, generate_text

EXPLICIT_CACHE_MODELS = ["claude-sonnet-5", "gpt-5.6-terra"]


@pytest.fixture(params=PROVIDERS)
def model(request):
    return request.param


@pytest.fixture
def workload(simulator, use_providers, api, agent, model):
    use_providers(*PROVIDERS.values())
    set_routing_policy(agent, model)
    return Workload(simulator, api, agent)


def set_routing_policy(agent, model, fallbacks=(), **efficiency):
    save_policy(ACTOR, agent, {"loop": {"model": model, "fallbacks": list(fallbacks)}, "efficiency": efficiency})


def diagnose_causes(task, phase="loop"):
    """Diagnose the calls, and return the causes of each successful call of `task`, joined with "+"."""
    diagnose_cache_misses.run()
    calls = task.calls.filter(status="succeeded", phase=phase).order_by("pk")
    return ["+".join(call.misses.order_by("pk").values_list("cause", flat=True)) for call in calls]


def run_turn(workload, *steps, **fields):
    """Run a task in one shared conversation, where every provider's cache applies."""
    return workload.run(*steps, conversation_id="chat", synthesize=False, **fields)


def test_only_the_first_use_misses_while_a_history_grows(workload):
    assert diagnose_causes(run_turn(workload, reads=5)) == ["first_use", "", "", "", "", ""]
    assert diagnose_causes(run_turn(workload)) == ["", "", ""]


def test_a_second_task_hits_the_prefix_unless_the_cache_is_per_conversation(workload, model):
    workload.run(synthesize=False)
    assert diagnose_causes(workload.run(synthesize=False)) == ["first_use" if model == "grok-4.6" else "", "", ""]


def test_an_idle_cache_expires_after_its_own_lifetime(workload, model):
    lifetime = 1800 if model == "gpt-5.6-terra" else 300
    run_turn(workload)
    workload.advance_time(lifetime - 60)
    assert diagnose_causes(run_turn(workload)) == ["", "", ""]
    workload.advance_time(lifetime + 60)
    assert diagnose_causes(run_turn(workload)) == ["expired", "", ""]


@pytest.mark.parametrize("in_conversation", [True, False])
def test_each_changed_part_is_named_and_linked_to_its_edit(workload, model, in_conversation):
    def run():
        return (
            run_turn(workload, reads=1)
            if in_conversation or model == "grok-4.6"
            else workload.run(reads=1, synthesize=False)
        )

    run()
    for cause, record, changes in [
        ("reference_changed", workload.playbook, {"content": generate_text(1500, 11)}),
        ("reference_changed", workload.products[3], {"name": "Copper kettle"}),
        ("brand_changed", workload.brand, {"voice": "Warm"}),
        ("instructions_changed", workload.agent, {"instructions": generate_text(1500, 12)}),
        ("tools_changed", workload.agent, {"tool_policy": {"deny": ["brand.delete"]}}),
    ]:
        audit.update_instance(ACTOR, record, changes)
        edit = AuditEntry.objects.latest("pk")
        audit.update_instance(ACTOR, workload.agent, {"description": f"Not in the prompt: {edit.pk}"})
        task = run()
        assert diagnose_causes(task) == [cause, ""]
        assert CacheMiss.objects.get(call__task=task).edit == edit


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
@pytest.mark.parametrize("is_appended_to_layer_3", [True, False])
def test_a_changed_profile_is_a_change_of_tools(workload, model, admin_client, is_appended_to_layer_3):
    set_routing_policy(workload.agent, model, scripts="always")
    if not is_appended_to_layer_3:
        workload.brand.delete()

    def run_with_planned_tools(*names):
        plan = PrefixPlan(dict.fromkeys(names, f"{{id: integer}} {generate_text(6000)}"))
        profiles.update_stored_profile(workload.agent, 0, lambda profile: replace(profile, task_count=4, plan=plan))
        return workload.run(reads=0, synthesize=False)

    run_with_planned_tools()
    assert diagnose_causes(run_with_planned_tools("product.get")) == ["tools_changed"]
    admin_client.post(reverse("admin:agents_agent_reset_profile", args=[workload.agent.pk]))
    task = run_with_planned_tools("brand.get")
    assert diagnose_causes(task) == ["tools_changed"]
    assert CacheMiss.objects.get(call__task=task).edit.action == "profile_reset"


def test_a_fallback_starts_cold(workload, model):
    fallback_model = "kimi-k3" if model == "claude-sonnet-5" else "claude-sonnet-5"
    set_routing_policy(workload.agent, model, [fallback_model])
    task = workload.run(
        workload.build_read_step(0), Fail("overloaded"), workload.build_read_step(1), "Done.", synthesize=False
    )
    assert diagnose_causes(task) == ["first_use", "fallback", ""]
    filter_active_cooldowns().delete()
    workload.advance_time(3600)
    assert diagnose_causes(
        workload.run(Fail("overloaded"), workload.build_read_step(1), "Done.", synthesize=False)
    ) == ["fallback", ""]


def add_tenant_key(workload, provider, name):
    api_key, base_url = f"{workload.simulator.get_api_key(provider)}-{name}", workload.simulator.get_base_url(provider)
    return ProviderCredential.objects.create(
        tenant=workload.agent.tenant, provider=provider, api_key=api_key, base_url=base_url
    )


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
@pytest.mark.parametrize("conversation_id", ["chat", "other"])
def test_a_rotation_is_a_key_change_and_a_new_weight_is_not(workload, model, conversation_id):
    key = add_tenant_key(workload, PROVIDERS[model], "own")
    run_turn(workload)

    def diagnose_next_task():
        return diagnose_causes(workload.run(conversation_id=conversation_id, synthesize=False))

    audit.update_instance(ACTOR, key, {"api_key": f"{key.api_key}-rotated"})
    assert diagnose_next_task() == ["key_changed", "", ""]

    audit.update_instance(ACTOR, key, {"weight": 2})
    workload.simulator.drop_cache()
    assert diagnose_next_task() == ["unexplained", "", ""]


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
def test_a_move_to_another_key_during_a_cooldown_and_the_return_are_key_changes(workload, model):
    for name in ("first", "second"):
        add_tenant_key(workload, PROVIDERS[model], name)
    task = run_turn(workload, workload.build_read_step(0), Fail("rate_limit"), workload.build_read_step(1), "Done.")
    assert diagnose_causes(task) == ["first_use", "key_changed", ""]

    reset_cooldowns(ACTOR, filter_active_cooldowns())
    assert diagnose_causes(run_turn(workload)) == ["key_changed", "", ""]


@pytest.mark.parametrize("model", ["claude-sonnet-5"])
def test_one_call_can_follow_both_a_key_change_and_a_fallback(workload, model):
    set_routing_policy(workload.agent, model, ["kimi-k3"])
    run_turn(workload, workload.build_read_step(0), Fail("overloaded"), workload.build_read_step(1), "Done.")
    reset_cooldowns(ACTOR, filter_active_cooldowns())
    add_tenant_key(workload, "anthropic", "own")

    assert diagnose_causes(run_turn(workload)) == ["key_changed+fallback", "", ""]


def test_a_rewritten_history_is_a_compaction(workload, model):
    first = workload.run(reads=0).calls.get().cache_metrics["input_tokens"]
    set_routing_policy(workload.agent, model, context_tokens=first + 3500)
    task = workload.run(reads=8, synthesize=False)
    rewritten = [call.cache_metrics["rewritten"] for call in task.calls.order_by("pk")]
    assert any(rewritten)
    assert diagnose_causes(task)[1:] == ["compaction" if is_rewritten else "" for is_rewritten in rewritten[1:]]


def test_a_prefix_under_the_minimum_is_too_short(workload):
    audit.update_instance(ACTOR, workload.agent, {"instructions": "Be brief.", "tool_policy": {"allow": []}})
    for record in (workload.brand, workload.playbook, *workload.products):
        record.delete()
    assert [diagnose_causes(workload.run("Hello.")) for _ in range(2)] == [["too_short"], ["too_short"]]


@pytest.mark.parametrize("model", [*EXPLICIT_CACHE_MODELS, "grok-4.6"])
def test_caching_that_is_off_is_named(workload, model):
    set_routing_policy(workload.agent, model, prompt_cache="off")
    assert diagnose_causes(workload.run(synthesize=False)) == ["caching_off"] * 3


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
def test_a_history_that_is_left_out_of_the_cache_is_caching_off(workload, model):
    set_routing_policy(workload.agent, model, prompt_cache="prefix_only")
    assert diagnose_causes(workload.run(synthesize=False)) == ["first_use", "caching_off", "caching_off"]


def test_a_dropped_cache_is_unexplained(workload, model):
    run_turn(workload)
    workload.simulator.drop_cache()
    assert diagnose_causes(run_turn(workload)) == ["unexplained", "", ""]
    if model != "grok-4.6":
        workload.simulator.drop_cache()
        assert diagnose_causes(workload.run(synthesize=False)) == ["unexplained", "", ""]


@pytest.mark.parametrize("model", ["claude-sonnet-5", "gpt-5.6-terra", "kimi-k3", "gemini-3.1-pro-preview"])
def test_synthesis_has_a_prefix_of_its_own(workload, model):
    save_policy(ACTOR, workload.agent, {"loop": {"model": model}, "synthesis": {"model": model}})
    assert [diagnose_causes(workload.run(), "synthesis") for _ in range(2)] == [["first_use"], [""]]


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
def test_tokens_that_the_provider_evicted_are_not_attributed_to_an_edit(workload):
    workload.run(synthesize=False)
    audit.update_instance(ACTOR, workload.playbook, {"content": generate_text(1500, 11)})
    workload.simulator.drop_cache()
    assert diagnose_causes(workload.run(synthesize=False))[0] == "unexplained+reference_changed"


def test_a_miss_costs_what_the_same_task_saves_when_it_hits(workload):
    def measure_cost(conversation, drop):
        workload.run(reads=1, conversation_id=conversation, synthesize=False)
        if drop:
            workload.simulator.drop_cache()
        before = workload.simulator.bill
        task = workload.run("Done.", conversation_id=conversation)
        return task, workload.simulator.bill - before

    (_, warm), (task, cold) = measure_cost("one", drop=False), measure_cost("two", drop=True)
    diagnose_cache_misses.run()
    assert CacheMiss.objects.get(call__task=task).cost_usd == pytest.approx(cold - warm, rel=Decimal("0.03"))
