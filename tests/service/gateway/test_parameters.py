"""A parameter is honoured or refused by name."""

import json

import pytest

from runtime.documents.loading import MAX_CHARACTERS
from runtime.simulator import Call, Say
from tests.service.gateway.conftest import MODELS, build_body, list_settled_calls, use_protocols


def build_file_part(text, filename="notes"):
    return {"type": "file", "file": {"filename": filename, "file_data": f"data:text/plain,{text}"}}


USER = {"role": "user", "content": "Hello."}
REFUSED_FIELDS = {
    "/v1/chat/completions": [
        ("n", {"n": 2}),
        ("logprobs", {"logprobs": True}),
        ("logit_bias", {"logit_bias": {"50256": -100}}),
        ("web_search_options", {"web_search_options": {}}),
        ("service_tier", {"service_tier": "priority"}),
        ("functions", {"functions": []}),
        ("temperature", {"temperature": "hot"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("input_audio", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}),
        ("file_id", {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]}),
        ("call_9", {"messages": [USER, {"role": "tool", "tool_call_id": "call_9", "content": ""}]}),
        ("Two tools", {"tools": [{"type": "function", "function": {"name": "same"}}] * 2}),
        ("user", {"user": "a\nb"}),
        ("messages", {"messages": []}),
        ("repetitions", {"messages": [{"role": "user", "content": [build_file_part("a")] * 101}]}),
        (
            "total limit",
            {"messages": [{"role": "user", "content": [build_file_part("a " * (MAX_CHARACTERS // 4))] * 3}]},
        ),
    ],
    "/v1/responses": [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("web_search", {"tools": [{"type": "web_search"}]}),
        ("metadata", {"metadata": {"order": 2**70}}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
        ("reasoning.context", {"reasoning": {"context": "current_turn"}}),
        ("web_search", {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}, USER]}),
        ("item_reference", {"input": [{"id": "msg_1"}]}),
        ("call_9", {"input": [USER, {"type": "function_call", "call_id": "call_9", "name": "f"}, USER]}),
    ],
    "/v1/messages": [
        ("web_search_20250305", {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]}),
        ("mcp_servers", {"mcp_servers": []}),
        ("inference_geo", {"inference_geo": "us"}),
        ("speed", {"speed": "fast"}),
        ("max_tokens", {"max_tokens": None}),
        ("Prefill", {"messages": [USER, {"role": "assistant", "content": "{"}]}),
        (
            "Image 1",
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x:y"}}]}]},
        ),
    ],
}


def test_what_cannot_be_honoured_is_refused_by_name(sdk, http, simulator):
    for name, fields in REFUSED_FIELDS[sdk.path]:
        response = http.post(sdk.path, json=build_body(sdk, **fields))

        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), name
        assert name in error["message"]
    assert (simulator.requests, list_settled_calls()) == ([], [])


@use_protocols("chat")
def test_null_and_default_values_are_accepted(sdk, http):
    fields = {"n": 1, "logprobs": False, "logit_bias": {}, "audio": None, "temperature": 1, "store": True}
    assert http.post(f"{sdk.path}?beta=true", json=build_body(sdk, **fields)).status_code == 200


def test_sampling_skips_a_model_that_refuses_it_and_is_refused_if_all_do(sdk, http, simulator, route_to):
    route_to(MODELS["messages"], MODELS["responses"])
    served = http.post(sdk.path, json=build_body(sdk, temperature=0.25, top_p=0.5))
    route_to(MODELS["messages"])
    refused = http.post(sdk.path, json=build_body(sdk, temperature=0.25))

    [exchange] = simulator.requests
    assert served.headers["x-kernova-model"] == MODELS["responses"]
    assert (exchange.body["temperature"], exchange.body["top_p"]) == (0.25, 0.5)
    assert refused.status_code == 400
    assert refused.json()["error"]["message"].startswith("temperature: ")


@use_protocols("chat", "messages")
def test_a_stop_sequence_ends_the_text_on_every_model(sdk, simulator, route_to):
    options = {"stop": "END"} if "chat" in sdk.path else {"stop_sequences": ["END"]}
    for model in MODELS.values():
        route_to(model)
        for stream in (False, True):
            simulator.script(Say("one two END three", chunk_characters=3))

            result = sdk.ask(stream=stream, **options)

            assert result.text == "one two "
            assert result.finish == "stop" or (result.finish, result.reply.stop_sequence) == ("stop_sequence", "END")


@use_protocols("chat")
def test_the_policy_bounds_the_effort_and_the_output_limit(sdk, simulator, route_to):
    route_to(MODELS["responses"], loop={"reasoning_effort": "medium", "max_output_tokens": 500})

    sdk.ask(reasoning_effort="high", max_tokens=9_000)
    sdk.ask(reasoning_effort="low", max_tokens=100)

    sent = [
        (exchange.body["reasoning"]["effort"], exchange.body["max_output_tokens"]) for exchange in simulator.requests
    ]
    assert sent == [("medium", 500), ("low", 100)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_output_limit_below_the_providers_minimum_truncates_the_text(sdk, simulator, route_to, stream):
    route_to(MODELS["responses"])
    simulator.script("Yes, it is a complaint.", "Yes")

    truncated, whole = (sdk.ask(stream=stream, **{sdk.output_limit_field: 1}) for _ in range(2))

    assert (truncated.text, whole.text) == ("Yes", "Yes")
    assert truncated.finish in ("length", "max_tokens", "max_output_tokens")
    assert whole.finish in ("stop", "end_turn", "completed")
    assert simulator.requests[0].body["max_output_tokens"] == 16
    assert all(call.cost_usd <= call.reserved_usd for call in list_settled_calls())


@use_protocols("messages")
@pytest.mark.parametrize("model", [MODELS["responses"], MODELS["messages"]])
def test_a_low_output_limit_disables_reasoning_unless_the_client_asks_for_it(sdk, simulator, route_to, model):
    route_to(model)
    simulator.script(*[Say("Yes", reasoning_tokens=100)] * 4)

    assert sdk.ask(max_tokens=20).text == "Yes"
    assert sdk.ask(max_tokens=20, thinking={"type": "adaptive"}).text == ""
    assert sdk.ask(max_tokens=20, output_config={"effort": "low"}).text == ""
    assert sdk.ask(max_tokens=512).output_tokens > 100


@use_protocols("chat", "responses")
def test_a_history_of_only_system_messages_works_on_every_model(sdk, simulator, route_to):
    for model in MODELS.values():
        route_to(model)
        assert sdk.send([{"role": "system", "content": "Write a greeting."}]).text
        assert b"Write a greeting." in simulator.requests[-1].raw


@use_protocols("chat")
def test_documents_may_have_the_same_name(sdk, simulator):
    parts = [build_file_part(f"content{index}", name) for index, name in enumerate(["(3) a", "a", "a"])]
    sdk.send([{"role": "user", "content": parts}])
    assert all(f"content{index}" in simulator.requests[0].conversation.text for index in range(3))


@use_protocols("chat")
def test_tools_and_their_properties_keep_their_order(sdk, simulator):
    parameters = {"type": "object", "properties": {"why": {"type": "string"}, "answer": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("z", "a")]

    sdk.ask(tools=[*tools, {"type": "function", "function": {"name": "no_parameters"}}])

    sent = simulator.requests[0].conversation.tools
    assert (list(sent), list(sent["z"]["properties"])) == (["z", "a", "no_parameters"], ["why", "answer"])


@use_protocols("responses")
@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_work_on_another_protocol(sdk, simulator, route_to, stream):
    route_to(MODELS["messages"])
    patch_tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    tools = [patch_tool, {"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": [sdk.weather_tool]}]
    calls = [Call("patch", {"input": "aaa"}), Call("sky__get_weather", {"city": "Oslo"})]
    simulator.script(Say(calls=calls))

    first = sdk.ask(stream=stream, tools=tools)
    custom_call, function_call = first.items[-2:]
    custom_output = {"type": "custom_tool_call_output", "call_id": custom_call.call_id, "output": "Applied"}
    sdk.send([USER, *first.items, custom_output, *sdk.render_results([(function_call.call_id, "Snow")])], tools=tools)

    conversation = simulator.requests[-1].conversation
    assert (custom_call.type, custom_call.input) == ("custom_tool_call", "aaa")
    assert (function_call.namespace, function_call.name) == ("sky", "get_weather")
    assert (conversation.calls, conversation.results) == (calls, ["Applied", "Snow"])
    assert "a+" in conversation.tool_descriptions["patch"]


@use_protocols("responses")
def test_additional_tools_are_offered_and_replace_earlier_definitions(sdk, simulator, route_to):
    def build_item(description):
        tool = {"type": "custom", "name": "exec", "description": description}
        namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [tool]}
        return {"type": "additional_tools", "role": "developer", "tools": [namespace]}

    route_to(MODELS["messages"])
    simulator.script(Call("functions__exec", {"input": "1 + 1"}))

    history = [build_item("Old."), USER, build_item("New.")]
    call = sdk.send(history, tools=[sdk.weather_tool], reasoning={"context": "all_turns"}).items[-1]

    conversation = simulator.requests[-1].conversation
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "functions", "exec", "1 + 1")
    assert list(conversation.tools) == ["get_weather", "functions__exec"]
    assert conversation.tool_descriptions["functions__exec"] == "New."


@use_protocols("messages")
def test_a_clients_breakpoints_are_sent_as_placed_and_none_is_added(sdk, simulator, route_to):
    route_to(MODELS["messages"])
    long, short = {"type": "ephemeral", "ttl": "1h"}, {"type": "ephemeral"}
    system = [{"type": "text", "text": "Stable.", "cache_control": long}, {"type": "text", "text": "Volatile."}]
    content = [{"type": "text", "text": "100% a", "cache_control": short}, {"type": "text", "text": "b"}]

    sdk.send([{"role": "user", "content": content}], system=system, tools=[sdk.weather_tool])

    body = simulator.requests[0].body
    assert (body["system"], body["messages"]) == (system, [{"role": "user", "content": content}])
    assert json.dumps(body).count("cache_control") == 2


@use_protocols("chat")
def test_only_a_history_that_may_grow_is_written_to_the_cache(sdk, simulator, route_to):
    route_to(MODELS["messages"])

    sdk.ask()
    sdk.ask(tools=[sdk.weather_tool])

    assert [b"cache_control" in exchange.raw for exchange in simulator.requests] == [False, True]
