import re
import socket
from pathlib import Path

import pytest

from runtime.billing.attempts import CostSource
from runtime.budget import MemoryLedger
from runtime.messages import AssistantMessage, Image, ToolCall, ToolResult, ToolResults, UserMessage
from runtime.policy import Chain
from runtime.providers.connections import ClientPool
from runtime.router import Router, Terms
from runtime.simulator import DEFAULT_TEXT, BrokenStream, Call, Fail, Hang, Say, Trickle
from runtime.toolset import ToolSchema, ToolSet
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    ID_SCHEMA,
    MESSAGES,
    ONE_PER_API,
    RESPONSES,
    TOOLS,
    call_model,
    copy_router,
    generate_prose,
    get_attempt_reasons,
)

# Far longer than any timeout here, so that a reply arrives only if a timeout is not enforced.
DELAY_SECONDS = 20


def test_the_completion_names_the_model_used_and_every_attempt(router, simulator):
    simulator.script(Fail("rate_limit", retry_after=45), Fail("overloaded"), "It costs $12.")
    completion = call_model(router, ONE_PER_API)
    assert (completion.reply.message.text, completion.used.model) == ("It costs $12.", CHAT)
    assert [(attempt.provider, attempt.reason) for attempt in completion.attempts] == [
        ("openai", "rate_limit"),
        ("anthropic", "server"),
        ("xai", None),
    ]
    assert completion.attempts[1].error == "HTTP 529: Overloaded"


@pytest.mark.parametrize("failure", ["rate_limit", "overloaded", "billing"])
def test_the_sdks_never_retry_or_wait_by_themselves(router, simulator, clock, failure):
    simulator.script(*[Fail(failure, retry_after=1)] * 3)
    assert not call_model(router, ONE_PER_API).success
    assert ([request.model for request in simulator.requests], clock.sleep_durations) == (list(ONE_PER_API), [])


@pytest.mark.parametrize(
    ("failures", "retry_after"),
    [
        ([Fail("rate_limit", retry_after=45), Fail("rate_limit", retry_after=7)], 7),
        ([Fail("billing"), Fail("overloaded")], 0),
        ([Fail("auth"), Fail("invalid_request")], None),
    ],
)
def test_a_failed_chain_reports_retry_after(router, simulator, failures, retry_after):
    simulator.script(*failures)
    completion = call_model(router, [RESPONSES, MESSAGES])
    assert (completion.used, completion.retry_after) == (None, retry_after)


@pytest.mark.parametrize("slow_step", [Hang, Trickle])
@pytest.mark.parametrize("model", [RESPONSES, MESSAGES])
def test_a_slow_attempt_ends_at_its_timeout_and_counts_at_its_reservation(router, simulator, clock, model, slow_step):
    simulator.script(slow_step(DELAY_SECONDS))
    (attempt,) = call_model(router, Chain((model,), attempt_timeout_seconds=0.4)).attempts
    assert (attempt.reason, attempt.billing) == ("timeout", CostSource.UNKNOWN)
    assert attempt.cost > simulator.bill
    assert [entry.until - clock.now() for entry in router.cooldowns.get_all().values()] == [15]


def test_a_total_timeout_leaves_time_for_the_next_candidate(router, simulator, monkeypatch):
    timeouts, send_request = [], ClientPool.send_request
    monkeypatch.setattr(
        ClientPool, "send_request", lambda *arguments: timeouts.append(arguments[2]) or send_request(*arguments)
    )
    simulator.script(Hang(DELAY_SECONDS), model=RESPONSES)
    completion = call_model(router, Chain((RESPONSES, CHAT), total_timeout_seconds=1.5))
    assert get_attempt_reasons(completion) == ["timeout", None]
    assert timeouts == [0.75, 1.5]


def test_nothing_is_sent_after_the_total_timeout(router, simulator, clock):
    simulator.responder = lambda _: clock.advance(30) or Fail("overloaded")
    assert get_attempt_reasons(call_model(router, Chain(ONE_PER_API, total_timeout_seconds=30))) == [
        "server",
        *["out_of_time"] * 2,
    ]
    assert len(router.cooldowns.get_all()) == 1


def test_the_callers_own_deadline_starts_no_cooldown(router, simulator, clock):
    simulator.script(Hang(DELAY_SECONDS))
    assert get_attempt_reasons(call_model(router, CHAT, terms=Terms(deadline=clock.now() + 0.4))) == ["timeout"]
    assert get_attempt_reasons(call_model(router, CHAT, terms=Terms(deadline=clock.now()))) == ["out_of_time"]
    assert not router.cooldowns.get_all()


