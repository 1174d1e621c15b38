import threading
from datetime import datetime

import pytest

from agents.models import Product, Task
from analytics.models import LlmCall
from runtime.simulator import Call, Fail, Say
from tests.service.engine import run_task, run_tasks
from tests.service.factories import AgentFactory, create_api_client
from tests.waiting import wait_until


def test_a_task_is_accepted_at_once_for_the_default_agent(api, agent):
    response = api.post("/api/v1/tasks", {"goal": "Say hello."})

    task = response.json()
    assert response.status_code == 202
    assert (task["status"], task["agent"], task["priority"]) == ("queued", str(agent.pk), "medium")
    assert (task["result"], task["error"], task["cost_usd"]) == (None, None, "0")


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({"goal": ""}, "goal"),
        ({"goal": "  "}, "goal"),
        ({"goal": None}, "goal"),
        ({"goal": 7}, "goal"),
        ({"goal": "x" * 200_001}, "goal"),
        ({"agent": "nobody"}, "agent"),
        ({"priority": "urgent"}, "priority"),
        ({"priority": ["high"]}, "priority"),
        ({"max_cost_cents": 0}, "max_cost_cents"),
        ({"max_cost_cents": "5"}, "max_cost_cents"),
        ({"max_cost_cents": 10**30}, "max_cost_cents"),
        ({"timeout_seconds": -1}, "timeout_seconds"),
        ({"synthesize": "no"}, "synthesize"),
        ({"conversation_id": "c" * 201}, "conversation_id"),
        ({"images": "data:image/png;base64,AAAA"}, "images"),
        ({"images": ["data:image/png;base64,not base64"]}, "images"),
        ({"images": ["file:///picture.png"]}, "images"),
        ({"images": ["http://127.0.0.1/picture.png"]}, "images"),
        ({"context": []}, "context"),
        ({"model": "gpt-6-astra"}, "model"),
    ],
)
def test_bad_input_names_the_field_and_stores_nothing(api, fields, expected_field):
    response = api.post("/api/v1/tasks", {"goal": "Go."} | fields)

    assert response.status_code == 400
    assert expected_field in response.json()["error"]["message"]
    assert not Task.objects.exists()


@pytest.mark.parametrize("wait", ["-1", "soon", "nan"])
def test_a_bad_wait_is_refused_before_the_task_is_stored(api, wait):
    response = api.post(f"/api/v1/tasks?wait={wait}", {"goal": "Go."})

    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, ["wait"])
    assert not Task.objects.exists()


def test_another_tenants_task_and_agent_do_not_exist(api, other_api, other_tenant):
    other_task_id = other_api.post("/api/v1/tasks", {"goal": "Go."}).json()["id"]

    assert api.get(f"/api/v1/tasks/{other_task_id}").status_code == 404
    assert api.post(f"/api/v1/tasks/{other_task_id}/cancel").status_code == 404
    assert api.get("/api/v1/tasks").json()["results"] == []
    response = api.post("/api/v1/tasks", {"goal": "Go.", "agent": str(AgentFactory(tenant=other_tenant).pk)})
    assert "agent" in response.json()["error"]["fields"]
    assert Task.objects.count() == 1


def test_running_tasks_needs_the_submit_scope(tenant):
    assert create_api_client(tenant, scopes=["manage"]).post("/api/v1/tasks", {"goal": "Go."}).status_code == 403


def test_an_idempotency_key_returns_the_first_task_within_one_tenant(api, other_api):
    def send(client, goal):
        return client.post("/api/v1/tasks", {"goal": goal}, headers={"Idempotency-Key": "order-7"})

    first = send(api, "Go.").json()["id"]

    assert send(api, "Go.").json()["id"] == first
    assert send(api, "Go elsewhere.").json()["error"]["code"] == "idempotency_conflict"
    assert send(other_api, "Go.").json()["id"] != first
    assert Task.objects.count() == 2


def test_concurrent_requests_with_one_idempotency_key_create_one_task(run_in_background, tenant):
    barrier = threading.Barrier(8)

    def send(client):
        barrier.wait()
        return client.post("/api/v1/tasks", {"goal": "Go."}, headers={"Idempotency-Key": "once"}).json()["id"]

    futures = [run_in_background(send, create_api_client(tenant)) for _ in range(8)]

    assert {future.result() for future in futures} == {str(Task.objects.get().pk)}


def test_the_list_filters_by_status(api, simulator):
    done = run_task(api)
    api.post("/api/v1/tasks", {"goal": "Later."})

    assert [task["id"] for task in api.get("/api/v1/tasks?status=completed").json()["results"]] == [done["id"]]


def test_a_cancelled_task_never_runs_and_an_ended_one_cannot_be_cancelled(api, simulator):
    queued = api.post("/api/v1/tasks", {"goal": "Go."}).json()["id"]

    assert api.post(f"/api/v1/tasks/{queued}/cancel").json()["status"] == "cancelled"
    assert api.post(f"/api/v1/tasks/{queued}/cancel").status_code == 200
    done = run_task(api)
    assert len(simulator.requests) == 1
    assert api.post(f"/api/v1/tasks/{done['id']}/cancel").status_code == 409


def test_cancelling_during_a_call_runs_no_tool_but_records_the_cost(run_in_background, api, simulator):
    gate = threading.Event()
    simulator.script(Say("", [Call("product_create", {"name": "Late"})], gate=gate))
    task_id = api.post("/api/v1/tasks", {"goal": "Go."}).json()["id"]
    worker = run_in_background(run_tasks)
    wait_until(lambda: simulator.requests)

    assert api.post(f"/api/v1/tasks/{task_id}/cancel").json()["status"] == "cancelled"
    gate.set()
    worker.result()

    task = Task.objects.get()
    assert (task.status, task.result, task.tree_reserved_usd, task.lease_token) == ("cancelled", "", 0, None)
    assert task.cost_usd == LlmCall.objects.get().cost_usd == simulator.bill
    assert not Product.objects.exists()


def test_wait_blocks_until_the_task_ends(run_in_background, api, web_client, simulator):
    gate = threading.Event()
    simulator.script(Say("Done.", gate=gate))
    path = f"/api/v1/tasks/{api.post('/api/v1/tasks', {'goal': 'Go.'}).json()['id']}"
    run_in_background(run_tasks)
    wait_until(lambda: simulator.requests)

    assert web_client.get(f"{path}?wait=0.1").json()["status"] == "running"
    threading.Timer(0.1, gate.set).start()
    assert web_client.get(f"{path}?wait=30").json()["result"] == "Done."


def test_a_task_that_exceeds_its_timeout_fails_without_a_model_cooldown(api, simulator):
    # A process's first task loads the tokenizer, which could use up the timeout before any request.
    run_task(api)
    simulator.script(Say("Too late.", delay=60))

    assert run_task(api, timeout_seconds=3)["error"]["code"] == "deadline_exceeded"
    assert run_task(api)["status"] == "completed"
    _, late, following = simulator.requests
    assert late.model == following.model


def test_a_task_requeued_by_an_outage_reports_retry_at(api, simulator):
    assert api.post("/api/v1/tasks", {"goal": "Say hello."}).json()["retry_at"] is None
    simulator.responder = lambda _: Fail("overloaded")

    run_tasks()

    [task] = api.get("/api/v1/tasks").json()["results"]
    assert task["status"] == "queued"
    assert datetime.fromisoformat(task["retry_at"]) == Task.objects.get().run_after
