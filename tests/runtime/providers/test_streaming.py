"""Streamed calls through the router: equality with unstreamed ones, faults, timeouts and cancellation."""

import threading
from dataclasses import replace
from decimal import Decimal

import orjson
import pytest

from runtime.budget import MemoryLedger
from runtime.policy import Chain
from runtime.providers import connections
from runtime.router import Terms
from runtime.simulator import NO_USAGE, BrokenStream, Call, Counts, Hang, Raw, Say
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
    generate_prose,
    get_attempt_reasons,
    set_simulated_dialect,
)
from tests.runtime.streaming import RecordingListener
from tests.waiting import wait_until

TEXT = "Product 7 costs 12 € today,\n\nwith free delivery 🚚."
CALLS = [Call("product_get", {"id": 7}), Call("product_get", {"id": 8}), Call("product_get", {})]
FALLBACK = "kimi-k3"


@pytest.fixture
def listener():
    return RecordingListener()


@pytest.fixture
def stream_model(router, listener):
    def stream_model(chain, *messages, ledger=None, cancellation=None, **settings):
        terms = Terms(ledger or MemoryLedger(), text_listener=listener, cancellation=cancellation)
        return call_model(router, chain, *messages, terms=terms, **settings)

    return stream_model


def set_idle_timeout(router, seconds):
    settings = router.catalogue.runtime.model_copy(update={"idle_timeout_seconds": seconds})
    router.catalogue = router.catalogue.model_copy(update={"runtime": settings})


def build_raw_stream(*events):
    lines = (event if isinstance(event, str) else orjson.dumps(event).decode() for event in events)
    return Raw(200, "".join(f"data: {line}\n\n" for line in lines), {"content-type": "text/event-stream"})


def build_chunk(finish_reason=None, **delta):
    return {"id": "1", "choices": [{"delta": delta, "finish_reason": finish_reason}]}


@pytest.mark.parametrize("model", [*ONE_PER_PROVIDER, "gpt-4o"])
@pytest.mark.parametrize(
    "step",
    [
        Say(TEXT),
        Say(TEXT, CALLS, keep_alives=True, usage_events="running"),
        Say(calls=CALLS, chunk_characters=1, usage_events="final"),
        Say(calls=[Call("product_get", '{"id": 7')]),
        Say(TEXT, usage=NO_USAGE),
        Say(TEXT, usage=Counts()),
        Say(TEXT, usage=Counts(100, 4_000, 2_000, 50), usage_events="running", service_tier="priority"),
        Say(TEXT, stop="length"),
        Say(TEXT, stop="refusal"),
        Say(stop="refusal"),
        Say(TEXT, stop="failed", usage=Counts(100, output=20)),
        Say(TEXT, CALLS, ignores_stream=True),
    ],
)
def test_streamed_call_equals_unstreamed_call(router, simulator, stream_model, listener, model, step):
    simulator.script(step, step)
    expected = call_model(router, model, tools=TOOLS)
    router.reset_cooldown(model)

    completion = stream_model(model, tools=TOOLS)

    assert [request.body.get("stream") for request in simulator.requests] == [None, True]
    assert completion.reply == expected.reply
    assert replace(completion.attempts[0], latency_seconds=0) == replace(expected.attempts[0], latency_seconds=0)
    assert listener.text == (expected.reply.message.text if expected.reply else "")


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_streamed_reasoning_is_accepted_in_the_next_request(simulator, stream_model, listener, model):
    simulator.script(Say(calls=CALLS), Say(TEXT, reasoning_tokens=40))
    first = stream_model(model, tools=TOOLS)
    second = stream_model(model, GOAL, *build_round_messages(first), tools=TOOLS)
    assert (listener.text, listener.discarded_texts) == (TEXT, [])
    assert len(listener.chunks) > 5
    assert first.cost + second.cost == simulator.bill


@pytest.mark.parametrize(
    ("mode", "expected"), [("auto", [None, True]), ("always", [True, True]), ("never", [None, None])]
)
def test_provider_setting_selects_streaming(router, simulator, stream_model, listener, monkeypatch, mode, expected):
    endpoint = router.endpoints["anthropic"]
    monkeypatch.setattr(endpoint, "provider", endpoint.provider.model_copy(update={"stream": mode}))
    simulator.script(TEXT, TEXT)
    assert call_model(router, MESSAGES).reply.message.text == TEXT
    stream_model(MESSAGES)
    assert [request.body.get("stream") for request in simulator.requests] == expected
    assert listener.text == TEXT


