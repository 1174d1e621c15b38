import gc
import weakref
from collections import Counter

import pytest

from runtime.billing.attempts import SkipReason
from runtime.fallback.credentials import Credentials, rank_endpoints
from runtime.fallback.tenant_errors import describe_attempt
from runtime.policy import Chain
from runtime.providers.endpoint import CredentialOptions, Endpoint
from runtime.router import Terms
from runtime.simulator import Call, Fail, Raw, Say
from tests.runtime.model_calls import (
    CHAT,
    GOAL,
    MESSAGES,
    RESPONSES,
    TOOLS,
    build_round_messages,
    call_model,
    get_attempt_reasons,
)

AFFINITY_KEYS = [f"agent-{number}" for number in range(4_000)]


@pytest.fixture
def build_endpoint(catalogue, simulator):
    def build(name, provider="anthropic", *, key_suffix=None, base_url=None, **options):
        key = f"{simulator.get_api_key(provider)}-{key_suffix or name}"
        base_url = base_url or simulator.get_base_url(provider)
        return Endpoint(catalogue.providers[provider], base_url, key, CredentialOptions(name, **options))

    return build


def build_tenant_view(router, *endpoints, **rules):
    credentials = Credentials(tenant_endpoints={endpoints[0].provider.name: endpoints}, **rules)
    return router.with_credentials(lambda: credentials, "agent")


def build_platform_view(router, *endpoints):
    credentials = Credentials({endpoints[0].provider.name: endpoints})
    return router.with_credentials(lambda: credentials, "agent")


def list_sent_keys(simulator):
    return [request.key for request in simulator.requests]


def assign_keys(endpoints):
    return [rank_endpoints(endpoints, affinity_key)[0].options.id for affinity_key in AFFINITY_KEYS]


def test_agents_are_shared_between_keys_by_weight(build_endpoint):
    counts = Counter(assign_keys([build_endpoint("a"), build_endpoint("b", weight=3), build_endpoint("c", weight=6)]))
    assert [counts[name] / len(AFFINITY_KEYS) for name in "abc"] == pytest.approx([0.1, 0.3, 0.6], abs=0.025)


def test_adding_a_key_moves_agents_only_to_it_and_rotating_one_moves_none(build_endpoint):
    endpoints = [build_endpoint(name) for name in "abc"]
    before, after = assign_keys(endpoints), assign_keys([build_endpoint("d"), *endpoints])
    assert {new for old, new in zip(before, after, strict=True) if new != old} == {"d"}
    assert assign_keys([build_endpoint("a", key_suffix="rotated"), *endpoints[1:]]) == before


@pytest.mark.parametrize("kind", ["auth", "billing", "forbidden", "rate_limit", "model_not_found"])
def test_the_same_model_is_tried_on_the_next_key_which_then_serves_the_agent(router, simulator, build_endpoint, kind):
    view = build_platform_view(router, build_endpoint("a"))
    simulator.script(Fail(kind))

    first, second = (call_model(view, [MESSAGES, CHAT]) for _ in range(2))

    assert [(attempt.model, attempt.reason) for attempt in first.attempts] == [(MESSAGES, kind), (MESSAGES, None)]
    assert get_attempt_reasons(second) == [None]
    failed_key, *later_keys = list_sent_keys(simulator)
    assert later_keys[0] == later_keys[1] != failed_key
    assert view.available(Chain((MESSAGES,))) == [MESSAGES]


@pytest.mark.parametrize("kind", ["overloaded", "context_overflow"])
def test_a_failure_that_no_key_causes_moves_to_the_next_model(router, simulator, build_endpoint, kind):
    simulator.script(Fail(kind))
    completion = call_model(build_platform_view(router, build_endpoint("a")), [MESSAGES, CHAT])
    assert [attempt.model for attempt in completion.attempts] == [MESSAGES, CHAT]


def test_a_server_error_moves_to_a_key_with_another_address(router, simulator, build_endpoint):
    other_region = build_endpoint("a", base_url=f"{simulator.get_base_url('anthropic')}/")
    simulator.script(Fail("overloaded"))
    completion = call_model(build_platform_view(router, other_region), [MESSAGES, CHAT])
    assert [attempt.model for attempt in completion.attempts] == [MESSAGES, MESSAGES]


def test_a_rate_limit_cools_one_model_of_one_key_and_a_refusal_the_whole_key(router, simulator, build_endpoint):
    view = build_tenant_view(router, build_endpoint("own", is_tenant_key=True))
    chain = Chain((MESSAGES, "claude-opus-5-6"))

    simulator.script(Fail("rate_limit"))
    call_model(view, MESSAGES)
    assert view.available(chain) == ["claude-opus-5-6"]

    simulator.script(Fail("auth"))
    call_model(view, "claude-opus-5-6")
    assert view.available(chain) == []
    assert router.available(chain) == list(chain.models)


