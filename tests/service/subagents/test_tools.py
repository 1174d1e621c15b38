import threading
from decimal import Decimal

import pytest
from django.utils import timezone

from agents.execution.access import build_access_loader
from agents.execution.journal import TaskJournal
from agents.models import Agent, Product, Task
from runtime.security.redaction import Redactor
from runtime.simulator import Call, Fail
from runtime.tools.availability import parse_availability
from runtime.tools.base import Effect, Tool
from runtime.tools.executor import ToolExecutor
from runtime.tools.policy import ToolPolicy
from tests.service.engine import run_task, run_tasks
from tests.service.factories import AgentFactory, create_api_client
from tests.service.subagents.team import build_spawn_call, extract_task_ids, read_trajectory, run_next_task


def test_a_tenants_only_agent_is_offered_no_delegation_tools(api, simulator, tenant, other_tenant):
    AgentFactory(tenant=other_tenant)
    AgentFactory(tenant=tenant, deleted_at=timezone.now())
    conversations = []
    simulator.responder = lambda conversation: conversations.append(conversation) or "Done."
    run_task(api)
    assert "product_get" in conversations[0].tools
    assert not [name for name in conversations[0].tools if name.startswith("agent_")]


def test_the_agent_list_is_in_a_prefix_that_tasks_share(api, team):
    run_task(api, "one")
    run_task(api, "two")
    assert "researcher: Finds facts.\\nwriter: Writes copy." in str(team.conversations["one"].tools["agent_spawn"])
    assert {"agent_get", "agent_cancel", "product_get"} < team.conversations["one"].tools.keys()
    assert len(set(Task.objects.values_list("prefix", flat=True))) == 1


def test_a_tree_of_depth_three_finishes_on_one_thread_and_goes_no_deeper(api, team, simulator):
    team.script_task("root", build_spawn_call("one"))
    team.script_task("one", build_spawn_call("two", "writer"))
    team.script_task("two", build_spawn_call("three"))
    team.script_task("three", build_spawn_call("four", "writer"))
    root = run_task(api, "root", synthesize=False, priority="high")
    assert root["status"] == "completed"
    assert "at most 3 deep" in team.conversations["three"].results[0]
    tasks = list(Task.objects.order_by("created_at"))
    assert [(len(task.ancestors), task.status) for task in tasks] == [(depth, "completed") for depth in range(4)]
    assert len({(task.priority, task.queued_at) for task in tasks}) == 1
    assert Decimal(root["cost_usd"]) < Decimal(root["tree_cost_usd"]) == sum(task.cost_usd for task in tasks)
    assert Decimal(root["tree_cost_usd"]) == simulator.bill


def test_spawns_in_one_reply_run_concurrently_and_cost_the_parent_one_more_call(api, team, run_in_background):
    barrier = threading.Barrier(2, timeout=20)

    def wait_for_sibling(conversation):
        barrier.wait()
        return "Met."

    team.script_task("root", [build_spawn_call("a"), build_spawn_call("b", "writer")])
    team.script_task("a", wait_for_sibling)
    team.script_task("b", wait_for_sibling)
    root = api.post("/api/v1/tasks", {"goal": "root", "synthesize": False}).json()["id"]
    run_next_task()
    for worker in [run_in_background(run_tasks), run_in_background(run_tasks)]:
        worker.result()
    task = api.get(f"/api/v1/tasks/{root}").json()
    assert (task["status"], task["result"].count("Met."), task["usage"]["model_calls"]) == ("completed", 2, 2)
    types = [event["type"] for event in read_trajectory(api, root)]
    assert (types.count("child_spawned"), types.count("child_finished"), types.count("tool_call")) == (2, 2, 2)


