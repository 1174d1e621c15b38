"""Replies and request rules in which compatible servers differ."""

import pytest

from runtime.catalogue.pricing import Usage
from runtime.messages import AssistantMessage, UserMessage
from runtime.simulator import Call, Counts, Raw, Say, calls
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    ONE_PER_API,
    ONE_PER_PROVIDER,
    RESPONSES,
    TOOLS,
    build_round_messages,
    call_model,
    get_attempt_reasons,
    set_simulated_dialect,
)

GET_CALL = Call("product_get", {"id": 7})
LOCAL_MODEL = "llama3.1"


def build_chat_reply(content, finish_reason="stop", **fields):
    return Raw(200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}], **fields})


@pytest.mark.parametrize("stop", ["", "eos", "eos_token", "end", "end_turn", "STOP", "COMPLETE", "tool_call", "novel"])
@pytest.mark.parametrize("model", [CHAT, MESSAGES])
def test_an_unknown_finish_reason_is_a_complete_reply(router, simulator, model, stop):
    simulator.script(Say("It costs $12.", stop=stop), Say(calls=[GET_CALL], stop=stop))
    answer, call = call_model(router, model, tools=TOOLS).reply, call_model(router, model, tools=TOOLS).reply
    assert (answer.complete, answer.message.text) == (True, "It costs $12.")
    assert (call.complete, [call.name for call in call.message.calls]) == (True, ["product.get"])


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (CHAT, {"choices": [{"message": {"content": "Done."}}]}),
        (MESSAGES, {"stop_reason": None, "content": [{"type": "text", "text": "Done."}]}),
        (RESPONSES, {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Done."}]}]}),
    ],
)
def test_a_reply_without_a_finish_reason_is_complete(router, simulator, model, body):
    simulator.script(Raw(200, body))
    reply = call_model(router, model).reply
    assert (reply.complete, reply.message.text) == (True, "Done.")


@pytest.mark.parametrize("stop", ["model_length", "MAX_TOKENS", "max_tokens", "model_context_window_exceeded"])
@pytest.mark.parametrize("model", [CHAT, MESSAGES])
def test_each_spelling_of_truncation_drops_the_calls(router, simulator, model, stop):
    simulator.script(Say("Checking.", [GET_CALL], stop=stop))
    reply = call_model(router, model, tools=TOOLS).reply
    assert (reply.complete, reply.message.calls) == (False, ())


@pytest.mark.parametrize("reasoning_tokens", [0, 90])
def test_a_reply_that_reaches_the_limit_without_a_finish_reason_is_truncated(router, simulator, reasoning_tokens):
    details = {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
    simulator.script(build_chat_reply("It co", "", usage={"prompt_tokens": 9, "completion_tokens": 100, **details}))
    assert not call_model(router, LOCAL_MODEL, max_output_tokens=100).reply.complete


@pytest.mark.parametrize("stop", ["sensitive", "SAFETY", "RECITATION", "guardrail_intervened", "content_filtered"])
def test_each_spelling_of_a_filter_starts_no_cooldown(router, simulator, stop):
    simulator.script(Say("Sure,", stop=stop))
    assert (get_attempt_reasons(call_model(router, CHAT)), router.cooldowns.get_all()) == (["content_filter"], {})


@pytest.mark.parametrize(
    "tags",
    [
        ("<think>", "</think>\n\n"),
        ("\n<think>\n", "\n</think>"),
        ("<think></think><think>", "</think>"),
        ("<thought>", "</thought>"),
        ("<reasoning>", "</reasoning>"),
        ("<seed:think>", "</seed:think>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        # The chat template has already written the opening tag.
        ("", "\n</think>\n\n"),
    ],
)
def test_inline_reasoning_is_removed_from_the_answer(router, simulator, monkeypatch, tags):
    set_simulated_dialect(monkeypatch, simulator, LOCAL_MODEL, reasoning_tags=tags)
    simulator.script(Say("It costs $12.", reasoning_tokens=20))
    assert call_model(router, LOCAL_MODEL).reply.message.text == "It costs $12."


@pytest.mark.parametrize("model", ONE_PER_API)
def test_inline_reasoning_is_removed_on_every_api_even_if_unfinished(router, simulator, model):
    simulator.script("<think>Is it 12?</think>It costs $12.", Say("<think>Is it", stop="length"))
    assert [call_model(router, model).reply.message.text for _ in range(2)] == ["It costs $12.", ""]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Explain.", "Such models write <think>first</think> and answer after it."),
        ("Explain.", "It ends with:\n```\n</think>\n```\nThen the answer follows."),
        ("Reply with <reasoning> and <answer> elements.", "<reasoning>6 + 6</reasoning><answer>12</answer>"),
        ("Reply in XML, with reasoning and verdict.", "<reasoning>Late.</reasoning><verdict>Refund.</verdict>"),
        ("What ends a <think> block?", "This line does:\n</think>\nThe answer follows it."),
        ("Explain.", "<think> is the tag that opens a model's reasoning."),
    ],
)
def test_tags_that_belong_to_the_answer_are_kept(router, simulator, prompt, text):
    simulator.script(text)
    assert call_model(router, CHAT, UserMessage(prompt)).reply.message.text == text


