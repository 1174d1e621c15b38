import threading
import uuid
from datetime import timedelta
from decimal import Decimal

import pytest
import yaml
from django.utils import timezone

from agents.execution.recovery import MAX_LOST_LEASES, run_recovery
from agents.execution.runner import run_claimed_task
from agents.lifecycle.approvals import decide_approval
from agents.models import Agent, Approval, Product, Task
from agents.models.approvals import ApprovalStatus
from kernova_site.wiring import SERVICES, recover_tasks_and_reservations
from runtime.simulator import Call, Fail, Hang, Say
from tests.service.engine import MANAGE_PY_PATH, claim_next_task, run_task, run_tasks
from tests.service.factories import ACTOR, ProductFactory, create_api_client
from tests.service.subagents.team import advance_time, build_spawn_call, run_next_task
from tests.service.tools.helpers import run_before_lease_release
from tests.waiting import wait_until


def post_task(api, goal="work", **fields):
    return api.post("/api/v1/tasks", {"goal": goal, "synthesize": False, **fields})


def create_task(api, goal="work", **fields):
    return post_task(api, goal, **fields).json()["id"]


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def get_statuses_by_goal():
    return dict(Task.objects.values_list("goal", "status"))


def test_a_client_adds_children_before_the_parent_has_started_and_lists_them(api, other_api, team):
    root = create_task(api, "root", priority="low")
    create_task(api, "later", priority="low")
    children = [
        create_task(api, "plain", parent=root, priority="critical"),
        create_task(api, "forked", parent=root, fork=True),
    ]
    run_tasks()
    assert [goal for goal in team.conversations if goal in ("root", "later")] == ["root", "later"]
    assert (next(iter(team.conversations)), list(team.conversations)[-1]) == ("root", "later")
    assert ("Did root." in team.conversations["forked"].text, "Did root." in team.conversations["plain"].text) == (
        True,
        False,
    )
    first = api.get(f"/api/v1/tasks/{root}/children?limit=1").json()
    listed = first["results"] + api.get(first["next"]).json()["results"]
    assert [(child["id"], child["parent"], child["status"]) for child in listed] == [
        (pk, root, "completed") for pk in children
    ]
    assert other_api.get(f"/api/v1/tasks/{root}/children").status_code == 404


def test_a_bad_parent_is_refused_by_name(api, other_api):
    root = create_task(api, conversation_id="chat")
    for fields, field in [
        ({"parent": create_task(other_api)}, "parent"),
        ({"parent": str(uuid.uuid4())}, "parent"),
        ({"parent": 7}, "parent"),
        ({"fork": True}, "fork"),
        ({"parent": root, "conversation_id": "chat"}, "conversation_id"),
    ]:
        assert list(post_task(api, **fields).json()["error"]["fields"]) == [field]
    assert Task.objects.count() == 2


def test_depth_is_limited(api):
    parent = create_task(api)
    for _ in range(3):
        parent = create_task(api, parent=parent)
    assert get_status_and_code(post_task(api, parent=parent)) == (409, "depth_limit")


def test_the_catalogue_limits_a_roots_descendants_also_those_that_ended(api, settings, tmp_path):
    catalogue = yaml.safe_load((MANAGE_PY_PATH.parent / "config/models.yaml").read_text())
    catalogue["runtime"]["max_descendants"] = 2
    (tmp_path / "models.yaml").write_text(yaml.safe_dump(catalogue))
    settings.KERNOVA_MODELS_FILE = str(tmp_path / "models.yaml")
    root = create_task(api)
    grandchild = create_task(api, parent=create_task(api, parent=root))
    api.post(f"/api/v1/tasks/{grandchild}/cancel")
    assert get_status_and_code(post_task(api, parent=root)) == (409, "descendants_limit")


def test_five_of_twelve_concurrent_spawns_are_accepted(api, tenant, run_in_background):
    root, barrier = create_task(api), threading.Barrier(12)

    def add_child(client):
        barrier.wait()
        return post_task(client, parent=root).status_code

    futures = [run_in_background(add_child, client) for client in [create_api_client(tenant) for _ in range(12)]]
    assert sorted(future.result() for future in futures) == [202] * 5 + [409] * 7
    api.post(f"/api/v1/tasks/{Task.objects.filter(parent=root).first().pk}/cancel")
    assert post_task(api, parent=root).status_code == 202