def test_identical_spawns_are_each_run_once_and_those_past_the_limit_are_refused(api, team):
    team.script_task("root", [build_spawn_call("same")] * 9, build_spawn_call("same"))
    run_task(api, "root", synthesize=False)
    answered = ["Did same." in result for result in team.conversations["root"].results]
    assert answered == [True] * 5 + [False] * 4 + [True]
    assert "at most 5 live" in team.conversations["root"].results[5]
    assert Task.objects.filter(goal="same").count() == 6


def test_a_spawn_that_keeps_failing_is_stopped_as_a_repeat(api, team):
    team.script_task("root", *[build_spawn_call("a", "nobody")] * 20)
    assert run_task(api, "root", synthesize=False)["error"]["code"] == "repeated_calls"


def test_a_waiting_spawn_finds_its_child_after_the_agent_is_renamed(api, team):
    team.script_task("root", build_spawn_call("a"))
    api.post("/api/v1/tasks", {"goal": "root", "synthesize": False})
    run_next_task()
    Agent.objects.filter(name="researcher").update(name="analyst")
    run_tasks()
    assert "Did a." in Task.objects.get(goal="root").result


@pytest.mark.parametrize(
    ("call", "expected_error"),
    [
        (build_spawn_call("a", "nobody"), "Choose from: researcher, writer."),
        (build_spawn_call("a", "default"), "No other agent"),
        (build_spawn_call("a", "outsider"), "No other agent"),
        (build_spawn_call("a", "writer"), "paused"),
        (build_spawn_call(" "), "blank"),
        (build_spawn_call("a", timeout_seconds=0), "timeout_seconds"),
        (build_spawn_call("a", follow_up="7"), "no sub-agent with that id"),
        (Call("agent_get", {"id": "7"}), "no sub-agent with that id"),
        (Call("agent_cancel", {"id": "00000000-0000-0000-0000-000000000001"}), "no sub-agent with that id"),
    ],
)
def test_a_bad_call_tells_the_model_why_and_starts_nothing(api, team, tenant, other_tenant, call, expected_error):
    AgentFactory(tenant=other_tenant, name="outsider")
    Agent.objects.filter(name="writer").update(paused=True)
    Task.objects.create(
        id="00000000-0000-0000-0000-000000000001", tenant=tenant, agent=Agent.objects.get(name="writer")
    )
    team.script_task("root", call)
    assert expected_error in run_task(api, "root", synthesize=False)["result"]
    assert list(Task.objects.order_by("created_at").values_list("status", flat=True)) == ["queued", "completed"]


def test_a_parent_can_continue_cancel_one_child_and_wait_for_the_rest(api, team):
    team.script_task(
        "root",
        [build_spawn_call("a", wait=False), build_spawn_call("b", wait=False)],
        lambda conversation: Call("agent_cancel", {"id": extract_task_ids(conversation)[0]}),
        Call("agent_get", {"wait": True}),
    )
    run_task(api, "root", synthesize=False)
    assert dict(Task.objects.values_list("goal", "status")) == {"root": "completed", "a": "cancelled", "b": "completed"}
    assert "Did b." in team.conversations["root"].results[-1]
    assert "a" not in team.conversations


def test_a_kept_child_remembers_and_a_one_shot_child_takes_no_follow_up(api, team):
    team.script_task(
        "root",
        [build_spawn_call("first", keep=True), build_spawn_call("once")],
        lambda conversation: [
            build_spawn_call("second", follow_up=extract_task_ids(conversation)[0]),
            build_spawn_call("twice", follow_up=extract_task_ids(conversation)[1]),
        ],
    )
    run_task(api, "root", synthesize=False)
    assert "Did first." in team.conversations["second"].text
    assert "Did once." not in team.conversations["second"].text
    assert "was not kept" in team.conversations["root"].results[-1]


def test_a_later_task_of_the_conversation_follows_up_a_kept_child(api, team):
    team.script_task("monday", build_spawn_call("first", keep=True))
    run_task(api, "monday", synthesize=False, conversation_id="week")
    follow_up = build_spawn_call("second", follow_up=str(Task.objects.get(goal="first").pk))
    team.script_task("stranger", follow_up)
    team.script_task("tuesday", follow_up)
    assert "no sub-agent with that id" in run_task(api, "stranger", synthesize=False)["result"]
    run_task(api, "tuesday", synthesize=False, conversation_id="week")
    assert "Did first." in team.conversations["second"].text


