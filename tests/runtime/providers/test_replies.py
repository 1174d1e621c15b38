import pytest

from runtime.messages import AssistantMessage, Image, ToolCall, ToolResult, ToolResults, UserMessage
from runtime.simulator import Call, Disconnect, Garbage, Raw, Say, calls
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    ONE_PER_API,
    ONE_PER_PROVIDER,
    RESPONSES,
    TOOLS,
    add_model,
    build_round_messages,
    call_model,
    generate_prose,
    get_attempt_reasons,
)

GET_CALL = Call("product_get", {"id": 7})
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(
    "step",
    [Disconnect(reply=calls(GET_CALL)), *(Raw(200, body) for body in ("", "data: {}", {"id": "1"}, '{"a":' * 100_000))],
    ids=["cut off", "nothing", "an event stream", "only an id", "endless nesting"],
)
def test_a_broken_reply_fails_the_attempt_at_an_unknown_cost(router, simulator, model, step):
    simulator.script(step)
    completion = call_model(router, [model, "kimi-k3"], tools=TOOLS)
    assert get_attempt_reasons(completion) == ["server", None]
    assert completion.attempts[0].billing == "unknown"
    assert completion.cost + completion.attempts[0].held >= simulator.bill


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(
    "step",
    [Garbage(), *(Raw(200, body) for body in ("Back soon.", "null", [], {}, {"status": "maintenance"}, "[" * 100_000))],
    ids=["a web page", "plain text", "null", "a list", "an empty object", "a status document", "endless nesting"],
)
def test_a_body_that_no_model_wrote_fails_the_attempt_at_no_cost(router, simulator, model, step):
    simulator.script(step)
    completion = call_model(router, [model, "kimi-k3"], tools=TOOLS)
    assert get_attempt_reasons(completion) == ["server", None]
    assert (completion.attempts[0].billing, completion.attempts[0].held, completion.cost) == ("none", 0, simulator.bill)


@pytest.mark.parametrize(
    ("model", "step"),
    [
        (RESPONSES, Say(calls=[GET_CALL], stop="failed")),
        (RESPONSES, Raw(200, {"status": "in_progress", "output": []})),
        (MESSAGES, Say(calls=[GET_CALL], stop="failed")),
        (MESSAGES, Raw(200, {"stop_reason": None, "content": []})),
        (CHAT, Raw(200, {"choices": [{"message": {}, "finish_reason": None}]})),
        (CHAT, Raw(200, {"choices": [{"message": {"content": "It co"}, "error": {"code": 502, "message": "No."}}]})),
        *(
            (CHAT, Say("It co", stop=stop))
            for stop in ("error", "abort", "network_error", "insufficient_system_resource")
        ),
        (CHAT, Raw(200, {"error": {"message": "The upstream went away."}})),
    ],
)
def test_a_200_that_did_not_finish_is_a_failure(router, simulator, model, step):
    simulator.script(step)
    assert get_attempt_reasons(call_model(router, model, tools=TOOLS)) == ["server"]


@pytest.mark.parametrize("stop", ["refusal", "content_filter"])
@pytest.mark.parametrize("model", [*ONE_PER_API, "gpt-4o", "gemini-3.1-pro-preview"])
def test_a_refusal_in_a_200_is_a_billed_content_filter(router, simulator, model, stop):
    simulator.script(Say("I cannot help.", stop=stop))
    completion = call_model(router, model)
    assert (get_attempt_reasons(completion), completion.cost) == (["content_filter"], simulator.bill)


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_a_truncated_reply_keeps_its_text_and_none_of_its_calls(router, simulator, model):
    simulator.script(Say("Checking.", [GET_CALL, Call("product_get", {"id": generate_prose("tone")})]))
    reply = call_model(router, model, tools=TOOLS, max_output_tokens=100).reply
    assert (reply.complete, reply.message.text, reply.message.calls) == (False, "Checking.", ())
    assert call_model(router, model, GOAL, reply.message, UserMessage("Go on."), tools=TOOLS).success


@pytest.mark.parametrize("model", [RESPONSES, CHAT])
@pytest.mark.parametrize(
    ("arguments", "readable"),
    [
        *((absent, True) for absent in (None, "", " ", "null")),
        *((bad, False) for bad in ('{"id": "7', "[7]", "0", '{"id": NaN}', '{"a":' * 40 + "1" + "}" * 40)),
    ],
)
def test_absent_arguments_are_empty_and_broken_ones_are_flagged(router, simulator, model, arguments, readable):
    simulator.script(Call("product_get", arguments))
    first = call_model(router, model, tools=TOOLS)
    (call,) = first.reply.message.calls
    assert (call.parsed_arguments(), not call.problem) == ({}, readable)
    for successor in (model, MESSAGES):
        assert call_model(router, successor, GOAL, *build_round_messages(first), tools=TOOLS).success
        assert simulator.requests[-1].conversation.calls == [Call("product_get", {})]


def test_unstorable_characters_are_replaced_as_they_arrive(router, simulator):
    simulator.script(Say("a\x00b", [Call("product_get", r'{"id": "\u0000\ud800"}')]))
    message = call_model(router, CHAT, tools=TOOLS).reply.message
    assert (message.text, message.calls[0].parsed_arguments()) == ("a\ufffdb", {"id": "\ufffd\ufffd"})


@pytest.mark.parametrize("model", ONE_PER_PROVIDER[:-1])
@pytest.mark.parametrize("text", ["What is this?", ""])
def test_images_reach_the_model(router, simulator, model, text):
    urls = [PIXEL, "https://shop.test/a.png" if model in ONE_PER_API else PIXEL]
    assert call_model(router, model, UserMessage(text, tuple(map(Image, urls)))).success
    (turn,) = simulator.requests[0].conversation.turns
    assert (turn.text, turn.images) == (text, 2)


@pytest.mark.parametrize("model", ONE_PER_API)
def test_blank_messages_and_results_are_not_sent_blank(router, simulator, model):
    call = AssistantMessage(" ", (ToolCall("call_1", "product.get"),))
    history = [GOAL, AssistantMessage(), GOAL, call, ToolResults((ToolResult("", is_error=True),))]
    assert call_model(
        router, model, *history, AssistantMessage("Done."), UserMessage(" "), tools=TOOLS, cache="full"
    ).success
    assert simulator.requests[0].conversation.text.count("(empty)") == 2


@pytest.mark.parametrize("model", [RESPONSES, "gpt-4o"])
def test_openai_is_told_to_store_nothing(router, simulator, model):
    call_model(router, model)
    assert simulator.requests[0].body["store"] is False


@pytest.mark.parametrize("model", ONE_PER_API)
def test_parallel_tool_calls_can_be_disabled(router, simulator, model):
    single = add_model(router, "single", model, parallel_tool_calls=False)
    call_model(router, single, tools=TOOLS)
    call_model(router, single)
    call_model(router, model, tools=TOOLS)
    restricted_request, *other_requests = simulator.requests
    assert (
        b'"parallel_tool_calls":false' in restricted_request.raw
        or b'"disable_parallel_tool_use":true' in restricted_request.raw
    )
    assert not any(b"parallel" in request.raw for request in other_requests)
