"""`Parameters` and strict tools on each protocol: sent, emulated, or refused by name."""

from dataclasses import replace

import pytest

from runtime.billing.attempts import SkipReason
from runtime.budget import MemoryLedger
from runtime.catalogue import Provider
from runtime.parameters import Parameters, ResponseFormat
from runtime.providers.failures import FailureReason
from runtime.providers.parameter_support import adapt_parameters
from runtime.requests import ModelRequest
from runtime.router import Terms
from runtime.simulator import NO_USAGE, Call, Say, calls
from runtime.toolset import ToolSchema, ToolSet
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    ONE_PER_API,
    ONE_PER_PROVIDER,
    RESPONSES,
    add_model,
    build_round_messages,
    call_model,
    generate_prose,
)
from tests.runtime.streaming import RecordingListener

# The properties are not in alphabetical order.
SCHEMA = (
    '{"type":"object","properties":{"reason":{"type":"string"},"answer":{"type":"integer"}},'
    '"required":["reason","answer"],"additionalProperties":false}'
)
ANSWER = '{"reason":"a","answer":1}'
TOOLS = ToolSet((ToolSchema("stock.get", "Read the stock.", SCHEMA), ToolSchema("price_get", "Read a price.", SCHEMA)))
STRICT_TOOLS = ToolSet(tuple(replace(schema, strict=True) for schema in TOOLS.schemas))
SINGLE_SETTINGS = {
    "temperature": 0.2,
    "top_p": 0.5,
    "top_k": 5,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "seed": 7,
    "stop": ("\n", "a", "b", "c", "d", "e" * 40),
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "response_format": ResponseFormat(),
    "verbosity": "low",
    "allows_reasoning": False,
}


@pytest.mark.parametrize("name", SINGLE_SETTINGS)
def test_every_shipped_model_accepts_a_parameter_or_is_skipped_by_its_name(router, catalogue, name):
    parameters = Parameters(**{name: SINGLE_SETTINGS[name]})
    for model in catalogue.models.values():
        if model.kind == "chat" and model.tools and model.provider in router.endpoints:
            completion = call_model(router, model.id, tools=TOOLS, parameters=parameters)
            assert completion.success or completion.attempts[0].parameter == name, completion.attempts


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (MESSAGES, "temperature"),
        ("gpt-6.2-sol", "top_p"),
        ("kimi-k3", "temperature"),
        (RESPONSES, "seed"),
        (CHAT, "presence_penalty"),
        ("claude-sonnet-5-5", "tool_choice"),
        ("llama3.1", "tool_choice"),
    ],
)
def test_an_unsupported_parameter_skips_the_model_before_any_request(router, simulator, model, name):
    parameters = Parameters(**{name: SINGLE_SETTINGS[name]})
    skipped, used = call_model(router, [model, "gpt-4o"], tools=TOOLS, parameters=parameters).attempts
    assert (skipped.reason, skipped.parameter, used.reason) == (SkipReason.UNSUPPORTED_PARAMETER, name, None)
    assert f"`{name}`" in skipped.error
    (request,) = simulator.requests
    assert request.body[name] == SINGLE_SETTINGS[name]


@pytest.mark.parametrize(("model", "top_p"), [(MESSAGES, 1), (RESPONSES, 1), ("kimi-k3", 0.95)])
def test_a_default_value_is_omitted_and_keeps_reasoning(router, simulator, model, top_p):
    parameters = Parameters(temperature=1, top_p=top_p, frequency_penalty=0, presence_penalty=0)
    assert call_model(router, model, parameters=parameters).reply.usage.reasoning
    assert simulator.requests[0].body.keys().isdisjoint(SINGLE_SETTINGS)


def test_sampling_disables_reasoning_only_if_the_request_sets_no_effort(router, simulator):
    parameters = Parameters(temperature=0)
    assert call_model(router, RESPONSES, parameters=parameters).used.effort == "none"
    assert simulator.requests[0].body["temperature"] == 0
    assert call_model(router, RESPONSES, parameters=parameters, effort="high").attempts[0].parameter == "temperature"


@pytest.mark.parametrize(
    ("model", "effort"), [(MESSAGES, "none"), (RESPONSES, "none"), ("claude-sonnet-5-6", "low"), ("gpt-4o", None)]
)
def test_reasoning_is_disabled_or_else_lowest(router, model, effort):
    completion = call_model(router, model, parameters=Parameters(allows_reasoning=False))
    assert (completion.used.effort, bool(completion.reply.usage.reasoning)) == (effort, effort == "low")


@pytest.mark.parametrize("model", [*ONE_PER_API, "kimi-k3", "gemini-3.1-pro-preview"])
@pytest.mark.parametrize(("required_tool", "expected"), [("", "stock.get"), ("price_get", "price_get")])
def test_a_forced_tool_is_called(router, model, required_tool, expected):
    parameters = Parameters(tool_choice="required", required_tool=required_tool)
    (call,) = call_model(router, model, tools=TOOLS, parameters=parameters).reply.message.calls
    assert call.name == expected


