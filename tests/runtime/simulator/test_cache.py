import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from runtime.simulator import Say
from tests.runtime.simulator.clients import (
    BREAKPOINT,
    EPHEMERAL,
    build_assistant_message,
    build_messages_tool,
    build_text_block,
    build_user_message,
    generate_text,
)

# 2,000 tokens at each provider's factor, plus 3 of framing.
ANTHROPIC_LAYER_TOKENS, OPENAI_LAYER_TOKENS = 2563, 2043
LAYER = [build_text_block(generate_text(2000), **EPHEMERAL)]
EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}


def build_developer_message(word="alpha", marker=BREAKPOINT):
    return {"role": "developer", "content": [{"type": "input_text", "text": generate_text(2000, word), **marker}]}


def get_cache_usage(simulator):
    """Return the tokens that each request read from and wrote to the cache."""
    return [(exchange.usage.cache_read, exchange.usage.cache_write) for exchange in simulator.requests]


def test_anthropic_writes_at_a_marker_and_reads_it_back(simulator, api):
    first, second = (api.send_messages([build_user_message(goal)], system=LAYER).usage for goal in ("One", "Two"))
    assert (first.cache_creation_input_tokens, first.cache_read_input_tokens) == (ANTHROPIC_LAYER_TOKENS, 0)
    assert (second.cache_creation_input_tokens, second.cache_read_input_tokens) == (0, ANTHROPIC_LAYER_TOKENS)
    assert first.input_tokens == second.input_tokens == 4


def test_anthropic_caches_nothing_unmarked_or_below_the_models_minimum(simulator, api):
    api.send_messages(system=generate_text(2000))
    api.send_messages(system=[build_text_block(generate_text(500), **EPHEMERAL)])
    api.send_messages(system=[build_text_block(generate_text(500), **EPHEMERAL)], model="claude-opus-5")
    assert get_cache_usage(simulator) == [(0, 0), (0, 0), (0, 643)]


@pytest.mark.parametrize(
    "change", [{"tools": [build_messages_tool()]}, {"key": "sim-anthropic-key-2"}, {"model": "claude-opus-5"}]
)
def test_other_tools_another_key_or_another_model_miss(simulator, api, change):
    api.send_messages(system=LAYER)
    assert api.send_messages(system=LAYER, **change).usage.cache_read_input_tokens == 0


def test_an_edit_to_a_later_layer_keeps_the_earlier_one(simulator, api):
    for word in ("beta", "gamma"):
        api.send_messages(system=[*LAYER, build_text_block(generate_text(2000, word), **EPHEMERAL)])
    assert get_cache_usage(simulator) == [
        (0, 2 * ANTHROPIC_LAYER_TOKENS),
        (ANTHROPIC_LAYER_TOKENS, ANTHROPIC_LAYER_TOKENS),
    ]


def test_a_changed_tool_choice_invalidates_the_messages_but_not_the_system_prompt(simulator, api):
    for choice in ("auto", "none"):
        api.send_messages(system=LAYER, tools=[], tool_choice={"type": choice}, **EPHEMERAL)
    assert get_cache_usage(simulator)[1] == (ANTHROPIC_LAYER_TOKENS, 4)


def test_a_read_renews_the_ttl(simulator, api):
    for elapsed_seconds in (0, 200, 200, 301):
        simulator.advance(elapsed_seconds)
        api.send_messages(system=LAYER)
    simulator.drop_cache()
    api.send_messages(system=LAYER)
    assert [bool(read) for read, _ in get_cache_usage(simulator)] == [False, True, True, False, False]


def test_a_longer_ttl_costs_more_and_expires_later(simulator, api):
    system = [build_text_block(generate_text(2000), cache_control={"type": "ephemeral", "ttl": "1h"})]
    simulator.script(Say(reasoning_tokens=0))
    assert api.send_messages(system=system).usage.cache_creation.ephemeral_1h_input_tokens == ANTHROPIC_LAYER_TOKENS
    assert simulator.bill == Decimal(ANTHROPIC_LAYER_TOKENS * 4 + 4 * 2) / 1_000_000
    simulator.advance(3500)
    assert api.send_messages(system=system).usage.cache_read_input_tokens == ANTHROPIC_LAYER_TOKENS


@pytest.mark.parametrize(("added", "read"), [(19, ANTHROPIC_LAYER_TOKENS), (20, 0)])
def test_anthropic_looks_back_twenty_blocks(api, added, read):
    api.send_messages([build_user_message(generate_text(2000))], **EPHEMERAL)
    longer = [build_user_message([build_text_block(generate_text(2000)), *[build_text_block("More")] * added])]
    assert api.send_messages(longer, **EPHEMERAL).usage.cache_read_input_tokens == read