@pytest.mark.parametrize("model", [*ONE_PER_API, "gemini-3.1-pro-preview"])
@pytest.mark.parametrize("fault", ["close", "disconnect", "overloaded"])
def test_stream_broken_at_any_event_falls_back_within_the_budget(router, simulator, stream_model, model, fault):
    reply = Say("It costs twelve dollars.", CALLS[:1])
    for event_count in range(1, 40):
        simulator.reset()
        router.reset_cooldown(model)
        simulator.script(BrokenStream(fault, event_count, reply=reply), model=model)
        ledger = MemoryLedger()

        completion = stream_model([model, FALLBACK], ledger=ledger, tools=TOOLS)

        assert ledger.spent + ledger.held >= simulator.bill
        assert ledger.budget_limit.reserved == 0
        if completion.used.model == model:
            break
        assert get_attempt_reasons(completion) == ["server", None]
        assert completion.attempts[0].billing in ("estimated", "unknown")
        assert not completion.reply.message.calls
    assert event_count > 6
    assert (completion.reply.message.text, len(completion.reply.message.calls)) == (reply.text, 1)


@pytest.mark.parametrize("model", ONE_PER_API)
def test_broken_stream_is_reset_and_costed_from_what_arrived(simulator, stream_model, listener, model):
    text = generate_prose("returns", 100)
    simulator.script(BrokenStream("disconnect", reply=Say(text, reasoning_tokens=0)), TEXT)

    broken_attempt, _ = stream_model([model, FALLBACK]).attempts

    (discarded_text,) = listener.discarded_texts
    assert text.startswith(discarded_text)
    assert listener.text == TEXT
    billed = simulator.requests[0]
    assert broken_attempt.billing == "estimated"
    assert 0.35 * billed.usage.output < broken_attempt.usage.output < 0.6 * billed.usage.output
    assert broken_attempt.cost < billed.cost <= broken_attempt.cost + broken_attempt.held


def test_broken_stream_keeps_its_reported_input(simulator, stream_model):
    simulator.script(BrokenStream("close", reply=Say(TEXT, usage=Counts(100, 4_000, 2_000, 50))))
    usage = stream_model(MESSAGES).attempts[0].usage
    assert (usage.fresh_input, usage.cache_read, usage.cache_write) == (100, 4_000, 2_000)


def test_running_total_is_not_final_usage_when_the_last_chunk_is_lost(simulator, stream_model):
    simulator.script(BrokenStream("disconnect", -2, reply=Say(TEXT, usage_events="running")))
    completion = stream_model(CHAT)
    assert (completion.reply.message.text, completion.used.billing) == (TEXT, "estimated")


@pytest.mark.parametrize("model", [RESPONSES, MESSAGES, "gpt-4o", "gemini-3.1-pro-preview"])
def test_error_event_is_classified(simulator, stream_model, model):
    simulator.script(BrokenStream("billing"))
    assert get_attempt_reasons(stream_model(model)) == ["billing"]


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(
    "event",
    [
        "{",
        "7",
        "[" * 100_000,
        {"type": "response.output_text.delta", "delta": 7, "choices": [{"delta": {"content": 7}}]},
        {"type": "content_block_delta", "index": 3, "delta": {"type": "text_delta", "text": "a"}, "choices": 7},
    ],
    ids=["invalid JSON", "number", "deep nesting", "numeric text", "unknown block"],
)
def test_malformed_event_fails_the_attempt(simulator, stream_model, listener, model, event):
    simulator.script(build_raw_stream(event, {"type": "message_stop"}, "[DONE]"))
    assert get_attempt_reasons(stream_model(model)) == ["server"]
    assert listener.text == ""


@pytest.mark.parametrize(("limit", "size"), [("_MAX_EVENT_BYTES", 100), ("_MAX_REPLY_BYTES", 2_000)])
def test_oversized_event_or_stream_fails_the_attempt(simulator, stream_model, monkeypatch, limit, size):
    monkeypatch.setattr(connections, limit, size)
    simulator.script(BrokenStream("drip"))
    assert get_attempt_reasons(stream_model(CHAT)) == ["server"]