@pytest.mark.parametrize("kind", ["auth", "rate_limit", "overloaded", "model_not_found"])
def test_failures_of_tenants_keys_cool_no_other_owner_of_the_same_key(router, simulator, build_endpoint, kind):
    *failing_views, other_view = (
        build_tenant_view(router, build_endpoint(name, key_suffix="same", is_tenant_key=True)) for name in "abc"
    )
    for tenant, view in zip("ab", failing_views, strict=True):
        simulator.script(Fail(kind))
        assert not call_model(view, MESSAGES, terms=Terms(tenant=tenant)).success

    assert other_view.available(Chain((MESSAGES,))) == router.available(Chain((MESSAGES,))) == [MESSAGES]


@pytest.mark.parametrize(("model", "provider"), [(MESSAGES, "anthropic"), (RESPONSES, "openai")])
def test_reasoning_state_goes_back_only_to_the_key_that_wrote_it(router, simulator, build_endpoint, model, provider):
    writer, other = (build_tenant_view(router, build_endpoint(name, provider, is_tenant_key=True)) for name in "ab")
    simulator.script(Say(calls=[Call("product_get", {"id": 7})], reasoning_tokens=50))
    messages = GOAL, *build_round_messages(call_model(writer, model, tools=TOOLS, effort="high"))

    for view in (other, writer):
        assert call_model(view, model, *messages, tools=TOOLS, effort="high").success

    marker = b'"signature"' if provider == "anthropic" else b'"encrypted_content":'
    assert [marker in request.raw for request in simulator.requests[1:]] == [False, True]


def test_a_call_never_moves_from_a_tenants_key_to_the_operators(router, simulator, build_endpoint):
    view = build_tenant_view(router, build_endpoint("own", is_tenant_key=True))
    simulator.script(Fail("overloaded"), Fail("auth"))

    completion = call_model(view, [CHAT, MESSAGES, RESPONSES])

    assert get_attempt_reasons(completion) == ["server", "auth", SkipReason.OWN_KEY_REQUIRED]
    assert list_sent_keys(simulator) == ["sim-xai-key", "sim-anthropic-key-own"]


def test_staff_can_allow_the_move_and_the_tenant_sees_only_its_own_keys_error(router, simulator, build_endpoint):
    view = build_tenant_view(router, build_endpoint("own", is_tenant_key=True), allow_platform_credentials=True)
    simulator.script(Fail("billing"), Fail("billing"))

    own_attempt, platform_attempt, _ = call_model(view, [MESSAGES, CHAT]).attempts

    assert list_sent_keys(simulator) == ["sim-anthropic-key-own", "sim-anthropic-key", "sim-xai-key"]
    assert describe_attempt(own_attempt).startswith("billing (HTTP")
    assert describe_attempt(platform_attempt) == "unavailable"


def test_a_key_that_is_removed_during_an_attempt_is_not_tried_next(router, simulator, build_endpoint):
    endpoints = [build_endpoint(name, is_tenant_key=True) for name in "ab"]
    view = router.with_credentials(lambda: Credentials(tenant_endpoints={"anthropic": tuple(endpoints)}))
    simulator.responder = lambda _: endpoints.clear() or Fail("rate_limit")
    assert get_attempt_reasons(call_model(view, MESSAGES)) == ["rate_limit"]


@pytest.mark.parametrize(("model", "provider"), [(MESSAGES, "anthropic"), (RESPONSES, "openai")])
def test_a_stored_key_sends_its_own_headers_and_none_from_the_environment(
    router, simulator, build_endpoint, monkeypatch, model, provider
):
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(variable, "operator-secret")
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", "x-proxy-token: operator-secret")
    endpoint = build_endpoint("own", provider, is_tenant_key=True, headers={"X-Team": "red", "User-Agent": "proxy"})

    assert call_model(build_tenant_view(router, endpoint), model).success

    headers = simulator.requests[-1].headers
    assert (headers["x-team"], headers["user-agent"]) == ("red", "proxy")
    assert "operator-secret" not in str(headers)


def test_an_error_of_a_tenants_key_hides_the_key_the_headers_and_the_address(router, simulator, build_endpoint):
    endpoint = build_endpoint("own", is_tenant_key=True, headers={"x-proxy": "plantedvalue"})
    message = f"No route for sim-anthropic-key-own with plantedvalue at {endpoint.base_url}"
    simulator.script(Raw(404, {"error": {"message": message}}))

    [attempt] = call_model(build_tenant_view(router, endpoint), MESSAGES).attempts

    assert attempt.error.endswith("No route for [redacted] with [redacted] at [redacted]")


def test_stored_keys_share_one_connection_which_closes_with_the_last_of_them(router, simulator, build_endpoint):
    # No other test's endpoint has this address.
    base_url = f"{simulator.get_base_url('anthropic')}?pool=1"
    endpoints = [build_endpoint(name, base_url=base_url, is_tenant_key=True) for name in "ab"]
    assert all(call_model(build_tenant_view(router, endpoint), MESSAGES).success for endpoint in endpoints)
    [pool] = {sdk.client_pool for endpoint in endpoints for sdk in endpoint._sdks.values()}
    [pooled_client], pool = pool._idle_clients, weakref.ref(pool)

    endpoints.pop()
    gc.collect()
    assert not pooled_client.client.is_closed

    endpoints.pop()
    gc.collect()
    assert pool() is None
    assert pooled_client.client.is_closed
