from datetime import timedelta

import pytest
from django.utils import timezone

from agents.execution.recovery import run_recovery
from agents.models import ClientToolCall, OutboxEvent, Task
from runtime.simulator import Call, calls
from tests.service.engine import run_task
from tests.service.tools.helpers import (
    get_tool_results,
    list_events,
    list_pending_approvals,
    resume_task,
    run_before_lease_release,
    run_scripted_task,
    update_fields,
)

PARAMETERS = {"type": "object", "properties": {"amount": {"type": "number"}, "note": {"type": "string"}}}
REFUND_TOOL = {"name": "refund", "description": "Refunds an order.", "parameters": PARAMETERS, "effect": "write"}
REFUND = Call("refund", {"amount": 40})


def start_task(api, simulator, *steps, **fields):
    return run_scripted_task(api, simulator, *steps, **{"tools": [REFUND_TOOL]} | fields)


def post_results(api, task, *results):
    return api.post(f"/api/v1/tasks/{task['id']}/tool-results", {"results": list(results)})


def build_result(task, content="Refunded.", index=0):
    return {"id": task["pending_tool_calls"][index]["id"], "content": content}


def test_a_task_pauses_without_a_worker_and_continues_with_the_result(api, simulator):
    task = start_task(api, simulator, REFUND, metadata={"ticket": 7})
    [call], row = task["pending_tool_calls"], Task.objects.get()
    assert (task["status"], call["name"], call["arguments"]) == ("waiting_tool_results", "refund", {"amount": 40})
    assert (row.lease_token, bool(row.clock_stopped_at)) == (None, True)
    event = OutboxEvent.objects.get(type="tool_results.needed").data
    assert (event["task_id"], event["pending_tool_calls"], event["metadata"]) == (task["id"], [call], {"ticket": 7})
    assert list_events(task, "tool_results_needed") == [{"tools": ["refund"]}]

    answered = post_results(api, task, build_result(task, {"refund_id": 5})).json()

    assert (answered["status"], answered["pending_tool_calls"]) == ("queued", [])
    assert (resume_task(task).result, len(simulator.requests)) == ("Done.", 2)
    assert '{"refund_id":5}' in get_tool_results(simulator)[0]


def test_each_result_is_taken_once(api, simulator):
    task = start_task(api, simulator, calls(REFUND, Call("refund", {"amount": 2})))
    first, second = build_result(task, "First."), build_result(task, "", 1) | {"is_error": True}
    for _ in range(2):
        assert post_results(api, task, first).json()["pending_tool_calls"] == task["pending_tool_calls"][1:]
    conflict = post_results(api, task, second, first | {"content": "Changed."})
    assert (conflict.status_code, conflict.json()["error"]["code"]) == (409, "tool_result_conflict")
    assert resume_task(task).status == "waiting_tool_results"

    post_results(api, task, second, first)
    resume_task(task)

    assert post_results(api, task, first, second).json()["status"] == "completed"
    assert [(event["status"], event["result"]) for event in list_events(task, "tool_call")] == [
        ("ok", "First."),
        ("error", ""),
    ]
    assert OutboxEvent.objects.filter(type="tool_results.needed").count() == 1


def test_concurrent_posts_resume_the_task_once(api, simulator, run_in_background):
    task = start_task(api, simulator, REFUND)
    futures = [run_in_background(post_results, api, task, build_result(task, f"Result {n % 2}")) for n in range(6)]
    assert sorted(future.result().status_code for future in futures) == [200] * 3 + [409] * 3
    assert (resume_task(task).status, len(list_events(task, "tool_call"))) == ("completed", 1)


def test_a_result_that_comes_before_the_task_has_paused_is_not_missed(api, simulator, monkeypatch):
    def answer_call():
        call = ClientToolCall.objects.get()
        post_results(api, {"id": call.task_id}, {"id": call.call_id, "content": "Refunded."})

    run_before_lease_release(monkeypatch, answer_call)
    assert start_task(api, simulator, REFUND)["status"] == "completed"


def test_a_result_for_an_unknown_call_stores_nothing(api, simulator):
    task = start_task(api, simulator, REFUND)
    simulator.reset()
    other_task = start_task(api, simulator, REFUND)
    response = post_results(api, task, build_result(task), build_result(other_task))
    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, ["results[1].id"])
    assert set(ClientToolCall.objects.values_list("status", flat=True)) == {"pending"}


