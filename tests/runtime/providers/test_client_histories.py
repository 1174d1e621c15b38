"""What only a gateway client's history has: continuations, instructions, result images and its own breakpoints."""

import copy
from dataclasses import replace
from decimal import Decimal

import orjson
import pytest

from runtime.billing.attempts import SkipReason
from runtime.budget import MemoryLedger
from runtime.messages import AssistantMessage, Image, ToolCall, ToolResult, ToolResults, UserMessage
from runtime.providers import has_reasoning_state
from runtime.router import Terms
from runtime.simulator import Call, Say
from runtime.toolset import ToolSet
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    ONE_PER_API,
    RESPONSES,
    TOOLS,
    add_model,
    build_round_messages,
    call_model,
    generate_prose,
)

IMAGE = Image("data:image/png;base64,AAAA")
CALL = AssistantMessage("Checking.", (ToolCall("call_1", "product.get"),))
LAYERS = (generate_prose("conduct", 150), "Be brief.")
GPT_ON_CHAT = "gpt-on-chat"
BINDING_MODEL = "claude-sonnet-5-5"


@pytest.fixture(autouse=True)
def add_gpt_on_chat(router):
    add_model(router, GPT_ON_CHAT, RESPONSES, api="chat")


def get_wire_messages(simulator):
    body = simulator.requests[-1].body
    return body.get("messages") or body["input"]


def list_markers(value):
    """Return a label and the `ttl` of each block in a request body that has a cache marker, in order."""
    if not isinstance(value, dict):
        return [marker for item in value for marker in list_markers(item)] if isinstance(value, list) else []
    if marker := value.get("cache_control") or value.get("prompt_cache_breakpoint"):
        return [((value.get("text") or value.get("name") or value["type"])[:11], marker.get("ttl"))]
    return list_markers(list(value.values()))


@pytest.mark.parametrize("model", ONE_PER_API)
def test_continuations_form_one_message_in_block_order(router, simulator, model):
    continuations = [UserMessage(" ", is_continuation=True), UserMessage("After.", (IMAGE,), is_continuation=True)]
    assert call_model(router, model, UserMessage("Before."), *continuations).success
    (message,) = get_wire_messages(simulator)
    assert [part.get("text") for part in message["content"]] == ["Before.", None, "After."]


@pytest.mark.parametrize(
    ("model", "role"),
    [(RESPONSES, "developer"), (CHAT, "system"), ("claude-opus-5", "system"), (MESSAGES, "user"), ("llama3.1", "user")],
)
def test_an_instruction_has_the_system_role_where_the_model_takes_one(router, simulator, model, role):
    instruction = UserMessage("Answer in French.", is_instruction=True)
    assert call_model(router, model, GOAL, CALL, ToolResults((ToolResult("$12"),)), instruction).success
    message = get_wire_messages(simulator)[-1]
    assert message["role"] == role
    assert instruction.text in str(message["content"])


def test_an_instruction_is_user_text_where_messages_forbids_its_position(router, simulator):
    instruction = UserMessage("Answer in French.", is_instruction=True)
    history = [GOAL, instruction, GOAL, AssistantMessage("$12"), instruction]
    assert call_model(router, "claude-opus-5", *history).success
    assert [message["role"] for message in get_wire_messages(simulator)] == ["user", "assistant", "user"]


@pytest.mark.parametrize("model", [RESPONSES, GPT_ON_CHAT, CHAT])
def test_an_image_keeps_its_detail(router, simulator, model):
    assert call_model(router, model, UserMessage("", (replace(IMAGE, detail="low"),))).success
    assert b'"detail":"low"' in simulator.requests[0].raw


