"""Fallback, errors, budgets and disconnects."""

import json
import threading
from contextlib import ExitStack
from decimal import Decimal

import pytest
from django.apps import apps

from agents.lifecycle.waiting import shutdown_requested
from gateway import model_calls, responding
from runtime.simulator import BrokenStream, Call, Fail, Hang, Raw, Say
from tenants.models import Tenant
from tests.service.factories import create_api_client
from tests.service.gateway.conftest import MODELS, build_body, list_settled_calls, use_protocols
from tests.service.gateway.sdk_clients import API_ERRORS
from tests.service.web.sockets import format_request, open_socket
from tests.waiting import wait_until

LONG_TEXT = "word " * 200
PRIMARY, FALLBACK = MODELS["messages"], MODELS["responses"]


@pytest.fixture(autouse=True)
def default_chain(gateway_url, route_to):
    route_to(PRIMARY, FALLBACK)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_before_the_first_text_falls_back(sdk, http, simulator, stream):
    simulator.script(BrokenStream("disconnect", after_events=1), "From the fallback.")

    response = http.post(sdk.path, json=build_body(sdk, stream=stream))

    calls = list_settled_calls()
    assert (response.status_code, response.headers["x-kernova-model"]) == (200, FALLBACK)
    assert [(call.model, call.status, call.is_fallback) for call in calls] == [
        (PRIMARY, "failed", False),
        (FALLBACK, "succeeded", True),
    ]
    assert {call.request_id for call in calls} == {response.headers["x-request-id"], response.headers["request-id"]}
    assert stream or Decimal(response.headers["x-kernova-cost-usd"]) == sum(call.cost_usd for call in calls)