def test_an_unanswered_write_expires_and_is_sent_again_only_with_approval(api, simulator):
    task = start_task(api, simulator, REFUND, REFUND)
    run_recovery()
    assert resume_task(task).status == "waiting_tool_results"
    ClientToolCall.objects.update(expires_at=timezone.now() - timedelta(seconds=1))

    run_recovery()

    assert (resume_task(task).status, list_pending_approvals(api)[0]["in_doubt"]) == ("waiting_approval", True)
    assert "may or may not have happened" in get_tool_results(simulator)[0]
    assert post_results(api, task, build_result(task)).json()["error"]["code"] == "tool_call_expired"


def test_the_catalogue_sets_when_a_call_expires(api, simulator, edit_catalogue):
    edit_catalogue(lambda catalogue: catalogue["runtime"].update(client_tool_seconds=600))
    earliest_expiry = timezone.now() + timedelta(seconds=600)
    start_task(api, simulator, REFUND)
    assert earliest_expiry <= ClientToolCall.objects.get().expires_at <= timezone.now() + timedelta(seconds=600)


def test_a_cancelled_task_takes_no_result(api, simulator):
    task = start_task(api, simulator, REFUND)
    assert api.post(f"/api/v1/tasks/{task['id']}/cancel").json()["pending_tool_calls"] == []
    assert post_results(api, task, build_result(task)).json()["error"]["code"] == "task_ended"


def test_the_next_turn_of_a_conversation_waits_for_the_result(api, simulator):
    task = start_task(api, simulator, REFUND, "Refunded.", conversation_id="chat")
    next_task = run_task(api, "Thanks.", conversation_id="chat")
    assert next_task["status"] == "queued"
    post_results(api, task, build_result(task))
    assert resume_task(next_task).result == "Done."


def test_a_tool_without_an_effect_needs_approval(api, simulator):
    task = start_task(api, simulator, Call("refund"), tools=[{"name": "refund"}])
    assert (task["status"], ClientToolCall.objects.count()) == ("waiting_approval", 0)


def test_a_tool_that_a_policy_denies_is_not_offered(api, agent, simulator):
    update_fields(agent, tool_policy={"allow": ["product.*"]})
    task = start_task(api, simulator, REFUND)
    assert (task["status"], task["warnings"][0]["code"]) == ("completed", "client_tool_denied")
    assert "refund" not in simulator.requests[0].conversation.tools


def test_a_stored_secret_never_reaches_the_client(api, simulator):
    api.post("/api/v1/secrets", {"name": "SHOP_TOKEN", "value": "token-0123456789"})
    task = start_task(api, simulator, Call("refund", {"note": "Use token-0123456789"}))
    assert (task["status"], ClientToolCall.objects.count()) == ("completed", 0)
    assert "stored secret" in get_tool_results(simulator)[0]


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"name": "refund"}, "tools[1].name: 'refund' clashes"),
        ({"name": "product_create"}, "clashes with the tool 'product.create'"),
        ({"name": "kernel.anything"}, "is reserved"),
        ({"name": "two words"}, "letters, digits"),
        ({"name": "a", "parameters": {"type": "text"}}, "tools[1].parameters: Not a usable JSON Schema"),
        ({"name": "a", "parameters": {"type": "string"}}, "should be 'object'"),
        ({"name": "a", "parameters": {"amount": {"type": "number"}}}, "its root has 'amount', but no 'type'"),
        ({"name": "a", "effect": "harmless"}, "effect"),
        ({"name": "a", "input_schema": {}}, "input_schema"),
        ("a", "tools"),
    ],
)
def test_an_invalid_tool_is_named_and_nothing_is_stored(api, tool, cause):
    response = api.post("/api/v1/tasks", {"goal": "Go.", "tools": [REFUND_TOOL, tool]})
    assert (response.status_code, Task.objects.count()) == (400, 0)
    assert cause in response.json()["error"]["message"]


def test_an_idempotency_key_covers_the_tools(api):
    def submit(*tools):
        return api.post("/api/v1/tasks", {"goal": "Go.", "tools": tools}, headers={"Idempotency-Key": "a"}).status_code

    assert [submit(REFUND_TOOL), submit(REFUND_TOOL), submit()] == [202, 202, 409]