def test_an_idempotent_retry_returns_its_child_at_the_children_limit(api):
    root = create_task(api)

    def add_child(key, parent=root):
        return api.post("/api/v1/tasks", {"goal": "a", "parent": parent}, headers={"Idempotency-Key": key})

    children = [add_child(str(n)).json()["id"] for n in range(5)]
    assert add_child("4").json()["id"] == children[4]
    assert get_status_and_code(add_child("4", children[0])) == (409, "idempotency_conflict")


def test_cancelling_an_unstarted_parent_cancels_its_children_and_rejects_new_ones(api):
    root = create_task(api, "root")
    create_task(api, "child", parent=root)
    api.post(f"/api/v1/tasks/{root}/cancel")
    assert get_statuses_by_goal() == {"root": "cancelled", "child": "cancelled"}
    assert get_status_and_code(post_task(api, parent=root)) == (409, "parent_ended")


def test_cancelling_a_completed_task_stops_the_children_it_left_running(api, team):
    root = run_task(api, "root")["id"]
    create_task(api, "child", parent=root)
    assert api.post(f"/api/v1/tasks/{root}/cancel").status_code == 200
    assert get_statuses_by_goal() == {"root": "completed", "child": "cancelled"}
    assert get_status_and_code(api.post(f"/api/v1/tasks/{root}/cancel")) == (409, "task_ended")


def test_cancel_reaches_a_running_grandchild_and_its_late_reply_does_nothing(api, team, run_in_background):
    gate = threading.Event()
    team.script_task("root", build_spawn_call("child"))
    team.script_task("child", build_spawn_call("grandchild", "writer"))
    team.script_task("grandchild", Say("", [Call("product_create", {"name": "Teapot"})], gate=gate))
    root = create_task(api, "root")
    worker = run_in_background(run_tasks)
    wait_until(lambda: "grandchild" in team.conversations)
    api.post(f"/api/v1/tasks/{root}/cancel")
    gate.set()
    worker.result()
    assert set(get_statuses_by_goal().values()) == {"cancelled"}
    assert not Product.objects.exists()
    assert Task.objects.get(pk=root).tree_cost_usd == sum(Task.objects.values_list("cost_usd", flat=True))


def test_a_childs_late_reply_is_not_charged_to_its_parent_a_second_time(api, team, run_in_background):
    def expire_child_lease():
        Task.objects.filter(goal="child").update(lease_expires_at=timezone.now() - timedelta(seconds=1))
        recover_tasks_and_reservations()

    team.script_task("root", build_spawn_call("child"))
    team.script_task("child", lambda _: run_in_background(expire_child_lease).result() or "Too late.")
    assert "Did child." in run_task(api, "root", synthesize=False)["result"]
    root, child = Task.objects.get(goal="root"), Task.objects.get(goal="child")
    assert (root.tree_cost_usd, root.tree_reserved_usd) == (root.cost_usd + child.cost_usd, 0)


def test_cancelling_a_child_wakes_the_parent_that_waits_for_it(api, team):
    team.script_task("root", build_spawn_call("child"))
    create_task(api, "root")
    run_next_task()
    api.post(f"/api/v1/tasks/{Task.objects.get(goal='child').pk}/cancel")
    run_tasks()
    assert get_statuses_by_goal() == {"root": "completed", "child": "cancelled"}
    assert "Cancelled by" in team.conversations["root"].results[0]


def test_a_child_that_ends_before_its_parent_has_paused_still_wakes_it(api, team, monkeypatch):
    team.script_task("root", [build_spawn_call("quick"), build_spawn_call("slow")])
    create_task(api, "root")
    run_before_lease_release(monkeypatch, lambda: api.post(f"/api/v1/tasks/{Task.objects.get(goal='quick').pk}/cancel"))
    run_next_task()
    assert get_statuses_by_goal() == {"root": "queued", "quick": "cancelled", "slow": "queued"}