def test_a_run_of_calls_or_results_counts_once_in_the_lookback(api):
    api.send_messages([build_user_message(generate_text(2000))], **EPHEMERAL)
    calls = [{"type": "tool_use", "id": f"c{n}", "name": "lookup", "input": {}} for n in range(30)]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "42"} for call in calls]
    usage = api.send_messages(
        [build_user_message(generate_text(2000)), build_assistant_message(calls), build_user_message(results)],
        **EPHEMERAL,
    ).usage
    assert usage.cache_read_input_tokens == ANTHROPIC_LAYER_TOKENS


def test_a_prefix_is_not_readable_until_its_reply_begins(simulator, api):
    gate, arrived = threading.Event(), threading.Event()
    simulator.responder = lambda _: arrived.set() or Say("Hi", gate=gate)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(api.send_messages, system=LAYER)
        assert arrived.wait(10)
        simulator.script("Hi")
        second = api.send_messages(system=LAYER)
        assert not first.done()
        gate.set()
    assert second.usage.cache_creation_input_tokens == ANTHROPIC_LAYER_TOKENS


def test_openai_caches_the_whole_prompt_by_default(simulator, api):
    history = [build_developer_message(marker={}), build_user_message("One")]
    api.send_responses(history)
    api.send_responses([*history, build_assistant_message("Yes"), build_user_message("Two")])
    api.send_responses([build_developer_message(marker={}), build_user_message("Other")])
    assert get_cache_usage(simulator) == [
        (0, OPENAI_LAYER_TOKENS + 4),
        (OPENAI_LAYER_TOKENS + 4, 8),
        (0, OPENAI_LAYER_TOKENS + 4),
    ]


def test_openai_explicit_mode_writes_only_at_breakpoints(simulator, api):
    api.send_responses([build_developer_message(marker={}), build_user_message("One")], **EXPLICIT)
    api.send_responses([build_developer_message(), build_user_message("One")], **EXPLICIT)
    details = api.send_responses(
        [build_developer_message(), build_user_message("Two")], **EXPLICIT
    ).usage.input_tokens_details
    assert get_cache_usage(simulator)[:2] == [(0, 0), (0, OPENAI_LAYER_TOKENS)]
    assert (details.cached_tokens, details.cache_write_tokens) == (OPENAI_LAYER_TOKENS, 0)


@pytest.mark.parametrize(("options", "read"), [({}, 0), (EXPLICIT, OPENAI_LAYER_TOKENS)])
def test_the_implicit_breakpoint_takes_one_of_openais_four_slots(simulator, api, options, read):
    api.send_responses(
        [*map(build_developer_message, ("alpha", "beta", "gamma", "delta")), build_user_message("Hi")], **options
    )
    api.send_responses([build_developer_message(), build_user_message("Hi")], **options)
    assert get_cache_usage(simulator)[1][0] == read


def test_openais_cache_is_separated_by_its_key_and_lasts_thirty_minutes(simulator, api):
    for elapsed_seconds, cache_key in ((0, "a"), (0, "b"), (1700, "a"), (1801, "a")):
        simulator.advance(elapsed_seconds)
        api.send_responses([build_developer_message(), build_user_message("Hi")], prompt_cache_key=cache_key)
    assert [bool(read) for read, _ in get_cache_usage(simulator)] == [False, False, True, False]


def test_chat_takes_explicit_breakpoints_too(simulator, api):
    for goal in ("One", "Two"):
        layer = {"role": "developer", "content": [build_text_block(generate_text(2000), **BREAKPOINT)]}
        api.send_chat("openai", [layer, build_user_message(goal)], model="gpt-5.6-sol", **EXPLICIT)
    assert get_cache_usage(simulator) == [(0, OPENAI_LAYER_TOKENS), (OPENAI_LAYER_TOKENS, 0)]


@pytest.mark.parametrize("provider", ["openai", "xai", "moonshot", "gemini"])
def test_automatic_caches_match_the_start_of_a_message(simulator, api, provider):
    for ending in (" One", " Two"):
        api.send_chat(provider, [build_user_message(generate_text(6000) + ending)], headers={"x-grok-conv-id": "a"})
    first, second = (exchange.usage for exchange in simulator.requests)
    assert (first.cache_read, bool(first.cache_write)) == (0, provider == "moonshot")
    assert 0.95 * second.input < second.cache_read < second.input


def test_grok_misses_without_a_conversation_id(simulator, api):
    for _ in range(2):
        api.send_chat("xai", [build_user_message(generate_text(6000))])
    assert get_cache_usage(simulator) == [(0, 0), (0, 0)]
