import copy
import re

import orjson
import pytest

from runtime.simulator import PROVIDERS, Call, Say
from tests.runtime.simulator.clients import (
    BREAKPOINT,
    EPHEMERAL,
    STATUS_ERRORS,
    build_assistant_message,
    build_chat_tool,
    build_messages_tool,
    build_responses_tool,
    build_text_block,
    build_user_message,
    generate_text,
)

LOOKUP = Say("Checking.", [Call("lookup", {"id": 1})])
FUNCTION_CALL = {"type": "function_call", "call_id": "c1", "name": "lookup", "arguments": "{}"}
FUNCTION_OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "42"}


def build_tool_use(id="c1"):
    return build_assistant_message([{"type": "tool_use", "id": id, "name": "lookup", "input": {}}])


def build_tool_result(id="c1"):
    return {"type": "tool_result", "tool_use_id": id, "content": "42"}


def build_chat_round(id="c1", call=None, **fields):
    tool_call = {"id": id, "type": "function", "function": {"name": "lookup", "arguments": "{}"}, **(call or {})}
    return [
        build_user_message("Hi"),
        build_assistant_message(None, tool_calls=[tool_call], **fields),
        {"role": "tool", "tool_call_id": id, "content": "42"},
    ]


def build_signature_fields(signature):
    return {"extra_content": {"google": {"thought_signature": signature}}}


def assert_rejected(cause, send, *arguments, **options):
    with pytest.raises(STATUS_ERRORS) as caught:
        send(*arguments, **options)
    assert re.search(cause, caught.value.response.text)
    return caught.value.status_code


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("does not match pattern", {"tools": [build_responses_tool("product.get")]}),
        ("does not match pattern", {"tools": [build_responses_tool("a" * 65)]}),
        ("array_above_max_length", {"tools": [build_responses_tool(f"t{n}") for n in range(129)]}),
        ("invalid_function_parameters", {"tools": [build_responses_tool(schema={"type": "array"})]}),
        ("Unknown parameter", {"tools": [{**build_responses_tool(), **BREAKPOINT}]}),
        ("No tool output found", {"items": [build_user_message("Hi"), FUNCTION_CALL]}),
        ("No tool call found", {"items": [build_user_message("Hi"), FUNCTION_OUTPUT]}),
        ("async_", {"items": [build_user_message("Hi"), {**FUNCTION_CALL, "async_": None}, FUNCTION_OUTPUT]}),
        ("begins with", {"items": [build_user_message("Hi"), {**FUNCTION_CALL, "id": "toolu_1"}, FUNCTION_OUTPUT]}),
        (
            "Unknown parameter",
            {"items": [build_assistant_message([{"type": "output_text", "text": "Hi", **BREAKPOINT}])]},
        ),
        ("empty block", {"items": [build_user_message([{"type": "input_text", "text": "", **BREAKPOINT}])]}),
        ("output_text", {"items": [build_assistant_message([{"type": "input_text", "text": "Hi"}])]}),
        ("string too long", {"prompt_cache_key": "k" * 65}),
        ("not supported", {"model": "gpt-4o", "prompt_cache_options": {"mode": "explicit"}}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("Unsupported value", {"reasoning": {"effort": "none"}}),
        ("Unsupported value", {"model": "gpt-5.6-sol", "reasoning": {"effort": "minimal"}}),
        ("too large", {"max_output_tokens": 128_001}),
        ("integer_below_min_value", {"max_output_tokens": 15}),
        ("temperature", {"temperature": 0.2}),
        ("only allowed when 'stream'", {"stream_options": {"include_usage": True}}),
    ],
)
def test_responses_rejects(simulator, api, cause, options):
    assert assert_rejected(cause, api.send_responses, **options) == 400
    assert (len(simulator.rejections), simulator.bill) == (1, 0)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("does not match pattern", {"tools": [build_messages_tool("product.get")]}),
        ("must be unique", {"tools": [build_messages_tool(), build_messages_tool()]}),
        ("type 'object'", {"tools": [build_messages_tool(schema={"type": "string"})]}),
        (
            "does not match pattern",
            {
                "messages": [
                    build_user_message("Hi"),
                    build_tool_use("lookup:0"),
                    build_user_message([build_tool_result("lookup:0")]),
                ]
            },
        ),
        (
            "without `tool_result`",
            {"messages": [build_user_message("Hi"), build_tool_use(), build_user_message("And?")]},
        ),
        (
            "without `tool_result`",
            {
                "messages": [
                    build_user_message("Hi"),
                    build_tool_use(),
                    build_user_message([build_text_block("First"), build_tool_result()]),
                ]
            },
        ),
        ("unexpected `tool_use_id`", {"messages": [build_user_message([build_tool_result()])]}),
        ("maximum of 4", {"system": [build_text_block("Layer", **EPHEMERAL)] * 5}),
        ("maximum of 4", {"system": [build_text_block("Layer", **EPHEMERAL)] * 4, **EPHEMERAL}),
        (
            "must not come after",
            {"system": [build_text_block("A", **EPHEMERAL)], "cache_control": {"type": "ephemeral", "ttl": "1h"}},
        ),
        ("non-whitespace", {"system": [build_text_block(" \n")]}),
        ("non-empty", {"messages": [build_user_message("")]}),
        ("must end with a user message", {"messages": [build_user_message("Hi"), build_assistant_message("Well,")]}),
        ("top-level `system`", {"messages": [{"role": "system", "content": "Be brief."}, build_user_message("Hi")]}),
        ("temperature", {"temperature": 1}),
        ("prompt_cache_key", {"prompt_cache_key": "k"}),
        ("thinking.type", {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("thinking.type", {"model": "claude-sonnet-5-5", "thinking": {"type": "disabled"}}),
        (
            "tool_choice",
            {"model": "claude-sonnet-5-5", "tools": [build_messages_tool()], "tool_choice": {"type": "any"}},
        ),
        ("effort", {"output_config": {"effort": "minimal"}}),
        ("too large", {"max_tokens": 128_001}),
    ],
)
def test_messages_rejects(api, cause, options):
    assert assert_rejected(cause, api.send_messages, **options) == 400


