import json
from dataclasses import replace
from itertools import pairwise

import pytest

from runtime.agent.business import BusinessData, BusinessLayerCache, RecordTexts
from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.outcomes import Completed
from runtime.simulator import Call, calls
from runtime.text.tokens import count_tokens
from runtime.tools.base import Effect
from tests.runtime.agent.harness import TaskHarness, get_sent_results
from tests.runtime.model_calls import CHAT, MESSAGES, ONE_PER_API, RESPONSES, generate_prose

EXPLICIT_CACHE_MODELS = (MESSAGES, RESPONSES)
LAYERS = {
    "instructions": generate_prose("tone", 150),
    "business_layers": (generate_prose("brand", 150), generate_prose("stock", 150)),
}
GET = Call("product_get", {"id": 7})


def build_layered_task(router, model, goal="What does product 7 cost?", **settings):
    return TaskHarness(router, goal, model, **LAYERS | settings).add_tool("product.get", generate_prose("mugs", 100))


@pytest.mark.parametrize("model", ONE_PER_API)
def test_each_round_reads_the_request_before_it_from_the_cache_while_time_passes(router, simulator, clock, model):
    task = build_layered_task(router, model).add_tool("wait", lambda _: clock.advance(3_600))
    simulator.script(GET, Call("wait"), GET, "Done.")
    task.run()
    for earlier, later in pairwise(simulator.requests):
        # Grok caches in steps.
        assert later.usage.cache_read >= earlier.usage.input - (400 if model == CHAT else 0)


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
@pytest.mark.parametrize("tools", [0, 60])
def test_tasks_with_other_goals_times_and_memories_share_all_three_layers(router, simulator, clock, model, tools):
    for goal in ("Run filler.tool59", "Price the mug"):
        build_layered_task(router, model, goal, memories=(f"Remember: {goal}",)).add_filler_tools(tools).run()
        clock.advance(100)
    first, second = simulator.requests
    opening = count_tokens(second.conversation.last_user_text)
    assert second.usage.cache_read >= count_tokens(second.conversation.system) > 4_000
    assert second.usage.input - second.usage.cache_read < opening * 1.3 + 20
    assert ("filler.tool59" in first.conversation.text, "filler.tool59" in second.conversation.text) == (True, False)


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
def test_an_edit_to_a_later_layer_keeps_the_earlier_ones(router, simulator, model):
    brand, stock = LAYERS["business_layers"]
    for layers in ((brand, stock), ("New brand.", stock), (brand, "New stock."), (brand, stock)):
        build_layered_task(router, model, business_layers=layers).run()
    read_0_layers, read_1_layer, read_2_layers, read_3_layers = (
        request.usage.cache_read for request in simulator.requests
    )
    assert read_0_layers == 0
    assert min(read_1_layer, read_2_layers - read_1_layer, read_3_layers - read_2_layers) > 1_400


@pytest.mark.parametrize("model", EXPLICIT_CACHE_MODELS)
@pytest.mark.parametrize("mode", ["prefix_only", "off"])
def test_prefix_only_never_writes_history_and_off_writes_nothing(router, simulator, model, mode):
    policy = {"synthesis": {"model": model}, "efficiency": {"prompt_cache": mode}}
    simulator.script(GET, "Draft.", "Final.")
    build_layered_task(router, model, policy=policy, synthesize=True).run()
    first, second, closing = (request.usage for request in simulator.requests)
    assert (second.cache_write, second.cache_read) == (0, first.cache_write)
    assert bool(first.cache_write) == bool(closing.cache_write) == (mode == "prefix_only")


def test_history_that_nothing_will_extend_is_not_written(router, simulator):
    TaskHarness(router, generate_prose("mugs"), MESSAGES).run()
    assert simulator.requests[0].usage.cache_write == 0


def collect_cache_keys(router, simulator, model, conversation_id="", **context):
    task = build_layered_task(router, model, policy={"synthesis": {"model": model}}, synthesize=True)
    task.assignment = replace(task.assignment, conversation_id=conversation_id)
    task.context = replace(task.context, **context)
    simulator.script(GET, "Draft.", "Final.")
    task.run()
    return {
        request.headers.get("x-grok-conv-id") or request.body["prompt_cache_key"] for request in simulator.requests[-3:]
    }