def test_a_forced_tool_disables_thinking_where_the_catalogue_requires_it(router, simulator):
    model = add_model(router, "claude", MESSAGES, parameters={"tool_choice_required": "without_reasoning"})
    assert call_model(router, model, tools=TOOLS, parameters=Parameters(tool_choice="required")).reply.message.calls
    assert simulator.requests[0].body["thinking"] == {"type": "disabled"}


def test_a_self_hosted_model_gets_no_parameter_that_its_server_would_ignore(catalogue):
    provider = Provider(name="local")
    model = catalogue.models["gpt-4o"].model_copy(update={"parameters": {}})
    parameters = Parameters(top_k=5, tool_choice="required", required_tool="price_get")
    request = adapt_parameters(ModelRequest((GOAL,), tools=TOOLS, parameters=parameters), model, provider)
    assert (request.tools.schemas, request.parameters) == (TOOLS.schemas[1:], replace(parameters, required_tool=""))

    request = ModelRequest((GOAL,), parameters=Parameters(response_format=ResponseFormat(SCHEMA)))
    assert adapt_parameters(request, model, provider) is request
    request = adapt_parameters(request, model.model_copy(update={"api": "responses"}), provider)
    assert (request.parameters.response_format, SCHEMA in request.layers[-1]) == (None, True)


def test_a_required_tool_must_be_in_the_request(router):
    parameters = Parameters(tool_choice="required", required_tool="other")
    assert call_model(router, CHAT, tools=TOOLS, parameters=parameters).attempts[0].parameter == "tool_choice"


@pytest.mark.parametrize("model", [*ONE_PER_PROVIDER, "llama3"])
def test_tool_choice_none_prevents_calls(router, simulator, model):
    simulator.responder = lambda conversation: Say("No.", [Call(name) for name in conversation.tools])
    parameters = Parameters(tool_choice="none", parallel_tool_calls=False)
    message = call_model(router, model, tools=TOOLS, parameters=parameters).reply.message
    assert (message.text, message.calls) == ("No.", ())


@pytest.mark.parametrize("model", [*ONE_PER_PROVIDER, "responses-only-parallel", "messages-only-parallel"])
def test_without_parallel_calls_a_reply_has_one_call_and_can_be_continued(router, simulator, model):
    add_model(router, "responses-only-parallel", RESPONSES, parameters={"parallel_tool_calls": "never"})
    add_model(router, "messages-only-parallel", MESSAGES, parameters={"parallel_tool_calls": "never"})
    simulator.script(calls(Call("price_get"), Call("stock_get")))
    settings = {"tools": TOOLS, "parameters": Parameters(parallel_tool_calls=False)}
    history = build_round_messages(call_model(router, model, **settings))
    assert [call.name for call in history[0].calls] == ["price_get"]
    assert call_model(router, model, GOAL, *history, **settings).success


@pytest.mark.parametrize("model", ONE_PER_API)
def test_strict_tools_are_sent_in_the_callers_order(router, simulator, model):
    assert call_model(router, model, tools=STRICT_TOOLS).success
    (request,) = simulator.requests
    assert list(request.conversation.tools) == ["stock_get", "price_get"]
    assert request.raw.count(b'"strict":true') == request.raw.count(SCHEMA.encode()) == 2


@pytest.mark.parametrize("model", ["llama3.1", "gemini-3.1-pro-preview"])
def test_a_strict_tool_is_validated_locally_for_a_model_that_would_ignore_it(router, simulator, model):
    simulator.script(Call("stock_get", {"reason": "a", "answer": 1}), Call("stock_get", {"reason": "a", "answer": "1"}))
    valid, invalid = (call_model(router, [model, MESSAGES], tools=STRICT_TOOLS) for _ in range(2))
    assert (valid.used.model, valid.reply.message.calls[0].name) == (model, "stock.get")
    assert [attempt.reason for attempt in invalid.attempts] == [FailureReason.INVALID_OUTPUT, None]
    assert b'"strict"' not in simulator.requests[0].raw
    assert (valid.cost + invalid.cost, router.cooldowns.get_all()) == (simulator.bill, {})


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
@pytest.mark.parametrize("strict", [True, False])
def test_a_schema_reaches_the_model_as_written_with_its_description(router, simulator, model, strict):
    response_format = ResponseFormat(SCHEMA, "verdict", "A judge's verdict.", strict)
    assert call_model(router, model, parameters=Parameters(response_format=response_format)).success
    (request,) = simulator.requests
    is_instruction = model == MESSAGES and not strict
    assert (SCHEMA in request.conversation.system) == is_instruction
    assert (SCHEMA.encode() in request.raw) != is_instruction
    assert b"A judge's verdict." in request.raw