def test_a_task_that_is_cancelled_as_it_resumes_pays_for_no_further_call(api, team, simulator):
    team.script_task("root", Fail("overloaded"), Fail("rate_limit"))
    root = create_task(api, "root")
    run_next_task()
    Task.objects.update(run_after=timezone.now())
    resumed, request_count = claim_next_task(), len(simulator.requests)
    api.post(f"/api/v1/tasks/{root}/cancel")
    run_claimed_task(resumed, SERVICES)
    assert (get_statuses_by_goal(), len(simulator.requests)) == ({"root": "cancelled"}, request_count)


def test_a_grandchild_stops_at_the_budget_of_the_task_between_it_and_the_root(api, team):
    team.script_task("grandchild", *[Call("product_search", {"query": f"kettle{n} " * 200}) for n in range(40)])
    middle = create_task(api, "middle", parent=create_task(api, "root"), max_cost_cents=1)
    create_task(api, "grandchild", parent=middle)
    run_tasks()
    assert Task.objects.get(goal="grandchild").error_code == "budget_exceeded"
    assert Task.objects.get(pk=middle).tree_cost_usd <= Decimal("0.01")


def test_cancelling_a_child_does_not_affect_its_siblings_or_parent(api):
    root = create_task(api, "root")
    child = create_task(api, "child", parent=root)
    create_task(api, "grandchild", parent=child)
    create_task(api, "sibling", parent=root)
    api.post(f"/api/v1/tasks/{child}/cancel")
    assert get_statuses_by_goal() == {
        "root": "queued",
        "child": "cancelled",
        "grandchild": "cancelled",
        "sibling": "queued",
    }


def test_a_child_whose_workers_keep_dying_is_a_failure_that_the_parent_sees(api, team):
    team.script_task("root", build_spawn_call("child"))
    create_task(api, "root")
    run_next_task()
    for _ in range(MAX_LOST_LEASES):
        Task.objects.filter(goal="child").update(run_after=timezone.now())
        Task.objects.filter(pk=claim_next_task().pk).update(lease_expires_at=timezone.now() - timedelta(seconds=1))
        run_recovery()
    run_tasks()
    assert "worker_lost" in Task.objects.get(goal="root").result


@pytest.mark.parametrize("claimed", [False, True], ids=["queued", "stuck"])
def test_a_timeout_fails_a_queued_or_stalled_child(api, team, claimed):
    team.script_task("root", build_spawn_call("child", timeout_seconds=60))
    create_task(api, "root")
    run_next_task()
    if claimed:
        claim_next_task()
    advance_time(50)
    run_recovery()
    assert get_statuses_by_goal()["root"] == "waiting_children"
    advance_time(20)
    run_recovery()
    run_tasks()
    assert "deadline_exceeded" in Task.objects.get(goal="root").result
    assert "child" not in team.conversations


def test_a_timeout_aborts_a_childs_model_call(api, team):
    team.script_task("root", build_spawn_call("child", timeout_seconds=1))
    team.script_task("child", Hang(600))
    assert "deadline_exceeded" in run_task(api, "root", synthesize=False)["result"]


def test_a_parents_timeout_cancels_its_children(api, team):
    team.script_task("root", build_spawn_call("child"))
    create_task(api, "root", timeout_seconds=60)
    run_next_task()
    advance_time(70)
    run_recovery()
    assert get_statuses_by_goal() == {"root": "failed", "child": "cancelled"}


def test_ancestor_deadlines_pause_while_a_descendant_waits_for_approval(api, web_client, team, tenant):
    team.script_task("root", [build_spawn_call("child", timeout_seconds=60), build_spawn_call("sibling")])
    team.script_task("child", build_spawn_call("grandchild", "writer", timeout_seconds=60))
    team.script_task("grandchild", Call("product_delete", {"id": ProductFactory(tenant=tenant).pk}))
    root = create_task(api, "root", timeout_seconds=60)
    run_tasks()
    assert web_client.get(f"/api/v1/tasks/{root}?wait=300").json()["status"] == "waiting_children"
    advance_time(3_600)
    run_recovery()
    decide_approval(ACTOR, Approval.objects.get(), ApprovalStatus.APPROVED)
    run_recovery()
    run_tasks()
    assert set(get_statuses_by_goal().values()) == {"completed"}
    assert not Product.objects.exists()