@pytest.mark.parametrize("model", [*ONE_PER_API, GPT_ON_CHAT, "kimi-k3"])
def test_the_images_of_tool_results_are_sent_and_reserved(router, simulator, model):
    message = replace(CALL, calls=CALL.calls * 2)
    results = ToolResults((ToolResult("", images=(IMAGE, IMAGE)), ToolResult("$12")))
    history, settings = [GOAL, message, results], {"max_output_tokens": 32}
    completion = call_model(router, model, *history, **settings)
    assert sum(turn.images for turn in simulator.requests[0].conversation.turns) == 2
    terms = Terms(MemoryLedger(completion.cost))
    assert call_model(router, model, *history, terms=terms, **settings).attempts[0].reason is SkipReason.OVER_BUDGET
    assert call_model(router, "llama3.1", *history).attempts[0].reason is SkipReason.NO_IMAGES


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (MESSAGES, [("product_get", "1h"), ("Be brief.", "1h"), ("product_get", None), ("tool_result", None)]),
        (RESPONSES, [("Rule 0 abou", "12h"), ("Be brief.", "12h"), ("What does p", None), ("$12", None)]),
        (GPT_ON_CHAT, [("Rule 0 abou", None), ("Be brief.", None), ("Checking.", None), ("$12", None)]),
        (CHAT, []),
    ],
)
def test_the_callers_breakpoints_are_translated(router, simulator, model, expected):
    tools = ToolSet((replace(TOOLS.schemas[0], cache_breakpoint="long"),))
    results = ToolResults((ToolResult("$12", cache_breakpoint="short"),))
    history = [GOAL, replace(CALL, cache_breakpoint="short"), results, UserMessage("Go on.")]
    settings = {"tools": tools, "layers": LAYERS, "layer_breakpoints": (None, "long")}
    assert call_model(router, model, *history, **settings).cost == simulator.bill
    assert list_markers(simulator.requests[0].body) == expected
    assert call_model(router, model, *history, **settings, cache="off").success
    assert list_markers(simulator.requests[1].body) == []


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES, GPT_ON_CHAT])
def test_only_full_caching_adds_a_breakpoint_at_the_end(router, simulator, model):
    for cache in ("prefix_only", "full"):
        assert call_model(router, model, layers=LAYERS, layer_breakpoints=(None, None), cache=cache).success
    without, with_automatic = (request.usage for request in simulator.requests)
    assert (without.cache_write, with_automatic.fresh) == (0, 0)


def test_anthropic_gets_the_last_four_breakpoints_with_long_lifetimes_first(router, simulator):
    lifetimes = ["short", "short", "short", "long", "short", None]
    history = [UserMessage(str(index), cache_breakpoint=lifetime) for index, lifetime in enumerate(lifetimes)]
    assert call_model(router, MESSAGES, *history, layer_breakpoints=(), cache="full").success
    assert list_markers(simulator.requests[0].body) == [("2", "1h"), ("3", "1h"), ("4", None), ("5", None)]


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES])
def test_a_budget_that_cannot_pay_for_a_long_write_shortens_the_lifetime(router, simulator, model):
    message = UserMessage(generate_prose("stock", 1_000), cache_breakpoint="long")
    # The limit is the reservation at a rate between those of a short and a long write.
    for limit in (None, message.tokens * Decimal("1.4") * 3 / 1_000_000):
        simulator.drop_cache()
        terms = Terms(MemoryLedger(limit))
        assert call_model(router, model, message, layer_breakpoints=(), max_output_tokens=64, terms=terms).success
    unlimited, limited = (request.usage for request in simulator.requests)
    assert unlimited.long_write == limited.cache_write > limited.long_write == 0


def test_moving_a_breakpoint_keeps_bound_thinking_and_changes_no_message(router, simulator):
    def call_with(*history):
        return call_model(router, BINDING_MODEL, *history, tools=TOOLS, layer_breakpoints=())

    simulator.script(Say("Checking.", [Call("product_get")]))
    earlier = [CALL, ToolResults((ToolResult("$12"),))]
    blank = UserMessage("", is_continuation=True, cache_breakpoint="short")
    message, results = build_round_messages(call_with(GOAL, blank, *earlier))
    message = replace(message, native=orjson.loads(orjson.dumps(message.native)))
    history = [GOAL, *earlier, replace(message, cache_breakpoint="short"), results]
    before = copy.deepcopy(history)
    assert call_with(*history).success
    assert [block["type"] for block in get_wire_messages(simulator)[-2]["content"]] == ["thinking", "text", "tool_use"]
    assert history == before


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        (RESPONSES, "low", True),
        (RESPONSES, "none", False),
        (MESSAGES, "low", True),
        ("claude-sonnet-4-6", None, False),
        ("kimi-k3", None, True),
        ("gemini-3.1-pro-preview", None, True),
        (CHAT, None, False),
    ],
)
def test_only_a_reply_with_replayable_reasoning_has_reasoning_state(router, simulator, model, effort, expected):
    simulator.script(Call("product_get"))
    assert has_reasoning_state(call_model(router, model, tools=TOOLS, effort=effort).reply.message) is expected
