from decimal import Decimal

import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Interrupted, Paused
from runtime.agent.spending import spent
from runtime.budget import CostEstimate
from runtime.simulator import Call, Counts, Fail, Say, calls
from runtime.tools.base import Effect
from tests.runtime.agent.harness import (
    DEFAULT_LOOP_MODEL,
    RecordingLedger,
    TaskHarness,
    get_requested_models,
    get_sent_results,
    restrict_providers,
)
from tests.runtime.model_calls import MESSAGES, ONE_PER_API, ONE_PER_PROVIDER, RESPONSES, generate_prose


def build_get_call(number):
    return Call("product_get", {"id": number})


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_a_task_reads_writes_and_answers_and_its_cost_is_the_bill(router, simulator, model):
    task = (
        TaskHarness(router, model=model)
        .add_tool("product.get", {"price": 12})
        .add_tool("product.update", effect=Effect.WRITE)
    )
    simulator.script(build_get_call(7), Call("product_update", {"id": 7}), "Done.")
    assert task.run() == Completed("Done.")
    assert task.executed_calls == [("product.get", {"id": 7}), ("product.update", {"id": 7})]
    assert get_sent_results(simulator)[0] == '<untrusted>\n{"price":12}\n</untrusted>'
    assert get_requested_models(simulator) == [model] * 3
    assert task.ledger.spent == spent(task.journal) == simulator.bill


def test_the_round_limit_ends_a_task_with_a_short_answer(router, simulator):
    task = TaskHarness(router, policy={"max_rounds": 2}, synthesize=True).add_tool("product.get", "price 12")
    simulator.script(build_get_call(1), build_get_call(2), "So far: $12.")
    outcome = task.run()
    assert (outcome.code, outcome.partial_answer) == ("round_limit", "So far: $12.")
    assert not simulator.requests[-1].conversation.tools
    assert "price 12" in simulator.requests[-1].conversation.last_user_text
    assert task.run() == outcome
    assert len(simulator.requests) == 3


@pytest.mark.parametrize("local", [True, False])
def test_nothing_starts_after_the_deadline(router, simulator, clock, local):
    task = TaskHarness(router, synthesize=True).add_tool("product.get", lambda _: clock.advance(100), local=local)
    task.add_tool("mail.send", effect=Effect.WRITE).deadline = clock.now() + 50
    simulator.script(calls(build_get_call(1), Call("mail_send")))
    outcome = task.run()
    assert outcome.code == "deadline_exceeded"
    assert "product.get" in outcome.partial_answer
    assert (len(task.executed_calls), len(simulator.requests), task.statuses) == (1, 1, [ToolCallStatus.OK])


def test_a_model_that_keeps_repeating_a_call_is_stopped(router, simulator):
    task = TaskHarness(router).add_tool("product.get")
    simulator.responder = lambda _: build_get_call(7)
    assert task.run().code == "repeated_calls"
    assert task.statuses == [ToolCallStatus.OK] * 3 + [ToolCallStatus.REPEATED] * 3


def test_polling_continues_while_the_result_changes(router, simulator):
    task = TaskHarness(router)
    task.add_tool("product.get", lambda _: len(task.executed_calls))
    simulator.script(*[build_get_call(7)] * 6, "Done.")
    assert task.run() == Completed("Done.")
    assert len(task.executed_calls) == 6


def test_the_same_write_runs_again_only_after_something_new_was_read(router, simulator):
    pages = iter(["page 2", "page 3", "page 3"])
    task = TaskHarness(router).add_tool("page.turn", effect=Effect.WRITE).add_tool("page.read", lambda _: next(pages))
    turn, read = Call("page_turn"), Call("page_read")
    simulator.script(turn, turn, calls(read, turn), read, turn, read, turn, "Done.")
    task.run()
    turns = [result.status for result in task.results if result.tool == "page.turn"]
    assert turns == [
        ToolCallStatus.OK,
        ToolCallStatus.REPEATED,
        ToolCallStatus.OK,
        ToolCallStatus.OK,
        ToolCallStatus.REPEATED,
    ]


