from dataclasses import replace

import pytest

from runtime.policy import Chain
from runtime.simulator import Fail, Hang
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES, call_model, copy_router, get_attempt_reasons

SIBLING = "gpt-5.6-luna"


def get_remaining_seconds(router):
    return [entry.until - router.clock.now() for entry in router.cooldowns.get_all().values()]


def measure_cooldown_durations(router, simulator, chain, failure_count):
    durations = []
    for _ in range(failure_count):
        simulator.script(Fail("rate_limit"))
        call_model(router, chain)
        durations += get_remaining_seconds(router)
        router.clock.advance(durations[-1])
    return durations


@pytest.mark.parametrize(
    ("failure", "seconds", "affects_sibling"),
    [
        ("billing", 120, True),
        ("auth", 120, True),
        ("forbidden", 120, False),
        ("rate_limit", 30, False),
        ("overloaded", 15, False),
    ],
)
def test_each_failure_has_its_own_cooldown_duration_and_scope(
    router, simulator, clock, failure, seconds, affects_sibling
):
    chain = Chain((RESPONSES, SIBLING, MESSAGES))
    simulator.script(Fail(failure))
    assert call_model(router, chain).used.model == (MESSAGES if affects_sibling else SIBLING)
    assert len(simulator.requests) == 2
    clock.advance(seconds - 1)
    assert router.available(chain) == ([MESSAGES] if affects_sibling else [SIBLING, MESSAGES])
    clock.advance(1)
    assert call_model(router, chain).used.model == RESPONSES


@pytest.mark.parametrize("failure", ["invalid_request", "context_overflow", "content_filter"])
def test_a_request_specific_error_falls_back_and_starts_no_cooldown(router, simulator, failure):
    simulator.script(Fail(failure))
    assert get_attempt_reasons(call_model(router, [RESPONSES, MESSAGES])) == [failure, None]
    assert not router.cooldowns.get_all()


def test_cooldown_after_a_short_timeout_applies_only_to_chains_with_that_timeout(router, simulator):
    short_timeout_chain, default_chain = Chain((CHAT, MESSAGES), attempt_timeout_seconds=0.2), Chain((CHAT, MESSAGES))
    simulator.script(Hang(20))
    assert get_attempt_reasons(call_model(router, replace(short_timeout_chain, models=(CHAT,)))) == ["timeout"]
    assert get_attempt_reasons(call_model(router, default_chain)) == [None]
    assert router.available(replace(short_timeout_chain, attempt_timeout_seconds=30)) == [CHAT, MESSAGES]
    assert router.available(short_timeout_chain) == [MESSAGES]
    router.reset_cooldown(CHAT)
    assert router.available(short_timeout_chain) == [CHAT, MESSAGES]


@pytest.mark.parametrize("default_is_short", [True, False])
def test_cooldown_after_the_default_timeout_or_another_error_applies_to_every_chain(
    router, simulator, default_is_short
):
    settings = router.catalogue.runtime.model_copy(update={"attempt_timeout_seconds": 0.2 if default_is_short else 180})
    router.catalogue = router.catalogue.model_copy(update={"runtime": settings})
    simulator.script(Hang(20) if default_is_short else Fail("overloaded"))
    call_model(router, Chain((CHAT,), attempt_timeout_seconds=0.2 if default_is_short else 30))
    assert [router.available(Chain((CHAT,), seconds)) for seconds in (0.1, None, 600)] == [[], [], []]


def test_a_success_under_a_short_timeout_ends_the_models_cooldown(router, simulator):
    simulator.script(Fail("overloaded"))
    call_model(router, CHAT)
    assert call_model(router, Chain((CHAT,), attempt_timeout_seconds=30)).success
    assert not router.cooldowns.get_all()


def test_cooldowns_double_up_to_the_cap(router, simulator):
    assert measure_cooldown_durations(router, simulator, CHAT, 7) == [30, 60, 120, 240, 480, 900, 900]


def test_a_chain_sets_its_own_base_and_cap(router, simulator):
    chain = Chain((CHAT,), cooldown_seconds=60, longest_cooldown_seconds=300)
    assert measure_cooldown_durations(router, simulator, chain, 4) == [60, 120, 240, 300]


def test_a_success_resets_the_failure_count(router, simulator):
    measure_cooldown_durations(router, simulator, CHAT, 3)
    assert call_model(router, CHAT).success
    assert measure_cooldown_durations(router, simulator, CHAT, 1) == [30]


@pytest.mark.parametrize(("retry_after", "seconds"), [(2, 30), (2_000, 2_000)])
def test_a_longer_retry_after_extends_the_cooldown(router, simulator, retry_after, seconds):
    simulator.script(Fail("rate_limit", retry_after=retry_after))
    call_model(router, CHAT)
    assert get_remaining_seconds(router) == [seconds]


def test_a_model_in_cooldown_is_skipped_with_the_remaining_time(router, simulator, clock):
    simulator.script(Fail("rate_limit"))
    call_model(router, CHAT)
    clock.advance(10)
    skipped = call_model(router, [CHAT, MESSAGES]).attempts[0]
    assert (skipped.reason, skipped.retry_after, get_remaining_seconds(router)) == ("cooling", 20, [20])
    assert "rate_limit" in skipped.error
    assert [request.model for request in simulator.requests] == [CHAT, MESSAGES]


def test_a_chain_entirely_in_cooldown_is_probed_without_extending_the_cooldowns(router, simulator, clock):
    simulator.script(*[Fail("rate_limit")] * 5)
    call_model(router, [CHAT, MESSAGES])
    clock.advance(10)
    assert get_attempt_reasons(call_model(router, [CHAT, MESSAGES])) == ["rate_limit", "rate_limit"]
    assert get_remaining_seconds(router) == [20, 20]
    clock.advance(1)
    assert get_attempt_reasons(call_model(router, [CHAT, MESSAGES])) == ["rate_limit", None]
    assert router.available(Chain((CHAT, MESSAGES))) == [MESSAGES]


def test_a_failed_credential_is_probed_once_per_call(router, simulator):
    simulator.script(Fail("billing"), Fail("billing"))
    for _ in range(2):
        assert get_attempt_reasons(call_model(router, [RESPONSES, SIBLING])) == ["billing", "cooling"]
    assert call_model(router, [RESPONSES, SIBLING]).success
    assert not router.cooldowns.get_all()


def test_an_unknown_model_is_not_even_probed_until_it_is_reset(router, simulator, clock):
    simulator.script(Fail("model_not_found"))
    call_model(router, CHAT)
    clock.advance(365 * 86_400)
    completion = call_model(router, CHAT)
    assert (get_attempt_reasons(completion), completion.retry_after, len(simulator.requests)) == (["cooling"], None, 1)
    router.reset_cooldown(CHAT)
    assert call_model(router, CHAT).success


def test_a_reset_also_clears_the_credential(router, simulator):
    simulator.script(Fail("billing"))
    call_model(router, RESPONSES)
    router.reset_cooldown(SIBLING)
    assert router.available(Chain((RESPONSES,))) == [RESPONSES]


@pytest.mark.parametrize("failure", ["auth", "rate_limit", "model_not_found"])
def test_routers_share_a_store_but_cooldowns_are_per_credential(router, simulator, failure):
    simulator.script(Fail(failure))
    call_model(router, CHAT)
    assert copy_router(router, simulator).available(Chain((CHAT,))) == []
    assert copy_router(router, simulator, XAI_API_KEY="sim-xai-key-2").available(Chain((CHAT,))) == [CHAT]
