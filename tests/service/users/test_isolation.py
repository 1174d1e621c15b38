"""A task's `user` and `metadata`, and what one user can reach of another's."""

import json
import threading

import pytest

from agents.models import Memory, OutboxEvent, Task
from runtime.simulator import Call
from tests.service.engine import run_task
from tests.service.factories import create_api_client
from tests.service.isolation.test_memory_scope import ADDRESS, CREATE_MEMORY, SEARCHES, is_recalled, list_names
from tests.service.subagents.team import build_spawn_call
from tests.service.tools.helpers import get_tool_results, run_scripted_task, update_fields


def submit_task(client, **fields):
    return client.post("/api/v1/tasks", {"goal": "Go.", **fields})


@pytest.fixture
def user_memory(api, simulator):
    run_scripted_task(api, simulator, CREATE_MEMORY, user="alice", conversation_id="first")
    return Memory.objects.get()


def test_user_and_metadata_return_with_the_task_and_its_callback_and_reach_no_model(api, simulator):
    fields = {"user": " Zoë/42 ", "metadata": {"ticket": ["T-7741", 1.5, None]}}

    task = run_scripted_task(api, simulator, **fields)

    assert fields.items() <= task.items()
    assert fields.items() <= OutboxEvent.objects.get().data.items()
    request_text = json.dumps(json.loads(simulator.requests[0].raw), ensure_ascii=False)
    assert "T-7741" not in request_text
    assert "Zoë" not in request_text
    assert {"user": None, "metadata": {}}.items() <= submit_task(api, user=None, metadata=None).json().items()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("user", user) for user in ("", ".", "..", "a\nb", "a\x00", "x" * 257, 7)),
        *(("metadata", metadata) for metadata in ([], "text", {"key": "x" * 16_000})),
    ],
)
def test_an_invalid_user_or_metadata_is_named_and_stores_nothing(api, name, value):
    response = submit_task(api, **{name: value})

    assert (response.status_code, list(response.json()["error"]["fields"]), Task.objects.count()) == (400, [name], 0)


@pytest.mark.parametrize("change", [{"user": "bob"}, {"user": None}, {"metadata": {"a": 2}}])
def test_an_idempotency_key_does_not_return_a_task_of_other_fields(api, change):
    body, headers = {"goal": "Go.", "user": "alice", "metadata": {"a": 1}}, {"Idempotency-Key": "same"}
    api.post("/api/v1/tasks", body, headers=headers)

    assert api.post("/api/v1/tasks", body | change, headers=headers).status_code == 409


def test_tasks_are_filtered_by_user(api, other_api):
    first, second = (submit_task(api, user="alice", conversation_id=name).json()["id"] for name in ("a", "b"))
    submit_task(api, user="bob"), submit_task(api), submit_task(other_api, user="alice")
    api.post(f"/api/v1/tasks/{first}/cancel")

    def list_ids(query):
        return [task["id"] for task in api.get(f"/api/v1/tasks?{query}").json()["results"]]

    assert list_ids("user=alice") == [second, first]
    assert list_ids("user=alice&status=cancelled") == list_ids("user=alice&conversation_id=a") == [first]
    assert list_ids("user=bob&conversation_id=a") == []


@pytest.mark.parametrize("fork", [False, True])
def test_a_sub_agent_inherits_the_user_and_writes_its_memories(api, team, fork):
    team.script_task("Lead", build_spawn_call("Remember", fork=fork, keep=True))
    team.script_task("Remember", CREATE_MEMORY)

    run_task(api, "Lead", user="alice", synthesize=False)

    assert list(Task.objects.values_list("user", flat=True)) == ["alice", "alice"]
    assert list(Memory.objects.values_list("user", "conversation_id")) == [("alice", "")]


@pytest.mark.parametrize(
    ("parent_user", "user", "expected_status"),
    [("alice", None, 202), ("alice", "alice", 202), ("alice", "bob", 400), (None, "bob", 400)],
)
def test_a_fork_cannot_change_the_user(api, parent_user, user, expected_status):
    response = submit_task(api, parent=submit_task(api, user=parent_user).json()["id"], fork=True, user=user)

    assert response.status_code == expected_status
    assert set(Task.objects.values_list("user", flat=True)) == {parent_user or ""}


@pytest.mark.parametrize(("owner", "user"), [("alice", "bob"), ("alice", "Alice"), ("alice", None), (None, "bob")])
def test_a_conversation_cannot_be_continued_as_someone_else(api, other_api, owner, user):
    submit_task(api, conversation_id="chat", user=owner)
    parent_id = submit_task(api, user=user).json()["id"]

    for fields in ({"user": user}, {"parent": parent_id}):
        response = submit_task(api, conversation_id="chat", **fields)
        assert (response.status_code, response.json()["error"]["code"]) == (409, "conversation_user_mismatch")
        assert "alice" not in response.json()["error"]["message"]
    assert submit_task(api, conversation_id="chat", user=owner).status_code == 202
    assert submit_task(other_api, conversation_id="chat", user=user).status_code == 202


