import json
from decimal import Decimal

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from runtime.simulator import DEFAULT_TEXT, NO_USAGE, Call, Counts, Say, Turn
from tests.runtime.simulator.clients import (
    SCHEMA,
    build_assistant_message,
    build_chat_tool,
    build_messages_tool,
    build_responses_tool,
    build_text_block,
    build_user_message,
    generate_text,
)

CHAT_PROVIDERS = ["openai", "xai", "moonshot", "gemini", "ollama"]
PARALLEL = Say("Checking.", [Call("lookup", {"id": 1}), Call("lookup", {"id": 2})])


def assert_tool_round_parsed(conversation):
    assert (conversation.system, conversation.tools) == ("Be brief.", {"lookup": SCHEMA})
    assert conversation.turns == [
        Turn("user", "Hi"),
        Turn("assistant", "Checking.", list(PARALLEL.calls)),
        Turn("tool", results=["42", "42"]),
    ]
    assert (conversation.last_user_text, conversation.results) == ("Hi", ["42", "42"])
    assert conversation.text == 'Be brief.\nHi\nChecking.\nlookup {"id":1}\nlookup {"id":2}\n42\n42'


def test_a_tool_round_replays_on_responses(simulator, api):
    simulator.script(PARALLEL)
    history = api.run_responses_round()
    reply = api.send_responses(history, instructions="Be brief.", tools=[build_responses_tool()])
    assert [item.get("type") for item in history[1:4]] == ["reasoning", "message", "function_call"]
    assert (history[2]["phase"], reply.output[1].phase, reply.output_text) == (
        "commentary",
        "final_answer",
        DEFAULT_TEXT,
    )
    assert_tool_round_parsed(simulator.requests[-1].conversation)


def test_a_tool_round_replays_on_messages(simulator, api):
    simulator.script(PARALLEL)
    reply = api.send_messages(api.run_messages_round(), system="Be brief.", tools=[build_messages_tool()])
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert_tool_round_parsed(simulator.requests[-1].conversation)


@pytest.mark.parametrize("provider", CHAT_PROVIDERS)
def test_a_tool_round_replays_on_chat(simulator, api, provider):
    simulator.script(PARALLEL)
    history = [{"role": "system", "content": "Be brief."}, *api.run_chat_round(provider)]
    assert api.send_chat(provider, history, tools=[build_chat_tool()]).choices[0].message.content == DEFAULT_TEXT
    assert_tool_round_parsed(simulator.requests[-1].conversation)


def test_replies_satisfy_the_sdks_own_types(simulator, api):
    simulator.script(PARALLEL, PARALLEL, PARALLEL)
    assert Response.model_validate(api.send_responses().to_dict()).status == "completed"
    assert Message.model_validate(api.send_messages().to_dict()).stop_reason == "tool_use"
    assert ChatCompletion.model_validate(api.send_chat("openai").to_dict()).choices[0].finish_reason == "tool_calls"


def test_results_are_those_since_the_last_user_text(simulator, api):
    simulator.script(PARALLEL)
    history = api.run_messages_round()
    history[-1]["content"].append(build_text_block("Now sum up."))
    api.send_messages(history)
    conversation = simulator.requests[-1].conversation
    assert (conversation.last_user_text, conversation.results) == ("Now sum up.", [])


def test_a_reply_over_the_output_limit_is_truncated_and_billed_at_the_limit(simulator, api):
    simulator.responder = lambda conversation: Call("lookup", {"note": generate_text(200)})
    response = api.send_responses(max_output_tokens=50)
    choice = api.send_chat("openai", max_completion_tokens=50).choices[0]
    message = api.send_messages(max_tokens=50)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (choice.finish_reason, message.stop_reason, message.content[-1].input) == ("length", "max_tokens", {})
    for arguments in (response.output[-1].arguments, choice.message.tool_calls[0].function.arguments):
        with pytest.raises(json.JSONDecodeError, match="Unterminated string"):
            json.loads(arguments)
    assert [exchange.usage.output for exchange in simulator.requests] == [50, 50, 50]


