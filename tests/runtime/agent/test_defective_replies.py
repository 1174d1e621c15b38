"""Replies that are neither an answer nor a usable tool call."""

import pytest

from runtime.agent.outcomes import Completed, Interrupted
from runtime.catalogue import load_catalogue
from runtime.simulator import NO_USAGE, Call, Raw, Say
from runtime.tools.base import Effect
from tests.runtime.agent.harness import TaskHarness, get_requested_models
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES, call_model, generate_prose, set_simulated_dialect

GEMINI = "gemini-3.1-pro-preview"
CREATE = Call("product_create", {"id": 7})
CALL_JSON = '{"name": "product_create", "parameters": {"id": 7}}'
ONLY_REASONING = Say("Done.", reasoning_tokens=200_000)


def build_task(router, model=CHAT, **options):
    return TaskHarness(router, "Create product 7.", model, **options).add_tool("product.create", effect=Effect.READ)


def get_last_prompt(simulator, index):
    return simulator.requests[index].conversation.last_user_text


def get_output_settings(task):
    return [(estimate.effort, estimate.max_output_tokens) for estimate in task.ledger.estimates]


@pytest.mark.parametrize(
    ("model", "step"),
    [
        (GEMINI, Say(stop="malformed_call")),
        (GEMINI, Say("I will create it.", stop="MALFORMED_FUNCTION_CALL")),
        (CHAT, Say(calls=[Call("product_create", {"id": 1})], stop="UNEXPECTED_TOOL_CALL")),
        (MESSAGES, Say(calls=[Call("product_create", {"id": 1})], stop="malformed_call")),
        (CHAT, Raw(200, {"choices": [{"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]})),
        (CHAT, Raw(400, {"error": {"code": "tool_use_failed", "message": "No.", "failed_generation": "<function="}})),
        (RESPONSES, Raw(200, {"status": "failed", "error": {"code": "tool_use_failed", "message": "No."}})),
        ("llama3.1", Raw(500, {"error": {"message": "error parsing tool call: raw='{', err=unexpected end"}})),
        ("llama3.1", Raw(500, {"error": {"code": 500, "message": "Failed to parse tool call arguments as JSON: x"}})),
    ],
)
def test_a_malformed_call_is_requested_again_and_starts_no_cooldown(router, simulator, model, step):
    task = build_task(router, model)
    simulator.script(step, CREATE, "Done.")
    assert task.run() == Completed("Done.")
    assert (get_requested_models(simulator), task.executed_calls) == ([model] * 3, [("product.create", {"id": 7})])
    assert "could not be parsed" in get_last_prompt(simulator, 1)
    assert router.cooldowns.get_all() == {}
    assert task.ledger.spent == simulator.bill or isinstance(step, Raw)


@pytest.mark.parametrize(
    "text",
    [
        CALL_JSON,
        f"<think>Create it.</think>{CALL_JSON}",
        f"```json\n{CALL_JSON}\n```",
        f"[{CALL_JSON}]",
        f"{CALL_JSON}; {CALL_JSON}",
        f"I will create it now.\n\n{CALL_JSON}",
        CALL_JSON[:-3],
        '{"name": "product.create", "arguments": "{\\"id\\": 7}"}',
        '{"arguments": {"id": 7}, "name": "functions.product_create"}',
        '{"type": "function", "function": {"name": "product_create", "arguments": {}}}',
        '{"tool_calls": [{"function": {"name": "product_create", "arguments": "{}"}}]}',
        '{"type": "tool_use", "name": "product_create", "input": {"id": 7}}',
        '{"name": "invented_tool", "parameters": {"id": 7}}',
        f"<|python_tag|>{CALL_JSON}",
        f"Creating it. <tool_call>\n{CALL_JSON}\n</tool_call>",
        "<tool_call>\n<function=product_create>\n<parameter=id>7</parameter>\n</function>\n</tool_call>",
        '<function=product_create>{"id": 7}</function>',
        '[TOOL_CALLS]product_create[ARGS]{"id": 7}',
        '<function_calls>\n<invoke name="product_create">\n<parameter name="id">7</parameter></invoke>',
        '<xai:function_call name="product_create"><argument name="id">7</argument></xai:function_call>',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.product_create:0<|tool_call_argument_begin|>{}",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>product_create<｜tool▁sep｜>{"id": 7}',
        '<|channel|>commentary to=functions.product_create<|message|>{"id": 7}',
        "[product_create(id=7)]",
        "```tool_code\nprint(default_api.product_create(id=7))\n```",
    ],
)
def test_a_call_written_as_text_is_never_the_answer(router, simulator, text):
    task = build_task(router)
    simulator.script(text, CREATE, "Done.")
    assert task.run() == Completed("Done.")
    assert task.executed_calls == [("product.create", {"id": 7})]
    assert "could not be parsed" in get_last_prompt(simulator, 1)
    assert task.ledger.spent == simulator.bill


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Blue mug", "parameters": {"size": "L"}}',
        '{"name": "blue_mug", "price": 12}',
        '{"name": "blue_mug", "description": "A mug.", "parameters": {"size": "L"}}',
        '{"name": "product_create"}',
        '{"name": "nightly_backup", "args": ["--full"]}',
        '[{"name": "empty_string", "input": ""}]',
        "I called product_create(id=7) and it worked.",
        f"The call was:\n{CALL_JSON}\nIt succeeded.",
        "Qwen writes `<tool_call>` before a name such as product_create.",
        "[" * 50_000,
    ],
    ids=lambda text: text[:40],
)
def test_an_answer_that_only_resembles_a_call_is_kept(router, simulator, text):
    simulator.script(text)
    assert build_task(router, policy={"loop": {"model": CHAT, "max_output_tokens": 60_000}}).run() == Completed(text)


def test_a_requested_example_of_a_call_is_an_answer(router, simulator):
    example = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    simulator.script(example, example)
    assert TaskHarness(router, "Write a JSON call of get_weather.").add_tool("product.get").run() == Completed(example)
    assert TaskHarness(router, "Write a JSON call of any function.").add_tool("product.get").run() == Completed(example)


def test_a_text_call_of_a_tool_outside_the_prompt_prefix_is_recognized(router, simulator):
    simulator.script(CALL_JSON, "Done.")
    task = TaskHarness(router, "Use product_create for product 7.").add_tool("product.create").add_filler_tools(40)
    assert task.run() == Completed("Done.")


@pytest.mark.parametrize("step", [CALL_JSON, Say(stop="malformed_call")])
def test_repeated_malformed_calls_fail_the_task_even_across_resumes(router, simulator, step):
    task = build_task(router, GEMINI)
    simulator.responder = lambda _: step
    task.journal.capacity = 4
    with pytest.raises(Interrupted):
        task.run()
    task.journal.capacity = 100
    outcome = task.run()
    assert (outcome.code, outcome.partial_answer, len(simulator.requests)) == ("invalid_tool_calls", "", 3)
    assert "could not be parsed" in get_last_prompt(simulator, 1)


def test_a_synthesis_that_is_a_call_falls_back_to_the_draft(router, simulator):
    task = build_task(router, None, synthesize=True)
    simulator.script(CREATE, "The draft.", CALL_JSON)
    assert (task.run(), task.warnings) == (Completed("The draft."), ["synthesis_failed"])


def test_every_tier_model_that_lists_efforts_gets_a_moderate_one(router, simulator):
    catalogue = load_catalogue()
    names = {catalogue.models[name].served_as or name for chain in catalogue.tiers.values() for name in chain}
    efforts = {name: call_model(router, name).used.effort for name in names if not name.startswith("llama")}
    assert set(efforts.values()) == {"low", "medium"}
    assert call_model(router, "kimi-k3", effort="max").used.effort == "max"


@pytest.mark.parametrize(
    ("loop_policy", "expected"),
    [
        ({"model": MESSAGES}, [("medium", 8_192), ("low", 16_384), ("low", 32_768)]),
        ({"model": RESPONSES}, [("medium", 8_192), ("low", 16_384), ("none", 32_768)]),
        ({"model": GEMINI}, [("medium", 8_192), ("low", 16_384), ("low", 32_768)]),
        (
            {"model": "kimi-k3", "reasoning_effort": "max", "max_output_tokens": 900},
            [("max", 900), ("high", 900), ("low", 900)],
        ),
    ],
)
def test_a_reasoning_only_reply_changes_the_next_request_across_resumes(router, simulator, loop_policy, expected):
    task = build_task(router, policy={"loop": loop_policy})
    simulator.script(ONLY_REASONING, ONLY_REASONING, "Done.")
    task.journal.capacity = 4
    with pytest.raises(Interrupted):
        task.run()
    task.journal.capacity = 100
    assert task.run() == Completed("Done.")
    # The interrupted run had made the second reservation, and sent nothing for it.
    assert list(dict.fromkeys(get_output_settings(task))) == expected
    assert len(simulator.requests) == 3


def test_inline_reasoning_that_fills_the_limit_raises_it(router, simulator, monkeypatch):
    set_simulated_dialect(monkeypatch, simulator, "gpt-4o", reasoning_tags=("<think>", "</think>"))
    task = build_task(router, "gpt-4o")
    simulator.responder = lambda _: Say("Done.", reasoning_tokens=10_000)
    assert task.run() == Completed("Done.")
    assert get_output_settings(task) == [(None, 8_192), (None, 16_384)]


def test_a_reasoning_only_reply_is_not_retried_if_no_setting_can_change(router, simulator):
    task = build_task(router, policy={"loop": {"model": "kimi-k3", "max_output_tokens": 900}})
    simulator.responder = lambda _: ONLY_REASONING
    outcome = task.run()
    assert (outcome.code, len(simulator.requests)) == ("incomplete_output", 1)
    assert "max_output_tokens" in outcome.message


@pytest.mark.parametrize(
    "step",
    [generate_prose("tone", 900), Call("product_create", {"note": generate_prose("tone", 900)})],
    ids=["text", "call"],
)
def test_truncated_text_or_calls_leave_the_settings_unchanged(router, simulator, step):
    task = build_task(router, MESSAGES)
    simulator.script(step, "Done.")
    assert task.run() == Completed("Done.")
    assert get_output_settings(task) == [("medium", 8_192)] * 2


def test_a_reply_truncated_mostly_by_reasoning_changes_the_settings(router, simulator):
    task = build_task(router, MESSAGES)
    simulator.script(Say(generate_prose("tone"), reasoning_tokens=8_000), "Done.")
    assert task.run() == Completed("Done.")
    assert get_output_settings(task) == [("medium", 8_192), ("low", 16_384)]


def test_a_malformed_call_without_usage_holds_its_unseen_output(router, simulator):
    simulator.script(Say(generate_prose("tone"), stop="malformed_call", usage=NO_USAGE))
    attempt = call_model(router, "gpt-4o").used
    assert attempt.cost < simulator.bill <= attempt.cost + attempt.held


def test_an_empty_truncated_reply_of_a_model_that_does_not_reason_is_requested_again(router, simulator):
    task = build_task(router, policy={"loop": {"model": "gpt-4o", "max_output_tokens": 900}})
    usage = {"prompt_tokens": 10, "completion_tokens": 900}
    simulator.script(Raw(200, {"choices": [{"message": {"content": None}, "finish_reason": "length"}], "usage": usage}))
    assert isinstance(task.run(), Completed)