def test_split_surrogate_pair_is_joined_and_nul_is_replaced(simulator, stream_model, listener):
    chunks = (f'{{"choices":[{{"delta":{{"content":"{text}"}}}}]}}' for text in ("a\\u0000", "\\ud83d", "\\ude9a"))
    simulator.script(build_raw_stream(*chunks, build_chunk("stop")))
    assert stream_model(CHAT).reply.message.text == listener.text == "a\ufffd🚚"
    assert listener.discarded_texts == ["a\ufffd\ufffd\ufffd"]


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "a", "product_get", '{"id":1}'), (0, "b", "product_get", '{"id":2}')],
        [(None, "", "product_get", '{"id":'), (None, "", "", "1}"), (None, "", "product_get", {"id": 2})],
        [(0, "a", "product_get", '{"id":'), (1, "b", "product_get", '{"id":2}'), (0, "a", "product_get", "1}")],
    ],
    ids=["same index", "no index or id", "interleaved with repeated names"],
)
def test_tool_call_chunks_are_grouped(simulator, stream_model, deltas):
    chunks = (
        build_chunk(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}])
        for index, call_id, name, arguments in deltas
    )
    simulator.script(build_raw_stream(*chunks, "[DONE]"))
    calls = stream_model(CHAT, tools=TOOLS).reply.message.calls
    assert [(call.name, call.arguments) for call in calls] == [("product.get", '{"id":1}'), ("product.get", '{"id":2}')]


def test_reasoning_detail_chunks_are_joined(simulator, stream_model):
    detail = {"type": "reasoning.text", "index": 0}
    parts = [{"text": "Look "}, {"text": "it up."}, {"signature": "signed"}]
    call_chunk = build_chunk("tool_calls", tool_calls=[{"index": 0, "id": "a", "function": {"name": "product_get"}}])
    simulator.script(build_raw_stream(*(build_chunk(reasoning_details=[detail | part]) for part in parts), call_chunk))
    native = stream_model(CHAT, tools=TOOLS).reply.message.native
    assert native == {"reasoning_details": [detail | {"text": "Look it up.", "signature": "signed"}]}


def test_responses_items_missing_from_the_terminal_event_are_restored(simulator, stream_model):
    item = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": TEXT}]}
    item_event = {"type": "response.output_item.done", "item": item}
    simulator.script(build_raw_stream(item_event, {"type": "response.completed", "response": {"output": []}}))
    assert stream_model(RESPONSES).reply.message.text == TEXT


@pytest.mark.parametrize("chunk_characters", [1, 3, 500])
@pytest.mark.parametrize("tags", [("<think>", "</think>\n"), ("\n[THINK]", "[/THINK]"), ("<thinking>", "</thinking>")])
def test_inline_reasoning_is_never_written(simulator, stream_model, listener, monkeypatch, tags, chunk_characters):
    set_simulated_dialect(monkeypatch, simulator, "llama3.1", reasoning_tags=tags)
    simulator.script(Say(TEXT, reasoning_tokens=20, chunk_characters=chunk_characters))
    assert stream_model("llama3.1").reply.message.text == TEXT
    assert (listener.text, listener.discarded_texts) == (TEXT, [])
    assert len(listener.chunks) > 5 or chunk_characters == 500


@pytest.mark.parametrize("text", ["<b>Bold</b> text", " <th", "Use <think> tags.", "<think> is a tag"])
def test_text_that_resembles_a_reasoning_tag_is_kept(simulator, stream_model, listener, text):
    simulator.script(Say(text, chunk_characters=1))
    stream_model("llama3.1")
    assert (listener.text, listener.discarded_texts) == (text, [])


@pytest.mark.parametrize("model", ONE_PER_API)
def test_stalled_stream_ends_at_the_idle_timeout(router, simulator, stream_model, model):
    set_idle_timeout(router, 0.1)
    simulator.script(BrokenStream("stall"))
    completion = stream_model([model, FALLBACK])
    assert get_attempt_reasons(completion) == ["timeout", None]
    assert "silent for 0.1 seconds" in completion.attempts[0].error
    wait_until(lambda: simulator.requests[0].client_disconnected)


@pytest.mark.parametrize("model", [CHAT, "kimi-k3", "llama3.1"])
def test_buffered_tool_call_after_text_is_not_an_idle_stream(router, simulator, stream_model, model):
    set_idle_timeout(router, 0.05)
    simulator.script(Say("Looking.", CALLS[:1], chunk_characters=100, chunk_delay=0.2))
    assert get_attempt_reasons(stream_model(model, tools=TOOLS)) == [None]


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(
    "step",
    [BrokenStream("stall", 1), BrokenStream("keep_alive"), BrokenStream("drip"), Hang(60)],
    ids=["silence before the first token", "keep-alives", "endless text", "no headers"],
)
def test_only_the_total_deadline_ends_other_endless_streams(router, simulator, stream_model, model, step):
    set_idle_timeout(router, 0.4)
    simulator.script(step)
    (attempt,) = stream_model(Chain((model,), attempt_timeout_seconds=0.6)).attempts
    assert (attempt.reason, attempt.error) == ("timeout", "no answer from the provider (ReadTimeout)")


