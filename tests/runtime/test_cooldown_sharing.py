"""Which tenants a cooldown applies to, and how a model is probed during one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from runtime.budget import MemoryLedger
from runtime.policy import Chain
from runtime.router import Terms
from runtime.simulator import Fail, Hang, Raw, Say
from tests.runtime.model_calls import CHAT, MESSAGES, call_model, get_attempt_reasons
from tests.waiting import wait_until

SERVER_ERROR = Raw(500, {"error": {"message": "Internal server error"}})


def find_answering_model(router, tenant):
    chain = Chain((CHAT, MESSAGES), attempt_timeout_seconds=1)
    return call_model(router, chain, terms=Terms(tenant=tenant)).used.model


@pytest.mark.parametrize("step", [SERVER_ERROR, Hang(30), Fail("forbidden"), Fail("model_not_found")], ids=repr)
def test_cooldown_applies_to_one_tenant_and_to_all_after_a_second_tenant_fails(router, simulator, step):
    simulator.script(step, model=CHAT)
    assert [find_answering_model(router, tenant) for tenant in "aba"] == [MESSAGES, CHAT, MESSAGES]

    simulator.script(step, model=CHAT)
    assert [find_answering_model(router, tenant) for tenant in "bc"] == [MESSAGES, MESSAGES]
    assert [request.model for request in simulator.requests].count(CHAT) == 3

    router.reset_cooldown(CHAT)
    assert {find_answering_model(router, tenant) for tenant in "abc"} == {CHAT}


def test_one_tenants_repeated_failures_start_no_cooldown_for_another(router, simulator, clock):
    for _ in range(10):
        simulator.script(SERVER_ERROR)
        assert get_attempt_reasons(call_model(router, CHAT, terms=Terms(tenant="a"))) == ["server"]
        assert find_answering_model(router, "b") == CHAT
        clock.advance(130)


def test_ended_cooldown_does_not_confirm_another_tenants_failure(router, simulator, clock):
    simulator.script(SERVER_ERROR, SERVER_ERROR, model=CHAT)
    find_answering_model(router, "a")
    clock.advance(16)
    find_answering_model(router, "b")

    assert find_answering_model(router, "c") == CHAT


@pytest.mark.parametrize("kind", ["rate_limit", "billing"])
def test_failure_of_the_shared_account_starts_a_cooldown_for_every_tenant(router, simulator, kind):
    simulator.script(Fail(kind), model=CHAT)

    assert [find_answering_model(router, tenant) for tenant in "ab"] == [MESSAGES, MESSAGES]


def test_one_probe_at_a_time_reaches_a_model_in_cooldown(router, simulator):
    gate = threading.Event()
    simulator.script(SERVER_ERROR, Say("Back.", gate=gate))
    call_model(router, CHAT)

    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(call_model, router, CHAT) for _ in range(20)]
        try:
            wait_until(lambda: sum(call.done() for call in calls) == 19)
        finally:
            gate.set()

    assert len(simulator.requests) == 2
    assert {call.result().retry_after for call in calls if not call.result().success} == {0}
    assert router.available(Chain((CHAT,))) == [CHAT]


def test_interval_between_failed_probes_doubles(router, simulator, clock):
    simulator.responder = lambda _: SERVER_ERROR
    chain, sent_at = Chain((CHAT,), cooldown_seconds=900), []
    call_model(router, chain)

    for second in range(400):
        if get_attempt_reasons(call_model(router, chain)) == ["server"]:
            sent_at.append(second)
        clock.advance(1)

    assert sent_at == [0, 1, 3, 7, 15, 31, 63, 127, 247, 367]


def test_probe_that_is_not_sent_blocks_no_other(router, simulator):
    simulator.script(SERVER_ERROR)
    call_model(router, CHAT)

    assert get_attempt_reasons(call_model(router, CHAT, terms=Terms(MemoryLedger(Decimal(0))))) == ["over_budget"]
    assert call_model(router, CHAT).success


@pytest.mark.parametrize("earlier_failures", [[], [SERVER_ERROR]], ids=["first failure", "during a cooldown"])
def test_retry_after_is_honoured(router, simulator, clock, earlier_failures):
    simulator.script(*earlier_failures, Fail("rate_limit", retry_after=600))
    while simulator.unused_steps:
        call_model(router, CHAT)

    clock.advance(599)
    waiting = call_model(router, CHAT)
    clock.advance(1)

    assert (get_attempt_reasons(waiting), waiting.retry_after) == (["cooling"], 1)
    assert call_model(router, CHAT).success


def test_success_of_an_earlier_call_does_not_end_a_later_retry_after(router, simulator, clock):
    gate = threading.Event()
    simulator.script(SERVER_ERROR, Say("Late.", gate=gate), Fail("rate_limit", retry_after=600))
    call_model(router, CHAT)
    clock.advance(16)

    with ThreadPoolExecutor() as pool:
        earlier_call = pool.submit(call_model, router, CHAT)
        wait_until(lambda: len(simulator.unused_steps) == 1)
        call_model(router, CHAT)
        gate.set()

    assert earlier_call.result().success
    assert call_model(router, CHAT).retry_after == 600
