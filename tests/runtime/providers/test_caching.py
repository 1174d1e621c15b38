import copy

import pytest

from runtime.simulator import Call
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    RESPONSES,
    TOOLS,
    add_model,
    build_round_messages,
    call_model,
    generate_prose,
)

LAYERS = tuple(generate_prose(topic, 150) for topic in ("conduct", "tone", "products"))


@pytest.fixture(params=[RESPONSES, MESSAGES, "gpt-on-chat"])
def model(request, router):
    add_model(router, "gpt-on-chat", RESPONSES, api="chat")
    return request.param


def run_tool_loop(router, simulator, model, **settings):
    """Run three rounds, and return the usage that the simulator counted for each."""
    simulator.responder = lambda _: Call("product_get", {"id": 7})
    history, total_cost = [GOAL], 0
    for _ in range(3):
        completion = call_model(router, model, *history, layers=LAYERS, tools=TOOLS, **settings)
        history += build_round_messages(completion, generate_prose("stock", 50))
        total_cost += completion.cost
    assert total_cost == simulator.bill
    return [request.usage for request in simulator.requests]


def test_full_caching_reads_the_whole_of_the_request_before(router, simulator, model):
    first, second, third = run_tool_loop(router, simulator, model, cache="full")
    assert first.cache_read == 0
    assert second.cache_read == first.cache_write > first.input - 10
    assert third.cache_read == second.cache_read + second.cache_write > second.input - 10


def test_prefix_only_caching_writes_the_layers_once_and_never_the_history(router, simulator, model):
    first, second, third = run_tool_loop(router, simulator, model, cache="prefix_only")
    assert second.cache_read == third.cache_read == first.cache_write > 4_000
    assert second.cache_write == third.cache_write == 0
    assert third.fresh > second.fresh > 400


def test_with_caching_off_nothing_is_written_or_read(router, simulator, model):
    counts = run_tool_loop(router, simulator, model, cache="off", cache_key="agent")
    assert [(usage.cache_read, usage.cache_write) for usage in counts] == [(0, 0)] * 3
    assert "prompt_cache_key" not in simulator.requests[0].body


@pytest.mark.parametrize("cache", ["full", "prefix_only"])
def test_an_edit_to_a_later_layer_keeps_the_earlier_ones(router, simulator, model, cache):
    call_model(router, model, layers=LAYERS, cache=cache)
    total_tokens = simulator.requests[0].usage.input
    for edited_index in range(3):
        layers = tuple(f"New. {layer}" if index == edited_index else layer for index, layer in enumerate(LAYERS))
        call_model(router, model, layers=layers, cache=cache)
        assert simulator.requests[-1].usage.cache_read == pytest.approx(total_tokens * edited_index / 3, rel=0.02)


@pytest.mark.parametrize(("layers", "marker_count"), [((), 0), (("One.", " ", ""), 1), (tuple("abcde"), 3)])
def test_cache_markers_are_limited_skip_blank_layers_and_do_not_mutate_the_history(
    router, simulator, model, layers, marker_count
):
    simulator.script(Call("product_get", {"id": 7}))
    settings = {"layers": layers, "tools": TOOLS, "cache": "full"}
    history = [GOAL, *build_round_messages(call_model(router, model, **settings))]
    before = copy.deepcopy(history)
    assert call_model(router, model, *history, **settings).success
    raw = simulator.requests[-1].raw
    assert raw.count(b"cache_control") + raw.count(b"prompt_cache_breakpoint") == marker_count + (model == MESSAGES)
    assert history == before


def test_gpt_on_chat_turns_reasoning_off_only_when_it_has_tools(router, simulator):
    model = add_model(router, "gpt-on-chat", RESPONSES, api="chat")
    assert call_model(router, model, tools=TOOLS, effort="high").used.effort == "none"
    assert call_model(router, model, effort="high").used.effort == "high"
    assert [(request.protocol, request.body["reasoning_effort"]) for request in simulator.requests] == [
        ("chat", "none"),
        ("chat", "high"),
    ]


def test_openais_cache_key_separates_callers(router, simulator):
    for key in ("one", "two", "one"):
        call_model(router, RESPONSES, layers=LAYERS, cache_key=key)
    assert [bool(request.usage.cache_read) for request in simulator.requests] == [False, False, True]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_conversation_key_routes_grok_to_its_cache(router, simulator, api):
    model = add_model(router, "grok", CHAT, api=api)
    _, *later = run_tool_loop(router, simulator, model, cache="full", conversation_key="task")
    assert all(counts.cache_read > 3_000 for counts in later)
    assert simulator.requests[0].headers.get("x-grok-conv-id") == ("task" if api == "chat" else None)


@pytest.mark.parametrize("name", [MESSAGES, "kimi-k3", "gemini-3.1-pro-preview", "llama3.1"])
def test_other_providers_get_neither_key(router, simulator, name):
    assert call_model(router, name, cache_key="the-key", conversation_key="the-key").success
    (request,) = simulator.requests
    assert "the-key" not in f"{request.raw} {request.headers}"