@pytest.mark.parametrize("model", ONE_PER_API)
def test_output_restarts_the_timeout_until_max_stream_seconds(router, simulator, listener, model):
    class RecordingLedger(MemoryLedger):
        def reserve(self, estimate):
            self.timeout_seconds = estimate.timeout_seconds
            return super().reserve(estimate)

    simulator.script(BrokenStream("drip"), BrokenStream("keep_alive"))
    chain, terms = Chain((model,), attempt_timeout_seconds=1), Terms(RecordingLedger(), text_listener=listener)

    (endless,) = call_model(router, chain, terms=terms, max_stream_seconds=1.5).attempts
    router.reset_cooldown(model)
    (idle,) = call_model(router, chain, terms=terms, max_stream_seconds=3_600).attempts

    assert (endless.reason, idle.reason) == ("timeout", "timeout")
    assert endless.latency_seconds >= 1.5
    assert terms.ledger.timeout_seconds > 3_600


def test_deadline_interrupts_a_read_that_began_just_before_it(simulator, stream_model, listener):
    """The third chunk arrives 1.2 timeouts after the start, and within one timeout of the second."""
    simulator.script(Say("one two three", chunk_delay=0.6))
    stream_model(Chain((CHAT,), attempt_timeout_seconds=1))
    assert listener.discarded_texts == ["one two"]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_connection_left_open_after_the_last_event_does_not_fail_the_call(simulator, stream_model, model):
    simulator.script(BrokenStream("keep_alive", 1_000))
    completion = stream_model(model)
    assert (completion.used.billing, completion.cost) == ("reported", simulator.bill)


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(("step", "billing"), [(BrokenStream("stall"), "estimated"), (Hang(600), "unknown")])
def test_cancellation_ends_a_silent_call_without_a_cooldown(
    router, simulator, stream_model, listener, model, step, billing
):
    simulator.script(TEXT, step)
    assert call_model(router, model).success
    ledger, cancellation = MemoryLedger(), threading.Event()

    def cancel_call():
        wait_until(lambda: listener.text if billing == "estimated" else len(simulator.requests) == 2)
        cancellation.set()

    threading.Thread(target=cancel_call).start()
    (attempt,) = stream_model([model, FALLBACK], ledger=ledger, cancellation=cancellation).attempts

    assert (attempt.reason, attempt.billing, listener.text) == ("cancelled", billing, "")
    assert (ledger.spent, ledger.held, ledger.budget_limit.reserved) == (attempt.cost, attempt.held, 0)
    assert not router.cooldowns.get_all()
    assert stream_model(model).success


def test_cancelled_call_is_not_sent(simulator, stream_model):
    cancellation = threading.Event()
    cancellation.set()
    completion = stream_model([MESSAGES, FALLBACK], cancellation=cancellation)
    assert (get_attempt_reasons(completion), completion.cost, simulator.requests) == (["cancelled"], 0, [])


def test_listener_exception_is_raised_after_settlement(router, simulator, stream_model, listener):
    listener.write_text = lambda text: int(text)
    ledger = MemoryLedger(Decimal(1))
    simulator.script(BrokenStream("stall"))
    with pytest.raises(ValueError, match="invalid literal"):
        stream_model(MESSAGES, ledger=ledger)
    assert ledger.budget_limit.reserved == 0
    assert ledger.spent + ledger.held >= simulator.bill
    assert not router.cooldowns.get_all()
    wait_until(lambda: simulator.requests[0].client_disconnected)


def get_last_socket(router, model):
    (sdk,) = router.get_candidate(model).endpoint._sdks.values()
    return sdk.client_pool._idle_clients[-1].connection_socket


@pytest.mark.parametrize(("server", "is_reused"), [("nginx", True), ("llama.cpp", False)])
def test_connection_is_reused_after_a_stream_unless_the_server_closes_it(
    router, simulator, stream_model, server, is_reused
):
    step = build_raw_stream(build_chunk("stop", content=TEXT), "[DONE]")
    simulator.script(replace(step, headers=step.headers | {"server": server}))
    assert stream_model(CHAT).success
    first_socket = get_last_socket(router, CHAT)
    assert stream_model(CHAT).success
    assert (get_last_socket(router, CHAT) is first_socket) == is_reused