@pytest.mark.parametrize(
    ("provider", "cause", "options"),
    [
        ("openai", "string too long", {"messages": build_chat_round("c" * 41)}),
        ("openai", "must be followed by tool messages", {"messages": build_chat_round()[:2]}),
        ("openai", "must answer a preceding", {"messages": build_chat_round()[2:]}),
        ("openai", "reasoning_content", {"messages": build_chat_round(reasoning_content="Hm")}),
        ("openai", "extra_content", {"messages": build_chat_round(call=build_signature_fields("x"))}),
        ("openai", "cache_control", {"messages": [build_user_message([build_text_block("Hi", **EPHEMERAL)])]}),
        ("openai", "/v1/responses", {"model": "gpt-5.6-sol", "tools": [build_chat_tool()]}),
        ("openai", "/v1/responses", {"model": "gpt-6-astra", "tools": [build_chat_tool()], "reasoning_effort": "low"}),
        ("openai", "max_completion_tokens", {"model": "gpt-5.6-sol", "max_tokens": 100}),
        ("openai", "ttl", {"model": "gpt-5.6-sol", "prompt_cache_options": {"ttl": "12h"}}),
        ("openai", "reasoning_effort", {"reasoning_effort": "low"}),
        ("openai", "too large", {"max_tokens": 16_385}),
        ("openai", "context_length_exceeded", {"messages": [build_user_message(generate_text(128_000))]}),
        ("xai", "prompt_cache_key", {"prompt_cache_key": "k"}),
        ("xai", "prompt_cache_breakpoint", {"messages": [build_user_message([build_text_block("Hi", **BREAKPOINT)])]}),
        ("moonshot", "reasoning_content is missing", {"messages": build_chat_round()}),
        ("moonshot", "Unsupported value", {"reasoning_effort": "medium"}),
        ("moonshot", "temperature", {"temperature": 0.2}),
        ("moonshot", "tool_choice", {"tools": [build_chat_tool()], "tool_choice": build_chat_tool()}),
        ("gemini", "missing a thought_signature", {"messages": build_chat_round()}),
        ("gemini", "Corrupted", {"messages": build_chat_round(call=build_signature_fields("made-up"))}),
        ("gemini", "store", {"store": False}),
        ("ollama", "does not support tools", {"model": "llama3", "tools": [build_chat_tool()]}),
    ],
)
def test_chat_rejects(api, provider, cause, options):
    assert assert_rejected(cause, api.send_chat, provider, **options) == 400


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        ("openai", {"messages": build_chat_round("c" * 40), "temperature": 0.2}),
        ("openai", {"model": "gpt-5.6-sol", "tools": [build_chat_tool("a" * 64)], "reasoning_effort": "none"}),
        ("openai", {"tools": [build_chat_tool(f"t{n}") for n in range(128)], "prompt_cache_key": "k" * 64}),
        ("moonshot", {"messages": build_chat_round(reasoning_content=" ")}),
        ("gemini", {"messages": build_chat_round(call=build_signature_fields("skip_thought_signature_validator"))}),
        ("ollama", {"key": "anything", "model": "llama3:latest"}),
        ("anthropic", {"system": [build_text_block("Layer", **EPHEMERAL)] * 3, **EPHEMERAL}),
        (
            "anthropic",
            {
                "messages": [
                    build_user_message("Hi"),
                    build_tool_use(),
                    build_user_message([build_tool_result()]),
                    build_user_message("And?"),
                ]
            },
        ),
        ("anthropic", {"key": "wrong", "headers": {"x-api-key": "sim-anthropic-key"}}),
    ],
)
def test_a_request_at_the_limits_is_accepted(simulator, api, provider, options):
    api.send_request(provider, **options)
    assert simulator.requests[0].status == 200


