"""A memory that a conversation writes stays in that conversation."""

import pytest

from agents.models import Memory
from runtime.simulator import Call
from tests.service.engine import run_task
from tests.service.factories import create_api_client
from tests.service.subagents.team import build_spawn_call, team  # noqa: F401
from tests.service.tools.helpers import get_tool_results, run_scripted_task, update_fields

ADDRESS = "12 Harbour Road"
QUESTION = "Which delivery address is on file?"
CREATE_MEMORY = Call("memory_create", {"name": "Delivery address", "description": ADDRESS})
SEARCHES = [Call("memory_search", {"query": query}) for query in ("address", "Delivery address", "")]


def is_recalled(client, simulator, **fields):
    """Run a task and check only its opening turn for `ADDRESS`, since the conversation's history also has it."""
    run_scripted_task(client, simulator, goal=QUESTION, **fields)
    return ADDRESS in simulator.requests[-1].conversation.last_user_text


def list_names(client, query=""):
    return sorted(memory["name"] for memory in client.get(f"/api/v1/memories?{query}").json()["results"])


@pytest.fixture
def private_memory(api, simulator):
    run_scripted_task(api, simulator, CREATE_MEMORY, conversation_id="alice")
    return Memory.objects.get()


def test_a_conversations_memory_is_recalled_only_there(api, simulator, private_memory):
    assert is_recalled(api, simulator, conversation_id="alice")
    assert not is_recalled(api, simulator, conversation_id="bob")
    assert not is_recalled(api, simulator)


@pytest.mark.parametrize("conversation_id", ["alice", "bob", None])
def test_only_its_conversation_finds_it_with_tools(api, simulator, private_memory, conversation_id):
    # Fills the search index of every scope first.
    assert list_names(api, "query=address") == ["Delivery address"]
    assert is_recalled(api, simulator, conversation_id="alice")

    run_scripted_task(
        api, simulator, *SEARCHES, Call("memory_get", {"id": private_memory.pk}), conversation_id=conversation_id
    )

    assert [ADDRESS in result for result in get_tool_results(simulator)[-4:]] == [conversation_id == "alice"] * 4


@pytest.mark.parametrize("action", ["update", "archive", "delete"])
@pytest.mark.parametrize(
    ("owner", "caller", "expected_error"),
    [
        ("alice", "alice", None),
        (None, None, None),
        ("alice", "bob", "No memory has id"),
        ("alice", None, "No memory has id"),
        (None, "alice", "shared by the whole organisation"),
    ],
)
def test_a_task_changes_only_memories_of_its_own_scope(api, agent, simulator, action, owner, caller, expected_error):
    update_fields(agent, approval={"skip": ["memory.delete"]})
    run_scripted_task(api, simulator, CREATE_MEMORY, conversation_id=owner)
    [before] = Memory.objects.values()
    arguments = {"id": before["id"]} | ({"description": "Changed"} if action == "update" else {})

    run_scripted_task(api, simulator, Call(f"memory_{action}", arguments), conversation_id=caller)

    assert (expected_error or f"{action}d") in get_tool_results(simulator)[-1]
    assert (list(Memory.objects.values()) == [before]) is bool(expected_error)


@pytest.mark.parametrize("author", ["api", "admin", "task"])
def test_other_memories_are_organisation_wide(api, admin_client, tenant, simulator, author):
    fields = {"name": "Delivery address", "description": ADDRESS}
    match author:
        case "api":
            api.post("/api/v1/memories", fields)
        case "admin":
            admin_client.post("/admin/agents/memory/add/", fields | {"tenant": tenant.pk})
        case "task":
            run_scripted_task(api, simulator, CREATE_MEMORY)

    assert is_recalled(api, simulator)
    assert is_recalled(api, simulator, conversation_id="bob")
    assert is_recalled(create_api_client(tenant, tool_policy={"deny": ["brand.*"]}), simulator, conversation_id="carol")


def test_other_conversations_do_not_displace_a_match(api, tenant, simulator, private_memory):
    Memory.objects.create(tenant=tenant, name="Warehouse", description="Our address is Dock 4, by the old canal.")
    Memory.objects.bulk_create(Memory(tenant=tenant, name="address", conversation_id=f"chat-{n}") for n in range(200))

    run_scripted_task(api, simulator, SEARCHES[0], conversation_id="alice")

    assert get_tool_results(simulator)[-1].count('"id"') == 2
    assert ADDRESS in get_tool_results(simulator)[-1]
    assert "Dock 4" in get_tool_results(simulator)[-1]