def test_a_refused_connection_falls_back_and_costs_nothing(router, simulator):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        broken = copy_router(router, simulator, XAI_BASE_URL=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        (attempt,) = call_model(broken, CHAT).attempts
    assert (attempt.reason, attempt.billing, attempt.cost) == ("server", CostSource.NONE, 0)


MANY_TOOLS = ToolSet.of(ToolSchema.of(f"tool{number}", "A tool.", ID_SCHEMA) for number in range(129))
IMAGE_MESSAGE = UserMessage("What is this?", (Image("https://shop.test/a.png"),))


@pytest.mark.parametrize(
    ("model", "message", "tools", "reason", "expected_error"),
    [
        ("gone", GOAL, TOOLS, "not_in_catalogue", "not in the catalogue"),
        ("text-embedding-3-small", GOAL, TOOLS, "not_in_catalogue", "not a chat model"),
        ("llama3", GOAL, TOOLS, "no_tools", "takes 0 tools"),
        (RESPONSES, GOAL, MANY_TOOLS, "no_tools", "takes 128 tools; the request has 129"),
        ("llama3.1", IMAGE_MESSAGE, TOOLS, "no_images", "does not take images"),
        ("kimi-k3", IMAGE_MESSAGE, TOOLS, "no_images", "data: URLs only"),
        # It fits by the budgeting tokenizer, but this server counts differently and truncates silently.
        ("llama3.1", UserMessage(generate_prose("tone", 650)), TOOLS, "no_room", "at most 7680"),
    ],
)
def test_a_candidate_that_lacks_a_capability_is_skipped_with_its_reason(
    router, simulator, model, message, tools, reason, expected_error
):
    completion = call_model(router, [model, MESSAGES], message, tools=tools)
    assert get_attempt_reasons(completion) == [reason, None]
    assert expected_error in completion.attempts[0].error
    assert [request.model for request in simulator.requests] == [MESSAGES]


def test_a_model_is_skipped_from_the_day_it_retires_unless_another_serves_it(router, clock):
    chain = Chain(("gpt-4o", "grok-4-1-fast-reasoning"))
    clock.advance(12 * 86_400)
    assert get_attempt_reasons(call_model(router, chain)) == [None]
    clock.advance(86_400)
    assert get_attempt_reasons(call_model(router, chain)) == ["retired", None]


def test_an_unconfigured_provider_names_its_variable(catalogue):
    completion = call_model(Router(catalogue, {"XAI_API_KEY": "  "}), [CHAT, "llama3.1"])
    assert [(attempt.reason, attempt.error) for attempt in completion.attempts] == [
        ("not_configured", "XAI_API_KEY"),
        ("not_configured", "OLLAMA_BASE_URL"),
    ]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("XAI_API_KEY", "“sim-xai-key”"),
        ("XAI_API_KEY", "sim-xai\n-key"),
        ("XAI_BASE_URL", "127.0.0.1:1/v1"),
        ("XAI_BASE_URL", "http://127.0.0.1:port/v1"),
        ("XAI_BASE_URL", "http://127.0.0.1:99999/v1"),
    ],
)
def test_a_malformed_key_or_address_is_named_but_not_shown(router, simulator, variable, value):
    (attempt,) = call_model(copy_router(router, simulator, **{variable: value}), CHAT).attempts
    assert attempt.reason == "not_configured"
    assert attempt.error.startswith(f"{variable} (")
    assert value not in attempt.error


@pytest.mark.parametrize(
    ("model", "effort", "limit"),
    [("gpt-4o", None, 16_384), ("kimi-k3", "low", 32_000), (CHAT, "medium", 32_000), ("llama3.1", None, 2_048)],
)
def test_a_fallback_gets_settings_that_it_supports(router, simulator, model, effort, limit):
    simulator.script(Fail("overloaded"))
    used = call_model(router, ["gpt-6-astra", model], effort="medium", max_output_tokens=32_000).used
    body = simulator.requests[-1].body
    assert (used.effort, used.max_output_tokens) == (effort, limit)
    assert (body.get("reasoning_effort"), body.get("max_tokens") or body["max_completion_tokens"]) == (effort, limit)


CALL = AssistantMessage(calls=(ToolCall("call_1", "product.get"),))
RESULT = ToolResults((ToolResult("12"),))


@pytest.mark.parametrize(
    "messages", [(GOAL, CALL), (GOAL, CALL, GOAL), (GOAL, RESULT), (GOAL, CALL, RESULT, RESULT), (AssistantMessage(),)]
)
def test_a_history_with_an_unpaired_call_or_result_is_never_sent(router, simulator, messages):
    with pytest.raises(ValueError, match="results"):
        call_model(router, CHAT, *messages)
    assert not simulator.requests


@pytest.mark.parametrize("key", ["k" * 65, "clé", "a\nb"])
def test_an_invalid_conversation_key_is_rejected(router, key):
    with pytest.raises(ValueError, match="64 printable ASCII"):
        call_model(router, CHAT, conversation_key=key)


def test_text_that_cannot_be_encoded_fails_without_holding_the_budget(router):
    ledger = MemoryLedger()
    completion = call_model(router, [CHAT, "claude-sonnet-5-5"], UserMessage("\ud83d"), terms=Terms(ledger))
    assert get_attempt_reasons(completion) == ["invalid_request"] * 2
    assert (ledger.spent, ledger.budget_limit.reserved) == (0, 0)


def test_the_manuals_code_runs(simulator, monkeypatch, capsys):
    for name, value in simulator.environ().items():
        monkeypatch.setenv(name, value)
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    simulator.script(Fail("rate_limit"), DEFAULT_TEXT, Call("product_get", {"id": 7}), "It costs $12.")
    simulator.script(BrokenStream("close", reply=Say("Drink it all up.")), "Sip in blue.")
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert f"openai/gpt-5.6-luna: {DEFAULT_TEXT}" in printed
    assert "claude-sonnet-5-5: rate_limit" in printed
    assert "['gpt-5.6-luna', 'llama3.1']" in printed
    assert "It costs $12." in printed
    assert simulator.requests[3].conversation.results == ['{"id": 7, "price": "12.00"}']
    assert printed.endswith("Drink it [discarded]\nSip in blue.")