def test_ancestor_deadlines_resume_after_the_approval_is_decided(api, team, tenant):
    team.script_task("root", build_spawn_call("child"))
    team.script_task(
        "child",
        Call("product_delete", {"id": ProductFactory(tenant=tenant).pk}),
        build_spawn_call("grandchild", "writer"),
    )
    create_task(api, "root", timeout_seconds=60)
    run_tasks()
    advance_time(3_600)
    decide_approval(ACTOR, Approval.objects.get(), ApprovalStatus.DENIED)
    run_next_task()
    advance_time(50)
    run_recovery()
    assert get_statuses_by_goal()["root"] == "waiting_children"
    advance_time(20)
    run_recovery()
    assert get_statuses_by_goal() == {"root": "failed", "child": "cancelled", "grandchild": "cancelled"}


def test_a_child_needs_the_approvals_that_its_parent_needs(api, team, agent):
    Agent.objects.filter(pk=agent.pk).update(approval={"require": ["product.create"]})
    team.script_task("root", build_spawn_call("child"))
    team.script_task("child", Call("product_create", {"name": "Teapot"}))
    run_task(api, "root", synthesize=False)
    assert get_statuses_by_goal() == {"root": "waiting_children", "child": "waiting_approval"}


def test_the_parents_deadline_pauses_while_a_child_is_paused(api, team, run_in_background):
    gate = threading.Event()
    team.script_task("root", build_spawn_call("child"))
    team.script_task("child", Say("", [Call("product_search", {"query": "teapot"})], gate=gate))
    create_task(api, "root", timeout_seconds=60)
    worker = run_in_background(run_tasks)
    wait_until(lambda: "child" in team.conversations)
    Agent.objects.filter(name="researcher").update(paused=True)
    gate.set()
    worker.result()
    advance_time(3_600)
    run_recovery()
    Agent.objects.update(paused=False)
    run_tasks()
    assert set(get_statuses_by_goal().values()) == {"completed"}


def test_the_parents_deadline_pauses_while_a_child_is_paused_before_its_first_run(api, team):
    team.script_task("root", build_spawn_call("child"))
    create_task(api, "root", timeout_seconds=60)
    run_next_task()
    Agent.objects.filter(name="researcher").update(paused=True)
    run_recovery()
    advance_time(3_600)
    run_recovery()
    Agent.objects.update(paused=False)
    run_tasks()
    assert get_statuses_by_goal() == {"root": "completed", "child": "completed"}


def test_many_workers_finish_one_tree_while_another_is_cancelled(api, team, simulator, run_in_background):
    for root in "ab":
        team.script_task(root, [build_spawn_call(f"{root}{n}") for n in range(3)])
        for n in range(3):
            team.script_task(f"{root}{n}", [build_spawn_call(f"{root}{n}{m}", "writer") for m in range(2)])
    gate = threading.Event()
    team.script_task("b00", Say("Late.", gate=gate))
    finished, cancelled = create_task(api, "a"), create_task(api, "b")

    def run_until_finished():
        wait_until(
            lambda: run_tasks() or set(get_statuses_by_goal().values()) <= {"completed", "cancelled"},
            timeout_seconds=120,
        )

    workers = [run_in_background(run_until_finished) for _ in range(4)]
    wait_until(lambda: "b00" in team.conversations, timeout_seconds=120)
    assert api.post(f"/api/v1/tasks/{cancelled}/cancel").json()["status"] == "cancelled"
    gate.set()
    for worker in workers:
        worker.result()
    assert list(Task.objects.filter(root=finished).values_list("status", flat=True)) == ["completed"] * 9
    assert get_statuses_by_goal()["b00"] == "cancelled"
    assert sum(Task.objects.filter(parent=None).values_list("tree_cost_usd", flat=True)) == simulator.bill