def test_reasoning_parts_of_a_content_list_are_not_the_answer(router, simulator):
    simulator.script(build_chat_reply([{"type": "reasoning", "text": "Is it 12?"}, {"type": "text", "text": "12"}]))
    assert call_model(router, CHAT).reply.message.text == "12"


def test_reasoning_details_are_replayed_to_their_model_only(router, simulator, monkeypatch):
    set_simulated_dialect(monkeypatch, simulator, LOCAL_MODEL, reasoning_details=True)
    simulator.script(GET_CALL)
    history = build_round_messages(call_model(router, LOCAL_MODEL, tools=TOOLS))
    assert call_model(router, LOCAL_MODEL, GOAL, *history, tools=TOOLS).success
    assert call_model(router, CHAT, GOAL, *history, tools=TOOLS).success


@pytest.mark.parametrize("first_model", ONE_PER_PROVIDER)
def test_a_server_with_mistrals_rules_continues_any_history(router, simulator, monkeypatch, first_model):
    set_simulated_dialect(monkeypatch, simulator, LOCAL_MODEL, mistral_rules=True)
    simulator.script(calls(GET_CALL, Call("product_get", {"id": 8})))
    history = [GOAL, *build_round_messages(call_model(router, first_model, tools=TOOLS))]
    assert call_model(router, LOCAL_MODEL, *history, tools=TOOLS).success
    assert call_model(router, LOCAL_MODEL, *history, AssistantMessage(), UserMessage("Continue."), tools=TOOLS).success


@pytest.mark.parametrize("field", ["prompt_cache_hit_tokens", "num_cached_tokens", "cache_read_input_tokens"])
def test_each_spelling_of_cache_hits_is_billed_as_reads(router, simulator, monkeypatch, field):
    set_simulated_dialect(monkeypatch, simulator, CHAT, cached_tokens_field=field)
    simulator.script(Say("Done.", usage=Counts(1_000, 9_000, output=20)))
    completion = call_model(router, CHAT)
    assert (completion.used.usage.cache_read, completion.cost) == (9_000, simulator.bill)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 0}, "num_cached_tokens": 4}, Usage(6, 4, output=2)),
        ({"prompt_tokens_details": {"cached_tokens": 4}, "prompt_cache_hit_tokens": 4}, Usage(6, 4, output=2)),
        ({"prompt_token_details": {"cached_tokens": 4}}, Usage(6, 4, output=2)),
        ({"cache_creation_input_tokens": 3}, Usage(7, 0, 3, output=2)),
        ({"prompt_tokens_details": {"cache_creation_input_tokens": 3}}, Usage(7, 0, 3, output=2)),
    ],
)
def test_cache_counts_are_read_once_from_any_field(router, simulator, fields, expected):
    simulator.script(build_chat_reply("Done.", usage={"prompt_tokens": 10, "completion_tokens": 2, **fields}))
    assert call_model(router, CHAT).used.usage == expected