def test_reasoning_can_use_up_the_whole_limit(simulator, api):
    simulator.script(Say("Never written.", reasoning_tokens=500))
    assert [item.type for item in api.send_responses(max_output_tokens=100).output] == ["reasoning"]


def test_a_forced_stop_takes_each_protocols_form(simulator, api):
    simulator.script(Say(stop="failed"), Say("No.", stop="refusal"), Say(stop="refusal"), Say(stop="pause_turn"))
    assert api.send_responses().error.code == "server_error"
    assert api.send_responses().output[-1].content[0].refusal == "No."
    assert api.send_messages().stop_details.type == "refusal"
    assert api.send_messages().stop_reason == "pause_turn"


@pytest.mark.parametrize(
    ("provider", "completion", "reasoning"),
    [("openai", 100, 70), ("moonshot", 100, 70), ("xai", 30, 70), ("gemini", 30, None)],
)
def test_each_provider_reports_reasoning_in_its_own_way(simulator, api, provider, completion, reasoning):
    simulator.script(Say("Hi", reasoning_tokens=70, usage=Counts(fresh=10, cache_read=5, output=100)))
    usage = api.send_chat(provider).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (15, completion, 115)
    assert getattr(usage.completion_tokens_details, "reasoning_tokens", None) == reasoning
    assert usage.prompt_tokens_details.cached_tokens == 5


def test_anthropic_leaves_cached_tokens_out_of_input_and_openai_does_not(simulator, api):
    simulator.responder = lambda _: Say("Hi", usage=Counts(fresh=1000, cache_read=6000, cache_write=3000, output=500))
    assert api.send_responses().usage.input_tokens == 10_000
    assert api.send_messages().usage.input_tokens == 1000
    assert [exchange.cost for exchange in simulator.requests] == [Decimal("0.0785"), Decimal("0.0157")]
    assert simulator.bill == Decimal("0.0942")


def test_the_long_context_tier_reprices_the_whole_request(simulator, api):
    simulator.script(*(Say("Hi", usage=Counts(fresh=n, output=1000)) for n in (272_000, 272_001, 199_999, 200_000)))
    api.send_responses(), api.send_responses(), api.send_chat("xai")
    assert api.send_chat("xai").usage.cost_in_usd_ticks == 8_120_000_000
    assert [exchange.cost for exchange in simulator.requests] == [
        *map(Decimal, ("2.77", "5.51502", "0.405998", "0.812"))
    ]


def test_a_reply_without_usage_is_still_billed(simulator, api):
    simulator.script(Say("Hi", usage=NO_USAGE))
    assert api.send_chat("openai").usage is None
    assert simulator.bill > 0


def test_a_call_is_billed_as_the_model_that_served_it(simulator, api):
    usage = Counts(fresh=1000, output=1000)
    simulator.script(Say("Hi", usage=usage), Say("Hi", usage=usage, served_model="grok-4.6"))
    assert [api.send_chat("xai", model="grok-4-1-fast-reasoning").model for _ in range(2)] == ["grok-4.3", "grok-4.6"]
    assert [exchange.cost for exchange in simulator.requests] == [Decimal("0.00375"), Decimal("0.008")]


def test_ollama_truncates_an_overlong_prompt_silently(simulator, api):
    history = [
        build_user_message("The code is 7. " + generate_text(5000)),
        build_assistant_message("Noted."),
        build_user_message(generate_text(5000) + " What is the code?"),
    ]
    assert api.send_chat("ollama", history, model="llama3").usage.prompt_tokens <= 8192
    assert (
        api.send_chat(
            "ollama", [build_user_message("The code is 7. " + generate_text(9000))], model="llama3"
        ).usage.prompt_tokens
        == 8192
    )
    assert not any("The code is 7" in exchange.conversation.text for exchange in simulator.requests)