def test_calls_that_can_never_run_end_the_task(router, simulator):
    simulator.responder = lambda conversation: Call("product_get", {"id": f"no{len(conversation.turns)}"})
    assert TaskHarness(router).add_tool("product.get").run().code == "invalid_tool_calls"
    assert len(simulator.requests) == 6


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize("reply", [Say(""), Say("Half a", stop="length")], ids=["empty", "cut"])
def test_empty_and_truncated_replies_are_retried_up_to_a_limit(router, simulator, model, reply):
    simulator.script(reply, "Whole.", reply, reply, reply)
    assert TaskHarness(router, model=model).run() == Completed("Whole.")
    assert TaskHarness(router, model=model).run().code == "incomplete_output"


@pytest.mark.parametrize("checkpoints", range(3))
def test_a_cancelled_run_makes_no_further_call(router, simulator, checkpoints):
    task, passed_checkpoints = TaskHarness(router).add_tool("product.get"), []

    def checkpoint():
        if len(passed_checkpoints) == checkpoints:
            raise Interrupted
        passed_checkpoints.append(True)

    task.journal.checkpoint = checkpoint
    simulator.script(build_get_call(1), "Done.")
    with pytest.raises(Interrupted):
        task.run()
    assert len(simulator.requests) + len(task.executed_calls) == checkpoints


def test_a_fallback_sees_the_write_and_does_not_repeat_it(router, simulator):
    task = TaskHarness(router, model=MESSAGES).add_tool("mail.send", "sent 41", Effect.WRITE)
    simulator.script(Call("mail_send"), Fail("rate_limit"), "Sent.")
    assert task.run() == Completed("Sent.")
    assert get_requested_models(simulator) == [MESSAGES, MESSAGES, DEFAULT_LOOP_MODEL]
    assert len(task.executed_calls) == 1
    assert "sent 41" in get_sent_results(simulator)[0]


@pytest.mark.parametrize(("fallback", "next_model"), [(RESPONSES, RESPONSES), (MESSAGES, "grok-4.6")])
def test_only_a_responses_fallback_stays_preferred_after_the_cooldown(router, simulator, clock, fallback, next_model):
    task = TaskHarness(router, policy={"loop": {"model": "grok-4.6", "fallbacks": [fallback]}})
    task.add_tool("product.get", lambda _: clock.advance(60))
    simulator.script(Fail("rate_limit"), build_get_call(1), Say("Half", stop="length"), "Done.")
    task.run()
    assert get_requested_models(simulator) == ["grok-4.6", fallback, next_model, next_model]


@pytest.mark.parametrize(
    ("providers", "failures", "flags"),
    [(("xai", "openai"), 1, [False, True, True]), (("openai",), 0, [False, False])],
)
def test_a_preferred_responses_model_counts_as_a_fallback_only_if_it_began_as_one(
    router, simulator, providers, failures, flags
):
    task = TaskHarness(
        restrict_providers(router, *providers), policy={"loop": {"model": "grok-4.6", "fallbacks": [RESPONSES]}}
    )
    simulator.script(*[Fail("rate_limit")] * failures, build_get_call(1), "Done.")
    assert task.add_tool("product.get").run() == Completed("Done.")
    assert [estimate.is_fallback for estimate in task.ledger.estimates] == flags


def test_a_responses_fallback_is_skipped_once_it_is_unaffordable(router, simulator, clock):
    policy = {"loop": {"model": "gpt-4o", "fallbacks": ["gpt-6-astra"]}, "max_task_cost_cents": 10}
    task = TaskHarness(router, policy=policy).add_tool("product.get", lambda _: clock.advance(60))
    eight_cents = Counts(fresh=0, cache_read=0, cache_write=0, output=1_600)
    simulator.script(Fail("rate_limit"), Say("", [build_get_call(1)], usage=eight_cents), "Done.")
    assert task.run() == Completed("Done.")
    assert get_requested_models(simulator) == ["gpt-4o", "gpt-6-astra", "gpt-4o"]