def test_a_failure_after_the_first_text_ends_the_stream_with_an_error_event(sdk, simulator):
    simulator.script(BrokenStream("disconnect", reply=Say(LONG_TEXT)))

    with pytest.raises(API_ERRORS, match="No model could answer"):
        sdk.ask(stream=True)

    [call] = list_settled_calls()
    assert (len(simulator.requests), call.status, call.cost_usd > 0) == (1, "failed", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("step", [Call("get_weather", '{"city": '), Say("", stop="malformed_call")])
@use_protocols("chat")
def test_a_malformed_tool_call_falls_back_without_a_cooldown(sdk, simulator, route_to, step, stream):
    route_to(MODELS["chat"], FALLBACK)
    simulator.script(step, Call("get_weather", {"city": "Oslo"}))

    [(_, _, arguments)] = sdk.ask(stream=stream, tools=[sdk.weather_tool]).calls
    sdk.ask()

    calls = list_settled_calls()
    assert arguments == {"city": "Oslo"}
    assert [(call.model, call.reason) for call in calls] == [
        (MODELS["chat"], "invalid_output"),
        (FALLBACK, ""),
        (MODELS["chat"], ""),
    ]
    assert sum(call.cost_usd for call in calls) == simulator.bill


def test_a_malformed_tool_call_after_text_ends_the_stream(sdk, simulator, route_to):
    route_to(MODELS["chat"], FALLBACK)
    simulator.script(Say("Checking.", [Call("get_weather", '{"city": ')]))

    with pytest.raises(API_ERRORS, match="tool call that could not be parsed"):
        sdk.ask(stream=True, tools=[sdk.weather_tool])

    assert len(simulator.requests) == 1


def test_text_arrives_before_the_end_and_a_disconnect_stops_and_settles_the_call(sdk, http, simulator):
    simulator.script(BrokenStream("keep_alive", reply=Say(LONG_TEXT)))

    with http.stream("POST", sdk.path, json=build_body(sdk, stream=True)) as response:
        assert any("word" in line for line in response.iter_lines())

    [call] = list_settled_calls()
    assert (call.reason, call.cost_usd > 0) == ("cancelled", True)
    wait_until(lambda: simulator.requests[0].client_disconnected)
    assert sdk.ask().text
    assert simulator.requests[-1].model == PRIMARY


@use_protocols("chat")
def test_a_disconnect_stops_a_call_that_is_not_streamed(sdk, api, simulator, gateway_url):
    simulator.script(Hang(600))
    body = json.dumps(build_body(sdk)).encode()
    headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"

    with ExitStack() as stack:
        open_socket(stack, gateway_url, format_request(sdk.path, api.token, "POST", headers) + body)
        wait_until(lambda: simulator.requests)

    assert [call.reason for call in list_settled_calls()] == ["cancelled"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_shutdown_ends_a_long_call_with_the_protocols_error(sdk, simulator, monkeypatch, run_in_background, stream):
    monkeypatch.setattr(model_calls, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(model_calls, "SHUTDOWN_GRACE_SECONDS", 0.1)
    simulator.script(BrokenStream("drip", reply=Say(LONG_TEXT)) if stream else Hang(600))
    future = run_in_background(lambda: sdk.ask(stream=stream))
    wait_until(lambda: simulator.requests)

    shutdown_requested.set()
    try:
        with pytest.raises(API_ERRORS, match="shutting down"):
            future.result()
    finally:
        shutdown_requested.clear()

    assert [call.reason for call in list_settled_calls()] == ["cancelled"]


@use_protocols("chat")
def test_a_stream_may_outlast_the_attempts_timeout(sdk, simulator, route_to):
    route_to(PRIMARY, loop={"timeout_seconds": 3})
    simulator.script(Say(LONG_TEXT, chunk_characters=25, chunk_delay=0.1))

    assert sdk.ask(stream=True).text == LONG_TEXT


def test_a_silent_model_gets_keep_alives_and_can_still_fall_back(sdk, http, simulator, monkeypatch):
    monkeypatch.setattr(model_calls, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(responding, "MAX_HEADER_DELAY_SECONDS", 0)
    gate = threading.Event()
    simulator.script(Fail("overloaded", delay=0.3), "From the fallback.", Say("Slow.", gate=gate))

    assert sdk.ask(stream=True).text == "From the fallback."
    with http.stream("POST", sdk.path, json=build_body(sdk, stream=True)) as response:
        lines = response.iter_lines()
        assert any(line in (": waiting", "event: ping") for line in lines)
        gate.set()
        assert any("Slow" in line for line in lines)


@pytest.mark.parametrize("stream", [False, True])
def test_a_budget_refusal_is_not_retried(sdk, simulator, tenant, stream):
    Tenant.objects.filter(pk=tenant.pk).update(daily_cap_usd=Decimal("0.000001"))

    with pytest.raises(API_ERRORS, match="daily cap") as raised:
        sdk.ask(stream=stream)

    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (429, "false")
    assert raised.value.request_id.startswith("req_")
    assert simulator.requests == []


@use_protocols("chat")
def test_the_policys_budget_bounds_one_request(sdk, simulator, route_to):
    route_to(PRIMARY, max_task_cost_cents=1)

    sdk.ask(max_tokens=50_000)
    with pytest.raises(API_ERRORS, match="request's budget"):
        sdk.ask("word " * 20_000)

    [call] = list_settled_calls()
    assert simulator.requests[0].body["max_tokens"] < 1_000
    assert call.reserved_usd <= Decimal("0.01")


@use_protocols("chat")
def test_concurrent_requests_stay_within_the_cap(sdk, http, simulator, tenant, route_to, run_in_background):
    route_to(PRIMARY)
    Tenant.objects.filter(pk=tenant.pk).update(daily_cap_usd=Decimal("0.03"))
    simulator.script(*[Say("word " * 900)] * 12)

    futures = [run_in_background(lambda: http.post(sdk.path, json=build_body(sdk))) for _ in range(12)]

    assert {future.result().status_code for future in futures} == {200, 429}
    assert sum(call.cost_usd for call in list_settled_calls()) == simulator.bill <= Decimal("0.03")


@use_protocols("chat")
@pytest.mark.parametrize(
    ("step", "status", "code", "should_retry"),
    [
        (Fail("rate_limit", retry_after=7), 429, "rate_limited", None),
        (Fail("overloaded"), 503, "providers_unavailable", None),
        (BrokenStream("disconnect"), 503, "providers_unavailable", "false"),
        (Fail("auth"), 502, "provider_error", "false"),
        (Fail("context_overflow"), 400, "context_length_exceeded", None),
        (Fail("invalid_request"), 400, "invalid_request", None),
        (Call("get_weather", '{"city": '), 502, "invalid_output", "false"),
    ],
)
def test_a_providers_failure_gets_its_status(sdk, http, simulator, route_to, step, status, code, should_retry):
    route_to(FALLBACK)
    simulator.script(step)

    response = http.post(sdk.path, json=build_body(sdk, tools=[sdk.weather_tool]))

    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers.get("x-should-retry") == should_retry
    assert status != 429 or response.headers["retry-after"] == "7"
    assert "API_KEY" not in response.text


def test_refusals_before_any_call_have_the_protocols_shape(sdk, http, tenant, agent, other_tenant, simulator):
    def post(headers=None, **fields):
        response = http.post(sdk.path, json=build_body(sdk, **fields), headers=headers)
        body = response.json()
        assert (body.get("type") == "error") == (sdk.path == "/v1/messages")
        return response.status_code, body["error"]["type"]

    other_tenant.agents.create(name="theirs")
    manage_token = create_api_client(tenant, scopes=["manage"]).token

    assert post({"Authorization": "Bearer wrong"}) == (401, "authentication_error")
    assert post({"Authorization": "", "X-Api-Key": manage_token}) == (403, "permission_error")
    assert post(model="theirs") == post(model="agent/theirs") == post(model=PRIMARY) == (404, "not_found_error")
    assert post({"Content-Type": "text/plain"}) == (415, "invalid_request_error")
    agent.paused = True
    agent.save()
    assert post() == (403, "permission_error")
    assert simulator.requests == []


@use_protocols("chat")
def test_one_tenant_cannot_take_every_call_slot(sdk, http, simulator, settings, other_api, run_in_background):
    settings.KERNOVA_GATEWAY_CALLS = 2
    simulator.script(Say("Slow.", gate=(gate := threading.Event())))
    slow_call = run_in_background(sdk.ask)
    wait_until(lambda: simulator.requests)

    own = http.post(sdk.path, json=build_body(sdk))
    other = http.post(sdk.path, json=build_body(sdk), headers={"Authorization": f"Bearer {other_api.token}"})
    gate.set()

    assert (own.status_code, other.status_code, slow_call.result().text) == (429, 200, "Slow.")


def test_no_prompt_text_is_stored_or_logged(sdk, simulator, caplog):
    simulator.script(Raw(500, {"error": {"message": "Cannot process prompt-marker."}}), "answer-marker")

    sdk.ask("prompt-marker", stream=True)

    rows = [list(model._base_manager.values()) for model in apps.get_models()]
    assert len(list_settled_calls()) == 2
    assert "-marker" not in repr(rows) + caplog.text