def test_only_a_fork_sees_the_parents_history_and_not_its_pending_calls(api, team):
    Agent.objects.filter(name="writer").update(tool_policy={"allow": []})
    team.script_task(
        "root",
        Call("product_create", {"name": "Teapot"}),
        [build_spawn_call("forked", "writer", fork=True), build_spawn_call("alone")],
    )
    run_task(api, "root", synthesize=False)
    assert "Teapot" in team.conversations["forked"].turns[1].text + str(team.conversations["forked"].turns[1].calls)
    assert "agent_spawn" not in team.conversations["forked"].text
    assert len(team.conversations["alone"].turns) == 1


def test_a_failed_child_is_an_error_that_the_parent_reads(api, team):
    team.script_task("root", build_spawn_call("a"))
    team.script_task("a", *[Fail("content_filter")] * 5)
    assert run_task(api, "root", synthesize=False)["status"] == "completed"
    assert team.conversations["root"].results[0].startswith("Error")
    assert "provider_error" in team.conversations["root"].results[0]


@pytest.mark.parametrize("denied_by", ["agent", "key"])
def test_a_tool_denied_to_the_root_is_neither_offered_to_nor_run_by_descendants(tenant, agent, team, denied_by):
    policy = {"deny": ["product.*"]}
    client = create_api_client(tenant, tool_policy=policy if denied_by == "key" else {})
    Agent.objects.filter(pk=agent.pk).update(tool_policy=policy if denied_by == "agent" else {})
    create = {"name": "product.create", "arguments": {"name": "Teapot"}}
    team.script_task("root", build_spawn_call("child"))
    team.script_task("child", build_spawn_call("grandchild", "writer"))
    team.script_task("grandchild", [Call("product_create", create["arguments"]), Call("kernel.call_task_tool", create)])
    run_task(client, "root", synthesize=False)
    conversation = team.conversations["grandchild"]
    assert "brand_get" in conversation.tools
    assert "product_create" not in conversation.tools
    assert ["denies 'product.*'" in result for result in conversation.results] == [True, True]
    assert not Product.objects.exists()


def test_a_tool_that_is_unavailable_to_the_parent_is_unavailable_to_the_child(api, team, agent):
    Agent.objects.filter(name="researcher").update(config={"crm": "on"})
    team.script_task("root", build_spawn_call("child"))
    run_task(api, "root", synthesize=False)
    needs_crm = parse_availability({"kind": "config", "path": "crm"})
    tool = Tool("crm.find", "", {}, lambda *_: "", Effect.READ, availability=needs_crm)
    journal = TaskJournal(Task.objects.get(goal="child"), Redactor(), lambda: False)
    access = build_access_loader(journal.read_tool_rules, ToolPolicy(), ())
    assert not ToolExecutor([tool], access).get_permitted_tools()
    Agent.objects.filter(pk=agent.pk).update(config={"crm": "on"})
    assert ToolExecutor([tool], access).get_permitted_tools()


def test_children_spend_the_roots_budget(api, team, simulator):
    team.script_task("root", [build_spawn_call(goal) for goal in "abc"])
    for goal in "abc":
        team.script_task(goal, *[Call("product_search", {"query": f"{goal}{n} " * 200}) for n in range(40)])
    root = run_task(api, "root", synthesize=False, max_cost_cents=1)
    assert Task.objects.filter(parent=root["id"], error_code="budget_exceeded").count() == 3
    assert root["status"] in ("completed", "failed")
    assert Decimal(root["cost_usd"]) < Decimal(root["tree_cost_usd"]) == simulator.bill <= Decimal("0.01")