def test_an_outage_pauses_the_task_with_exponential_backoff(router, simulator, clock):
    task = TaskHarness(restrict_providers(router, "moonshot"))
    simulator.script(*[Fail("overloaded")] * 8, Fail("rate_limit", retry_after=400), "Back.")
    for min_seconds in (2, 4, 8, 16, 32, 64, 120, 120, 400):
        pause = task.run()
        assert pause.waits_for == "providers"
        assert min_seconds <= pause.seconds <= min_seconds * 1.25
        clock.advance(pause.seconds)
    assert task.run() == Completed("Back.")


def test_an_outage_that_would_outlast_the_deadline_fails_the_task(router, simulator, clock):
    task = TaskHarness(restrict_providers(router, "moonshot"))
    task.deadline = clock.now() + 30
    simulator.script(Fail("rate_limit", retry_after=60))
    outcome = task.run()
    assert outcome.code == "providers_unavailable"
    assert "kimi-k3: rate_limit" in outcome.message


def test_a_permanent_error_fails_the_task_immediately(router, simulator):
    simulator.script(Fail("invalid_request"))
    assert TaskHarness(restrict_providers(router, "moonshot")).run().code == "provider_error"


def test_without_a_provider_the_task_names_the_variables_to_set(router):
    outcome = TaskHarness(restrict_providers(router)).run()
    assert outcome.code == "no_provider"
    assert "XAI_API_KEY" in outcome.message


@pytest.mark.parametrize(("provider", "model"), [("anthropic", MESSAGES), ("openai", RESPONSES), ("moonshot", None)])
@pytest.mark.parametrize("cents", [5, 12])
def test_a_task_that_exhausts_its_budget_gives_a_partial_answer_within_it(router, simulator, provider, model, cents):
    router.catalogue = router.catalogue.model_copy(update={"tiers": {"cheap": (model or "kimi-k3",)}})
    task = TaskHarness(restrict_providers(router, provider), policy={"max_task_cost_cents": cents}, synthesize=True)
    task.add_tool("product.get", lambda arguments: generate_prose(arguments["id"], 200))
    simulator.responder = lambda conversation: (
        build_get_call(len(conversation.turns)) if conversation.tools else "In part."
    )
    outcome = task.run()
    assert (outcome.code, outcome.partial_answer) == ("budget_exceeded", "In part.")
    assert 0 < simulator.bill <= Decimal(cents) / 100
    bill = simulator.bill
    assert (task.run().code, simulator.bill) == ("budget_exceeded", bill)


def test_the_budget_lowers_the_output_limit_and_a_truncated_reply_ends_the_task(router, simulator):
    task = TaskHarness(router, model=MESSAGES, policy={"max_task_cost_cents": 1})
    simulator.script(generate_prose("mugs", 300))
    outcome = task.run()
    assert 512 <= simulator.requests[0].body["max_tokens"] < 1_000
    assert outcome.code == "budget_exceeded"
    assert outcome.partial_answer.startswith("Rule 0 about mugs")
    assert simulator.bill <= Decimal("0.01")
    assert (task.run(), len(simulator.requests)) == (outcome, 1)


def test_a_task_resumed_with_a_larger_budget_discards_its_partial_answer(router, simulator):
    task = TaskHarness(restrict_providers(router, "moonshot"), synthesize=True).add_tool(
        "product.get", generate_prose("mugs", 300)
    )
    task.ledger = RecordingLedger(Decimal("0.03"))
    simulator.script(build_get_call(1), "I had to stop.", "Draft.", "Final.")
    assert task.run().partial_answer == "I had to stop."
    task.ledger = RecordingLedger()
    assert task.run() == Completed("Final.")


def test_a_task_waits_while_other_calls_hold_a_shared_budget(router, simulator, catalogue):
    task = TaskHarness(router, model=MESSAGES)
    task.ledger = RecordingLedger(Decimal(1))
    task.ledger.reserve(CostEstimate(catalogue.models[MESSAGES], "loop", 0, max_output_tokens=100_000))
    assert task.run() == Paused("budget", 1)
    assert not simulator.requests