@pytest.mark.parametrize(
    ("step", "strict", "expected_text"),
    [
        (ANSWER, True, ANSWER),
        (f"```json\n{ANSWER}\n```", True, ANSWER),
        ('{"reason":"a"}', True, None),
        ("No JSON.", True, None),
        ("No JSON.", False, "No JSON."),
        (Say('{"reason"', stop="length"), True, '{"reason"'),
        (Say("Checking.", [Call("price_get")]), True, "Checking."),
    ],
)
def test_a_schema_that_the_provider_cannot_enforce_is_an_instruction_and_validated_if_strict(
    router, simulator, step, strict, expected_text
):
    simulator.script(step)
    parameters, listener = Parameters(response_format=ResponseFormat(SCHEMA, strict=strict)), RecordingListener()
    completion = call_model(router, "kimi-k3", tools=TOOLS, parameters=parameters, terms=Terms(text_listener=listener))
    assert SCHEMA in simulator.requests[0].conversation.system
    assert completion.attempts[0].reason == (None if expected_text else FailureReason.INVALID_OUTPUT)
    assert (listener.text, listener.discarded_texts) == (expected_text or "", [])
    assert completion.cost == simulator.bill


@pytest.mark.parametrize("model", ONE_PER_API)
def test_json_mode_and_verbosity_are_native_or_instructions(router, simulator, model):
    assert call_model(router, model, parameters=Parameters(response_format=ResponseFormat(), verbosity="low")).success
    (request,) = simulator.requests
    assert "JSON" in request.conversation.system
    assert (b'"json_object"' in request.raw) == (model != MESSAGES)
    assert (
        (b'"verbosity":"low"' in request.raw) == ("concise" not in request.conversation.system) == (model == RESPONSES)
    )


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize("strict", [True, False])
def test_the_reservation_covers_a_large_schema(router, simulator, model, strict):
    class RecordingLedger(MemoryLedger):
        def reserve(self, estimate):
            self.input_tokens = estimate.input_tokens
            return super().reserve(estimate)

    schema, ledger = f'{{"description":"{generate_prose("stock")}",{SCHEMA[1:]}', RecordingLedger()
    parameters = Parameters(response_format=ResponseFormat(schema, strict=strict))
    assert call_model(router, model, parameters=parameters, terms=Terms(ledger)).success
    assert 2_000 < simulator.requests[0].usage.input <= ledger.input_tokens


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
@pytest.mark.parametrize("chunk_characters", [None, 1, 4])
def test_the_text_ends_before_the_first_stop_sequence(router, simulator, model, chunk_characters):
    simulator.script(Say("One EN two END three HALT", [Call("price_get")], chunk_characters=chunk_characters))
    listener = RecordingListener()
    terms = Terms(text_listener=listener if chunk_characters else None)
    completion = call_model(router, model, tools=TOOLS, parameters=Parameters(stop=("HALT", "END")), terms=terms)
    reply = completion.reply
    assert (reply.message.text, reply.message.calls, reply.complete) == ("One EN two ", (), True)
    # Chat Completions does not report which sequence it matched.
    assert reply.stop_sequence == ("" if "stop" in simulator.requests[0].body else "END")
    assert (listener.text, listener.discarded_texts) == ("One EN two " if chunk_characters else "", [])
    assert completion.cost == simulator.bill


def test_the_start_of_a_stop_sequence_at_the_end_is_streamed(router, simulator):
    simulator.script(Say("Until the EN", chunk_characters=1))
    listener = RecordingListener()
    reply = call_model(router, CHAT, parameters=Parameters(stop=("END",)), terms=Terms(text_listener=listener)).reply
    assert (listener.text, listener.discarded_texts, reply.stop_sequence) == ("Until the EN", [], "")
    assert len(listener.chunks) > 5


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize("sequence", ["\n", "END"])
def test_a_stop_sequence_at_the_start_is_no_defect(router, simulator, model, sequence):
    simulator.script(f"{sequence}More.")
    reply = call_model(router, model, parameters=Parameters(stop=(sequence,))).reply
    assert (reply.message.text, reply.message.defect, reply.stop_sequence) == ("", None, sequence)


def test_an_empty_reply_is_no_defect_if_the_provider_applied_the_stop_sequences(router, simulator):
    simulator.script("END More.")
    message = call_model(router, "gemini-3.1-pro-preview", parameters=Parameters(stop=("END",))).reply.message
    assert (message.text, message.defect) == ("", None)


def test_text_after_a_stop_sequence_counts_towards_an_estimated_cost(router, simulator):
    simulator.script(Say(f"One.END{generate_prose('stock')}", usage=NO_USAGE))
    model = add_model(router, "no-stop", "gpt-4o", parameters={"stop": "never"})
    attempt = call_model(router, model, parameters=Parameters(stop=("END",))).used
    assert attempt.cost + attempt.held >= simulator.bill