@pytest.mark.parametrize("options", [{}, {"fork": True}, {"keep": True}])
@pytest.mark.parametrize("conversation_id", ["alice", None])
def test_a_spawned_descendant_writes_in_its_roots_scope(api, team, options, conversation_id):  # noqa: F811
    team.script_task("Root", build_spawn_call("Child", **options))
    team.script_task("Child", build_spawn_call("Grandchild", agent="writer", **options))
    team.script_task("Grandchild", CREATE_MEMORY)

    run_task(api, "Root", conversation_id=conversation_id)

    assert [memory["conversation_id"] for memory in api.get("/api/v1/memories").json()["results"]] == [conversation_id]


def test_a_child_is_in_its_parents_scope_whatever_its_own_conversation(api, simulator, private_memory):
    alice_task, bob_task = (run_scripted_task(api, simulator, conversation_id=name)["id"] for name in ("alice", "bob"))
    standalone_task = run_scripted_task(api, simulator)["id"]

    assert is_recalled(api, simulator, parent=alice_task, conversation_id="side")
    assert not is_recalled(api, simulator, parent=bob_task, conversation_id="alice")
    assert is_recalled(api, simulator, parent=standalone_task, conversation_id="alice")


@pytest.mark.parametrize(
    ("layer", "rules"),
    [
        ("agent", {"tool_policy": {"deny": ["memory.*"]}}),
        ("agent", {"approval": {"require": ["memory.search"]}}),
        ("key", {"tool_policy": {"allow": ["memory.create"]}}),
        ("tenant", {"tool_policy": {"allow": []}}),
    ],
)
def test_a_task_that_may_not_search_memories_recalls_none(api, agent, tenant, simulator, layer, rules):
    Memory.objects.create(tenant=tenant, name="Delivery address", description=ADDRESS)
    update_fields({"agent": agent, "key": api.key, "tenant": tenant}[layer], **rules)

    assert not is_recalled(api, simulator)


def test_the_api_shows_and_filters_by_scope(api, private_memory):
    shared = api.post("/api/v1/memories", {"name": "Office address"}).json()
    private = api.get(f"/api/v1/memories/{private_memory.pk}").json()

    assert (shared["scope"], shared["conversation_id"]) == ("organisation", None)
    assert (private["scope"], private["conversation_id"]) == ("conversation", "alice")
    for search in ("", "query=address"):
        assert list_names(api, search) == ["Delivery address", "Office address"]
        assert list_names(api, f"{search}&scope=organisation") == ["Office address"]
        assert list_names(api, f"{search}&scope=conversation") == ["Delivery address"]
        assert list_names(api, f"{search}&conversation_id=alice") == ["Delivery address"]
        assert list_names(api, f"{search}&conversation_id=bob") == []
    assert api.patch(f"/api/v1/memories/{private_memory.pk}", {"conversation_id": None}).status_code == 400


def test_the_admin_shows_and_filters_by_scope_and_an_edit_keeps_it(admin_client, tenant, private_memory):
    Memory.objects.create(tenant=tenant, name="Office address")

    def list_admin_names(query):
        return [memory.name for memory in admin_client.get(f"/admin/agents/memory/?{query}").context["cl"].result_list]

    assert "alice" in admin_client.get("/admin/agents/memory/").text
    assert list_admin_names("scope=organisation") == ["Office address"]
    assert list_admin_names("scope=conversation") == list_admin_names("q=alice") == ["Delivery address"]
    admin_client.post(f"/admin/agents/memory/{private_memory.pk}/change/", {"name": "Home", "conversation_id": ""})
    assert Memory.objects.get(name="Home").conversation_id == "alice"


def test_a_key_with_a_tool_policy_cannot_access_memories_of_another_policys_conversation(
    tenant, simulator, private_memory
):
    restricted_api = create_api_client(tenant, tool_policy={"allow": ["memory.*"]})
    run_scripted_task(
        restricted_api, simulator, Call("memory_create", {"name": "Own address"}), conversation_id="carol"
    )
    Memory.objects.create(tenant=tenant, name="Office address")

    for query in ("", "query=address"):
        assert list_names(restricted_api, query) == ["Office address", "Own address"]
        assert list_names(restricted_api, f"{query}&conversation_id=alice") == []
    for method in ("get", "patch", "delete"):
        assert getattr(restricted_api, method)(f"/api/v1/memories/{private_memory.pk}").status_code == 404


def test_a_restricted_task_recalls_nothing_that_another_policy_added_to_its_conversation(api, tenant, simulator):
    restricted_api = create_api_client(tenant, tool_policy={"allow": ["memory.*"]})
    own_task = run_scripted_task(restricted_api, simulator, conversation_id="carol")
    run_scripted_task(api, simulator, CREATE_MEMORY, conversation_id="carol")

    assert not is_recalled(restricted_api, simulator, parent=own_task["id"])
