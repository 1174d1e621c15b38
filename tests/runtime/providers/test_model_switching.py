import json
from dataclasses import replace
from itertools import permutations

import pytest

from runtime.messages import AssistantMessage, ToolCall, ToolResult, ToolResults, UserMessage
from runtime.simulator import Call, Fail, Say
from runtime.toolset import ToolSchema, ToolSet
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    ID_SCHEMA,
    MESSAGES,
    ONE_PER_PROVIDER,
    RESPONSES,
    TOOLS,
    add_model,
    build_round_messages,
    call_model,
    copy_router,
)

BOUND_THINKING_MODEL, KIMI, GEMINI = "claude-sonnet-5-5", "kimi-k3", "gemini-3.1-pro-preview"
EVERY_DIALECT = (*ONE_PER_PROVIDER, BOUND_THINKING_MODEL, "gpt-4o", "gpt-on-chat", "grok-on-responses")


@pytest.fixture(autouse=True)
def _respond_with_two_calls(router, simulator):
    add_model(router, "gpt-on-chat", RESPONSES, api="chat")
    add_model(router, "grok-on-responses", CHAT, api="responses")
    simulator.responder = lambda conversation: Say(
        "Checking.", [Call("product_get", {"id": len(conversation.calls) + offset}) for offset in (0, 1)]
    )


def run_rounds(router, *models, history=(GOAL,), **settings):
    history = list(history)
    for model in models:
        history += build_round_messages(
            call_model(router, model, *history, **{"tools": TOOLS, "cache": "full"} | settings)
        )
    return history


@pytest.mark.parametrize(("first", "second"), list(permutations(EVERY_DIALECT, 2)))
def test_a_tool_loop_switches_to_a_fallback_and_back(router, simulator, clock, first, second):
    chain = [first, second]
    history = run_rounds(router, chain, effort="low")
    simulator.script(Fail("overloaded"))
    history = run_rounds(router, chain, chain, history=history, effort="low")
    clock.advance(15)
    history = run_rounds(router, chain, chain, history=history, effort="low")

    assert [message.origin.model for message in history[1::2]] == [first, second, second, first, first]
    conversation = simulator.requests[-1].conversation
    assert conversation.calls == [Call("product_get", {"id": number}) for number in range(8)]
    assert conversation.results == ["It costs $12."] * 8


def get_opaque_state(message):
    """Return the signature, encrypted content or reasoning text of `message`."""
    native = message.native
    if isinstance(native, list):
        return native[0]["encrypted_content"]
    if "blocks" in native:
        return native["blocks"][0]["signature"]
    return native.get("reasoning") or native["extras"][0]["google"]["thought_signature"]


def was_replayed(simulator, message):
    return get_opaque_state(message).encode() in simulator.requests[-1].raw


@pytest.mark.parametrize("model", [RESPONSES, MESSAGES, BOUND_THINKING_MODEL, KIMI, GEMINI, "grok-on-responses"])
def test_reasoning_is_replayed_only_to_the_same_model_under_the_same_key(router, simulator, model):
    history = run_rounds(router, model)
    entry = router.catalogue.models[model]
    other_key = {f"{entry.provider.upper()}_API_KEY": simulator.get_api_key(entry.provider) + "-2"}
    sibling = add_model(router, "sibling", entry.wire_id, api=entry.api)
    for other_router, model_id in (
        (copy_router(router, simulator, **other_key), model),
        (router, sibling),
        (router, "gpt-4o"),
    ):
        run_rounds(other_router, model_id, history=history)
        assert not was_replayed(simulator, history[1])
    run_rounds(router, model, history=history)
    assert was_replayed(simulator, history[1])


def test_responses_items_are_replayed_with_their_ids_and_phase(router, simulator):
    history = run_rounds(router, RESPONSES, RESPONSES)
    items = simulator.requests[-1].body["input"][1:5]
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call", "function_call"]
    assert all(item["id"] for item in items)
    assert (items[1]["phase"], items[2]["call_id"]) == ("commentary", history[1].calls[0].id)


def test_kimi_gets_its_own_ids_back_and_others_get_the_same_substitutes_every_time(router, simulator):
    history = run_rounds(router, KIMI, KIMI)
    original_ids = [call.id for call in history[1].calls]
    assert ":" in original_ids[0]
    assert [call.id for call in simulator.requests[-1].conversation.calls] == original_ids
    for _ in range(2):
        run_rounds(router, MESSAGES, history=history)
    assert simulator.requests[-1].raw == simulator.requests[-2].raw


@pytest.mark.parametrize("model", [RESPONSES, MESSAGES, "gpt-4o"])
@pytest.mark.parametrize("call_id", ["", "call_0", "functions.get:0", "x" * 60])
def test_missing_repeated_and_illegal_ids_become_distinct_legal_ones(router, simulator, model, call_id):
    turn = [AssistantMessage(calls=(ToolCall(call_id, "product.get"),) * 2), ToolResults((ToolResult("12"),) * 2)]
    run_rounds(router, model, history=[GOAL, *turn, *turn])
    assert len({call.id for call in simulator.requests[-1].conversation.calls}) == 4


def get_replay_flags(simulator, history):
    return [was_replayed(simulator, message) for message in history[1:-2:2]]


@pytest.mark.parametrize(("model", "expected"), [(BOUND_THINKING_MODEL, [True, False, False]), (MESSAGES, [True] * 3)])
def test_bound_thinking_after_a_rewritten_message_is_dropped_and_new_thinking_is_kept(
    router, simulator, model, expected
):
    history = run_rounds(router, model, model, model)
    history[2] = ToolResults((ToolResult("Shortened."),) * 2)
    history = run_rounds(router, model, model, history=history)
    assert get_replay_flags(simulator, history) == [*expected, True]


@pytest.mark.parametrize(
    "change",
    [{"layers": ("Be brief.",)}, {"tools": ToolSet.of([ToolSchema.of("product.get", "Reworded.", ID_SCHEMA)])}],
)
def test_bound_thinking_is_dropped_when_the_prefix_changes(router, simulator, change):
    history = run_rounds(
        router, BOUND_THINKING_MODEL, history=run_rounds(router, BOUND_THINKING_MODEL, BOUND_THINKING_MODEL), **change
    )
    assert get_replay_flags(simulator, history) == [False, False]


def test_bound_thinking_survives_storage_a_new_cache_mode_and_a_later_user_turn(router, simulator):
    history = run_rounds(router, BOUND_THINKING_MODEL, BOUND_THINKING_MODEL)
    for index in (1, 3):
        stored = json.dumps(history[index].native, sort_keys=True)
        history[index] = replace(history[index], native=json.loads(stored))
    run_rounds(router, BOUND_THINKING_MODEL, history=[*history, UserMessage("Answer now.")], cache="off")
    assert was_replayed(simulator, history[1])
    assert was_replayed(simulator, history[3])


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_a_history_with_calls_can_be_sent_without_tools(router, simulator, model):
    history = run_rounds(router, model)
    simulator.script("It costs $12.")
    assert call_model(router, model, *history, UserMessage("Answer now.")).success


def test_another_models_text_reaches_responses_as_a_typed_item_without_an_id(router, simulator):
    run_rounds(router, MESSAGES, RESPONSES)
    assert simulator.requests[-1].body["input"][1] == {"type": "message", "role": "assistant", "content": "Checking."}
