"""A key with a tool policy can access only the tasks that have the same policy."""

import pytest
from drf_spectacular.generators import SchemaGenerator

from agents.models import Approval, Task
from runtime.simulator import Call
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ProductFactory, create_api_client
from tests.service.subagents.team import build_spawn_call, team  # noqa: F401
from tests.service.tools.helpers import list_pending_approvals, run_scripted_task, update_fields

PRIVATE_TEXT = "payroll-secret"
POLICY = {"allow": ["product.*", "agent.*"], "deny": ["product.update"]}
EQUIVALENT_POLICY = {"deny": ["product.update"], "allow": ["agent.*", "product.*", "agent.*"]}


@pytest.fixture
def restricted_api(tenant):
    return create_api_client(tenant, tool_policy=POLICY)


@pytest.fixture(params=[{}, {"deny": ["brand.*"]}], ids=["no policy", "another policy"])
def owner_api(request, tenant):
    return create_api_client(tenant, tool_policy=request.param)


def start_waiting_task(client, simulator, **fields):
    product = ProductFactory(tenant=client.key.tenant)
    simulator.script(Call("product_delete", {"id": product.pk}))
    task = run_task(client, PRIVATE_TEXT, **fields)
    assert task["status"] == "waiting_approval"
    return task


def list_ids(client, path):
    return [row["id"] for row in client.get(f"/api/v1/{path}").json()["results"]]


def test_every_task_and_approval_path_answers_404_for_another_policys_id(owner_api, restricted_api, simulator):
    task = start_waiting_task(owner_api, simulator)
    ids = {"tasks": task["id"], "approvals": list_pending_approvals(owner_api)[0]["id"]}

    statuses = {
        (method, path): getattr(restricted_api, method)(path.format(id=ids[path.split("/")[3]])).status_code
        for path, methods in SchemaGenerator().get_schema(public=True)["paths"].items()
        for method in methods
        if path.startswith(("/api/v1/tasks/{id}", "/api/v1/approvals/{id}"))
    }

    assert len(statuses) >= 8
    assert statuses == dict.fromkeys(statuses, 404)
    assert (Task.objects.get().status, Approval.objects.get().status) == ("waiting_approval", "pending")


def test_lists_leave_out_another_policys_tasks(api, owner_api, restricted_api, simulator):
    foreign_task = start_waiting_task(owner_api, simulator, conversation_id="chat")
    own_task = start_waiting_task(restricted_api, simulator)

    for path in ("tasks", "trajectories"):
        assert list_ids(restricted_api, path) == [own_task["id"]]
        assert list_ids(restricted_api, f"{path}?conversation_id=chat") == []
        assert list_ids(api, path) == [own_task["id"], foreign_task["id"]]
    assert [approval["task"] for approval in list_pending_approvals(restricted_api)] == [own_task["id"]]
    assert list_ids(restricted_api, f"approvals?task={foreign_task['id']}") == []


def test_an_empty_allow_list_is_a_policy_and_an_empty_deny_list_is_none(api, tenant, simulator):
    task = run_scripted_task(api, simulator)

    assert list_ids(create_api_client(tenant, tool_policy={"allow": []}), "tasks") == []
    assert list_ids(create_api_client(tenant, tool_policy={"allow": None, "deny": []}), "tasks") == [task["id"]]


def test_a_task_that_no_key_submitted_is_inaccessible(api, restricted_api, simulator):
    run_scripted_task(api, simulator)
    Task.objects.update(key=None)

    assert list_ids(restricted_api, "tasks") == []


@pytest.mark.parametrize("fork", [False, True])
def test_another_policys_task_cannot_be_a_parent(owner_api, restricted_api, simulator, fork):
    task = run_scripted_task(owner_api, simulator)

    response = restricted_api.post("/api/v1/tasks", {"goal": "Repeat it.", "parent": task["id"], "fork": fork})

    assert (response.status_code, response.json()["error"]["fields"]) == (400, {"parent": ["No task has this id."]})


def test_another_policys_conversation_cannot_be_continued(owner_api, restricted_api, simulator):
    run_scripted_task(owner_api, simulator, conversation_id="chat")
    own_task = run_scripted_task(restricted_api, simulator)

    for fields in ({}, {"parent": own_task["id"]}):
        response = restricted_api.post("/api/v1/tasks", {"goal": "Repeat it.", "conversation_id": "chat", **fields})
        assert (response.status_code, response.json()["error"]["code"]) == (403, "forbidden")
    assert Task.objects.count() == 2


def test_a_task_that_was_accepted_inherits_nothing_from_another_policy(tenant, restricted_api, team):  # noqa: F811
    """The submission check can be outdated by a concurrent submission or, as here, by a policy edit."""
    owner_api = create_api_client(tenant, tool_policy=POLICY)
    team.script_task(PRIVATE_TEXT, build_spawn_call(f"Find {PRIVATE_TEXT}", keep=True))
    run_task(owner_api, PRIVATE_TEXT, conversation_id="chat")
    child_id = str(Task.objects.exclude(parent=None).get().pk)
    team.script_task("Repeat it", Call("agent_get", {"id": child_id}))
    assert restricted_api.post("/api/v1/tasks", {"goal": "Repeat it", "conversation_id": "chat"}).status_code == 202
    update_fields(owner_api.key, tool_policy={})

    run_tasks()

    assert "no sub-agent with that id" in team.conversations["Repeat it"].results[0]
    assert PRIVATE_TEXT not in team.conversations["Repeat it"].text


def test_an_idempotency_key_does_not_replay_another_policys_task(owner_api, restricted_api):
    def submit_task(client):
        return client.post("/api/v1/tasks", {"goal": "Report."}, headers={"Idempotency-Key": "daily"})

    task_id = submit_task(owner_api).json()["id"]

    response = submit_task(restricted_api)

    assert (response.status_code, response.json()["error"]["code"]) == (409, "idempotency_conflict")
    assert submit_task(owner_api).json()["id"] == task_id


def test_keys_with_the_same_policy_share_tasks_sub_agents_and_conversations(tenant, restricted_api, team):  # noqa: F811
    peer_api = create_api_client(tenant, tool_policy=EQUIVALENT_POLICY)
    team.script_task(PRIVATE_TEXT, build_spawn_call("Find it"))
    task = run_task(restricted_api, PRIVATE_TEXT, conversation_id="chat")

    [child_id] = list_ids(peer_api, f"tasks/{task['id']}/children")

    assert peer_api.get(f"/api/v1/tasks/{child_id}").status_code == 200
    assert run_task(peer_api, "Continue", conversation_id="chat")["status"] == "completed"
    assert run_task(peer_api, "Fork", parent=task["id"], fork=True)["status"] == "completed"
    assert all(PRIVATE_TEXT in team.conversations[goal].text for goal in ("Continue", "Fork"))