def test_concurrent_first_submissions_give_a_conversation_one_user(run_in_background, tenant, agent):
    clients = {user: create_api_client(tenant) for user in ("alice", "bob", "carol", None)}
    barrier = threading.Barrier(len(clients))

    def start_conversations(user):
        for index in range(10):
            barrier.wait()
            submit_task(clients[user], user=user, conversation_id=f"chat-{index}")

    for future in [run_in_background(start_conversations, user) for user in clients]:
        future.result()

    assert sorted(Task.objects.values_list("conversation_id", flat=True)) == [f"chat-{index}" for index in range(10)]


@pytest.mark.parametrize(
    ("fields", "is_readable"),
    [
        ({"user": "alice"}, True),
        ({"user": "alice", "conversation_id": "second"}, True),
        ({"user": "bob"}, False),
        ({"conversation_id": "alice"}, False),
        ({}, False),
    ],
)
def test_only_its_user_recalls_finds_and_changes_a_memory(api, simulator, user_memory, fields, is_readable):
    # Fills the search indexes first.
    assert list_names(api, "query=address") == ["Delivery address"]
    assert is_recalled(api, simulator, user="alice")
    reads = [*SEARCHES, Call("memory_get", {"id": user_memory.pk})]

    assert is_recalled(api, simulator, **fields) is is_readable
    run_scripted_task(api, simulator, *reads, Call("memory_archive", {"id": user_memory.pk}), **fields)

    assert [ADDRESS in result for result in get_tool_results(simulator)[-5:-1]] == [is_readable] * 4
    assert Memory.objects.get().archived is is_readable


def test_a_user_reads_but_cannot_change_an_organisation_wide_memory(api, simulator):
    memory = api.post("/api/v1/memories", {"name": "Delivery address", "description": ADDRESS}).json()

    assert is_recalled(api, simulator, user="alice")
    run_scripted_task(api, simulator, Call("memory_update", {"id": memory["id"], "name": "Mine"}), user="alice")

    assert "shared by the whole organisation" in get_tool_results(simulator)[-1]


def test_the_api_lists_a_users_memories_under_the_keys_access(api, tenant, user_memory):
    [memory] = api.get("/api/v1/memories?user=alice").json()["results"]

    assert (memory["scope"], memory["user"], memory["conversation_id"]) == ("user", "alice", None)
    assert list_names(api, "scope=user") == list_names(api, "user=alice&query=address") == ["Delivery address"]
    for query in ("user=bob", "user=bob&query=address", "scope=organisation", "scope=conversation"):
        assert list_names(api, query) == []
    assert list_names(create_api_client(tenant, tool_policy={"deny": ["brand.*"]})) == []


def test_a_user_cannot_read_another_users_sub_agent(api, team):
    team.script_task("Lead", build_spawn_call("Find the secret", keep=True))
    run_task(api, "Lead", user="alice", conversation_id="a", synthesize=False)
    child_id = str(Task.objects.get(parent__isnull=False).pk)
    team.script_task("Pry", Call("agent_get", {"id": child_id}), build_spawn_call("Repeat it", follow_up=child_id))

    task = run_task(api, "Pry", user="bob", conversation_id="b", synthesize=False)

    assert task["result"].count("no sub-agent with that id") == 2


@pytest.mark.parametrize("user", ["alice@example.com", None])
def test_an_mcp_server_receives_the_user_in_meta(api, simulator, server, notes, user):
    run_scripted_task(api, simulator, Call("notes_add", {"text": "Hello"}), user=user)

    assert notes.call_metas[-1].get("kernova/user") == user


@pytest.mark.parametrize(
    ("user", "call", "skip", "expected_status"),
    [
        ("alice", Call("product_create", {"name": "Kettle"}), [], "waiting_approval"),
        ("alice", Call("segment_archive", {"id": 1}), [], "waiting_approval"),
        ("alice", Call("product_create", {"name": "Kettle"}), ["product.create"], "completed"),
        ("alice", Call("product_search"), [], "completed"),
        ("alice", CREATE_MEMORY, [], "completed"),
        (None, Call("product_create", {"name": "Kettle"}), [], "completed"),
    ],
)
def test_a_users_write_to_a_shared_record_needs_approval(api, agent, simulator, user, call, skip, expected_status):
    update_fields(agent, approval={"skip": skip})

    assert run_scripted_task(api, simulator, call, user=user)["status"] == expected_status


def test_a_sub_agent_needs_the_same_approval(api, team):
    team.script_task("Lead", build_spawn_call("Add it"))
    team.script_task("Add it", Call("product_create", {"name": "Kettle"}))

    run_task(api, "Lead", user="alice")

    assert OutboxEvent.objects.get(type="approval.needed").data["user"] == "alice"
    assert "changes data that all users share" in api.get("/api/v1/approvals").json()["results"][0]["rule"]
