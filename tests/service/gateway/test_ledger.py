"""What a request over HTTP leaves in the ledger, and what the consoles make of it."""

import threading

from django.urls import reverse

from analytics.misses.job import diagnose_calls
from analytics.models import CacheMiss, UserSpend
from runtime.catalogue import load_catalogue
from runtime.simulator import Say
from tests.service.gateway.conftest import MODELS, list_settled_calls
from tests.service.misses.workload import generate_text
from tests.waiting import wait_until


def test_a_conversation_is_followed_across_requests_and_erased_with_its_user(http, route_to, simulator, admin_client):
    route_to(MODELS["messages"])
    system = {"role": "system", "content": generate_text(2_000)}
    messages, request_ids = [], []
    for turn in range(5):
        simulator.script(f"Reply {turn}.")
        messages = messages[2:] if turn == 4 else messages
        messages.append({"role": "user", "content": generate_text(600, turn + 1)})
        body = {"model": "default", "user": "alice", "messages": [system, *messages]}
        response = http.post("/v1/chat/completions", json=body)
        messages.append(response.json()["choices"][0]["message"])
        request_ids.append(response.headers["x-request-id"])

    diagnose_calls(load_catalogue())

    # The first request is not known to begin a conversation, so only its prefix is cached.
    assert list(CacheMiss.objects.order_by("pk").values_list("call__request_id", "cause")) == [
        (request_ids[0], "first_use"),
        (request_ids[1], "first_use"),
        (request_ids[4], "client_history_changed"),
    ]
    page = admin_client.get(reverse("admin:analytics_llmcall_changelist"), {"request_id": request_ids[2]})
    assert [call.end_user for call in page.context["calls"]] == ["alice"]
    assert http.delete("/api/v1/users/alice").status_code == 204
    assert {call.end_user for call in list_settled_calls()} == {""}


def test_a_fallback_does_not_store_a_user_who_was_erased_during_the_request(
    http, route_to, simulator, run_in_background
):
    route_to(MODELS["responses"], MODELS["messages"])
    gate = threading.Event()
    simulator.script(Say("", stop="failed", gate=gate), "Hello.")
    body = {"model": "default", "user": "alice", "input": "Hello."}
    response = run_in_background(lambda: http.post("/v1/responses", json=body))
    wait_until(lambda: simulator.requests)

    assert http.delete("/api/v1/users/alice").status_code == 204
    gate.set()

    assert response.result().status_code == 200
    identifiers = [(call.end_user, call.request_id, call.cache_metrics) for call in list_settled_calls()]
    assert (identifiers, UserSpend.objects.count()) == ([("", "", None)] * 2, 0)


def test_a_fallback_is_charged_to_the_user(http, route_to, simulator):
    route_to(MODELS["responses"], MODELS["messages"])
    simulator.script(Say("", stop="failed"), "Hello.")

    http.post("/v1/responses", json={"model": "default", "user": "alice", "input": "Hello."})

    assert [call.end_user for call in list_settled_calls()] == ["alice"] * 2
    assert UserSpend.objects.get().cost_usd == simulator.bill