@pytest.mark.parametrize("model", [RESPONSES, CHAT])
def test_cache_keys_are_scoped_by_tenant_agent_and_phase_and_for_grok_by_thread(router, simulator, model):
    default_keys = collect_cache_keys(router, simulator, model)
    assert len(default_keys) == 2
    assert default_keys.isdisjoint(collect_cache_keys(router, simulator, model, tenant_id="other"))
    assert default_keys.isdisjoint(collect_cache_keys(router, simulator, model, agent_id="other"))
    assert (default_keys == collect_cache_keys(router, simulator, model, task_id="other")) is (model == RESPONSES)
    assert collect_cache_keys(router, simulator, model, "chat", task_id="a") == collect_cache_keys(
        router, simulator, model, "chat", task_id="b"
    )


def build_follow_up_task(task, answer, router, model):
    history = History(task.journal.entries())
    inherited = {"earlier": Context(history).handed_on(answer), "first_evidence": history.next_evidence}
    return build_layered_task(router, model, "And product 8?", conversation_id="chat", **inherited)


@pytest.mark.parametrize("model", [*EXPLICIT_CACHE_MODELS, "claude-sonnet-5-5"])
def test_a_conversations_next_task_reads_its_history_from_the_cache(router, simulator, model):
    first = build_layered_task(router, model, conversation_id="chat")
    simulator.script(GET, "It costs $12.", GET, Call("kernel_read_task_evidence", {"id": "e1"}), "$14.")
    assert build_follow_up_task(first, first.run().answer, router, model).run() == Completed("$14.")
    assert simulator.requests[2].usage.cache_read == simulator.requests[1].usage.input
    assert "It costs $12." in simulator.requests[2].conversation.text
    assert "no evidence with that id" in get_sent_results(simulator)[-1]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_pending_calls_of_a_task_get_an_error_result_in_the_next(router, simulator, model):
    first = build_layered_task(router, model, conversation_id="chat").add_tool("wipe", effect=Effect.DESTRUCTIVE)
    simulator.script(calls(GET, Call("wipe")), "Done.")
    first.run()
    assert build_follow_up_task(first, "", router, model).run() == Completed("Done.")
    assert "was not run" in get_sent_results(simulator)[1]


def test_cache_metrics_hold_hashes_and_sizes_but_no_text(router, simulator):
    simulator.script(GET, "Draft.", "Final.")
    task = build_layered_task(router, None, synthesize=True, policy={"efficiency": {"synthesis": "always"}})
    task.run()
    first, second, closing = task.metrics
    assert first["layers"] == second["layers"] == closing["layers"]
    assert len({layer["hash"] for layer in first["layers"]}) == 3
    assert first["layers"][1]["tokens"] == count_tokens(LAYERS["business_layers"][0])
    assert first["tools"] == second["tools"] != closing["tools"]
    assert not any(word in json.dumps(task.metrics) for word in ("Rule", "product", "mugs", "Draft", "acme"))


def test_a_large_catalogue_is_truncated_at_a_line_and_small_sections_stay_whole():
    products = RecordTexts(tuple(f"Product {number}: a mug for ${number}.99" for number in range(5_000)))
    data = BusinessData(
        RecordTexts(("Warm.",)), RecordTexts(("Greet first.",)), RecordTexts(("Grow. (stale)",)), products
    )
    guidance, reference = data.render()
    assert "Warm." in guidance
    assert 7_500 < count_tokens(reference) <= 8_000
    assert "Greet first." in reference
    assert "Grow. (stale)" in reference
    assert reference.endswith(".99\n</untrusted>\n(More exist than are shown here. Search for the rest.)")
    assert BusinessData().render() == ("", "")


def test_a_rendering_is_reused_for_ten_minutes_by_the_same_agent_with_the_same_data(clock):
    cache, data = BusinessLayerCache(clock.now), BusinessData(strategies=RecordTexts(("Grow.",)))
    first = cache.render("acme", "clerk", data)
    clock.advance(599)
    assert cache.render("acme", "clerk", replace(data)) is first
    assert cache.render("other", "clerk", data) is not first
    assert cache.render("acme", "other", data) is not first
    assert "stale" in cache.render("acme", "clerk", BusinessData(strategies=RecordTexts(("Grow. (stale)",))))[1]
    clock.advance(1)
    assert cache.render("acme", "clerk", data) is not first


@pytest.mark.parametrize(("text", "max_entries"), [("Warm.", 128), ("x" * 200_000, 39)], ids=["entries", "bytes"])
def test_the_rendering_cache_holds_at_most_128_entries_and_8_megabytes(monkeypatch, text, max_entries):
    monkeypatch.setattr(BusinessData, "render", lambda _: (text, "."))
    cache = BusinessLayerCache()
    for agent in range(200):
        cache.render("acme", str(agent), BusinessData())
    assert len(cache) == max_entries