@pytest.mark.parametrize(
    ("provider", "status"), [("openai", 401), ("anthropic", 401), ("xai", 400), ("moonshot", 401), ("gemini", 400)]
)
def test_a_wrong_key_is_rejected(api, provider, status):
    assert assert_rejected("(?i)key|authentication", api.send_request, provider, key="sim-ollama-key") == status


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_unknown_model_is_rejected(api, provider):
    assert assert_rejected("gpt-0", api.send_request, provider, model="gpt-0") == (400 if provider == "xai" else 404)


def test_encrypted_reasoning_is_valid_only_unaltered_for_the_same_model_and_key(simulator, api):
    simulator.script(LOOKUP)
    history = api.run_responses_round()
    assert_rejected("invalid_encrypted_content", api.send_responses, history, model="gpt-5.6-sol")
    assert_rejected("invalid_encrypted_content", api.send_responses, history, key="sim-openai-key-2")
    history[1]["encrypted_content"] += "0"
    assert_rejected("invalid_encrypted_content", api.send_responses, history)
    del history[1]["encrypted_content"]
    assert assert_rejected("not persisted", api.send_responses, history) == 404


def test_item_ids_must_be_dropped_with_their_reasoning_item(simulator, api):
    simulator.script(LOOKUP)
    history = api.run_responses_round()
    del history[1]
    for item in history[1:3]:
        assert_rejected(f"{item['id']}.*without its required", api.send_responses, history)
        del item["id"]
    assert api.send_responses(history).status == "completed"


def test_thinking_replays_only_unaltered_for_the_same_model_and_key(simulator, api):
    simulator.script(LOOKUP)
    history = api.run_messages_round()
    assert_rejected("Invalid `signature`", api.send_messages, history, model="claude-opus-5")
    assert_rejected("Invalid `signature`", api.send_messages, history, key="sim-anthropic-key-2")
    history[1]["content"][0]["thinking"] = "Edited"
    assert_rejected("Invalid `signature`", api.send_messages, history)
    history[1]["content"][0] |= {"thinking": "", **EPHEMERAL}
    assert_rejected("cache_control", api.send_messages, history)


def test_thinking_is_bound_to_its_prefix_on_the_binding_models_only(simulator, api):
    simulator.script(LOOKUP, LOOKUP)
    unbound, bound = api.run_messages_round(), api.run_messages_round(model="claude-sonnet-5-5")
    api.send_messages(unbound, system="Changed")
    for change in (
        {"system": "Changed"},
        {"tools": [build_messages_tool()]},
        {"messages": [build_user_message("Changed"), *bound[1:]]},
    ):
        assert_rejected(
            "bound to a different", api.send_messages, **{"messages": bound, **change}, model="claude-sonnet-5-5"
        )
    api.send_messages(
        [build_user_message([build_text_block("Hi", **EPHEMERAL)]), *bound[1:]], model="claude-sonnet-5-5"
    )
    api.send_messages(
        bound,
        model="claude-sonnet-5-5",
        system="Changed",
        thinking={"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}},
        headers={"anthropic-beta": "thinking-binding-controls-2026-08-01"},
    )
    del bound[1]["content"][0]
    assert api.send_messages(bound, model="claude-sonnet-5-5", system="Changed").stop_reason == "end_turn"


def iterate_paths(value, path=()):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else []):
        yield (*path, key)
        yield from iterate_paths(child, (*path, key))


def test_a_value_of_the_wrong_type_anywhere_is_never_a_server_error(simulator, api):
    simulator.responder = lambda _: LOOKUP
    marked = build_user_message([{"type": "input_text", "text": "More", **BREAKPOINT}])
    api.send_responses(
        [*api.run_responses_round(), marked], tools=[build_responses_tool()], reasoning={"effort": "low"}
    )
    api.send_messages(
        api.run_messages_round(), tools=[build_messages_tool()], system=[build_text_block("Layer", **EPHEMERAL)]
    )
    api.send_chat("gemini", api.run_chat_round("gemini"), tools=[build_chat_tool()])
    for exchange in simulator.requests[1::2]:
        headers = {name: exchange.headers.get(name, "") for name in ("authorization", "anthropic-version")}
        for *parents, last in iterate_paths(exchange.body):
            for invalid_value in (None, 7, "", [], [7], {"type": []}):
                container = body = copy.deepcopy(exchange.body)
                for key in parents:
                    container = container[key]
                container[last] = invalid_value
                assert api.http.post(exchange.path, content=orjson.dumps(body), headers=headers).status_code < 500, body
