"""`POST /api/v1/tasks/{id}/retry`. `tests/runtime/agent/test_retry.py` covers the limits of the loop."""

import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db.models import F
from django.utils import timezone
from playwright.sync_api import expect

from agents.execution import snapshot
from agents.execution.journal import TaskJournal
from agents.execution.recovery import run_recovery
from agents.execution.restores import detect_restore
from agents.models import Agent, DatabaseIdentity, Product, Step, Task
from kernova_site.operations.retention import prune_expired_rows
from routing.policies import save_policy
from runtime.agent.journal import ToolCallCompleted
from runtime.simulator import Call, Fail
from tenants.models import AuditEntry, Tenant
from tests.pdfs import build_data_url, build_pdf
from tests.runtime.model_calls import generate_prose
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, AgentFactory, create_api_client
from tests.service.subagents.team import advance_time, build_spawn_call, run_next_task, team  # noqa: F401
from tests.service.tools.conftest import clean_process_state, notes, notes_server, server  # noqa: F401
from tests.service.tools.helpers import get_tool_results, list_pending_approvals, run_scripted_task, update_fields

IMAGE = "data:image/png;base64,AAAA"
FILE = {"name": "terms.pdf", "data": build_data_url(build_pdf("The terms of sale."))}
FILE_BASE64 = FILE["data"].partition(",")[2].encode()
REFUND_TOOL = {"name": "refund", "description": "Refunds.", "parameters": {"type": "object"}, "effect": "write"}


def create_product_call(name):
    return Call("product_create", {"name": name})


def post_retry(client, task, **body):
    return client.post(f"/api/v1/tasks/{task['id']}/retry", body)


def run_retry(client, task, **body):
    response = post_retry(client, task, **body)
    assert response.status_code == 202, response.json()
    run_tasks()
    return client.get(f"/api/v1/tasks/{response.json()['id']}").json()


def get_error(response):
    return response.status_code, response.json()["error"]["code"]


def list_product_names():
    return list(Product.objects.order_by("pk").values_list("name", flat=True))


@pytest.fixture
def fail_task(simulator, agent):
    """A function that runs a task which creates the product "First" and then reaches the round limit."""

    def run_failing_task(client, **fields):
        update_fields(agent, approval={"skip": ["product.create"]})
        save_policy(ACTOR, agent, {"max_rounds": 1})
        simulator.script(create_product_call("First"))
        task = run_task(client, synthesize=False, **fields)
        assert task["error"]["code"] == "round_limit"
        save_policy(ACTOR, agent, {})
        return task

    return run_failing_task


@pytest.fixture
def fail_next_result(monkeypatch):
    """A function that makes the worker fail with `internal_error` instead of journalling the next tool result."""
    append = TaskJournal.append

    def append_or_fail(journal, *entries):
        if any(isinstance(entry, ToolCallCompleted) for entry in entries):
            monkeypatch.setattr(TaskJournal, "append", append)
            raise RuntimeError
        append(journal, *entries)

    return lambda: monkeypatch.setattr(TaskJournal, "append", append_or_fail)


def test_a_retry_is_a_new_task_with_the_same_inputs_that_extends_the_last_request(api, simulator, fail_task):
    run_scripted_task(api, simulator, goal="An earlier turn.", user="alice", conversation_id="chat")
    fields = {"user": "alice", "metadata": {"ticket": 7}, "conversation_id": "chat", "priority": "high"}
    failed = fail_task(api, images=[IMAGE], files=[FILE], output_schema={"type": "integer"}, **fields)
    last_turns = simulator.requests[-1].conversation.turns
    simulator.script(create_product_call("Second"), "2")

    retry = run_retry(api, failed)

    assert (fields | {"status": "completed", "output": 2, "retry_of": failed["id"]}).items() <= retry.items()
    assert list_product_names() == ["First", "Second"]
    assert simulator.requests[-1].conversation.turns[: len(last_turns)] == last_turns
    assert FILE_BASE64 in simulator.requests[-1].raw
    assert api.get(f"/api/v1/tasks/{failed['id']}").json() == failed
    assert retry["usage"]["model_calls"] == 2
    next_turn = run_scripted_task(api, simulator, user="alice", conversation_id="chat")
    assert all(name in simulator.requests[-1].raw for name in (b"An earlier turn.", b"First", b"Second"))
    turns = api.get("/api/v1/conversations/chat/transcript").json()["results"]
    assert [turn["id"] for turn in turns[1:]] == [retry["id"], next_turn["id"]]


def test_a_sub_agent_whose_conversation_has_moved_on_stays_cancelled(api, simulator, fail_task):
    failed = fail_task(api)
    Task.objects.update(status="completed")
    for name in ("continued", "idle"):
        api.post("/api/v1/tasks", {"goal": name, "parent": failed["id"], "conversation_id": name})
    Task.objects.filter(parent=None).update(status="failed")
    Task.objects.exclude(parent=None).update(status="cancelled", error_code="parent_ended")
    simulator.responder = lambda _: "Done."
    run_task(api, conversation_id="continued")

    retry = run_retry(api, failed)

    assert list(Task.objects.filter(parent=retry["id"]).values_list("goal", "status")) == [("idle", "completed")]


def test_a_sub_agent_whose_agent_is_deleted_stays_cancelled(api, tenant, simulator, fail_task):
    failed, child_agent = fail_task(api), AgentFactory(tenant=tenant)
    Task.objects.update(status="completed")
    api.post("/api/v1/tasks", {"goal": "Go.", "parent": failed["id"], "agent": str(child_agent.pk)})
    Task.objects.filter(parent=None).update(status="failed")
    Task.objects.exclude(parent=None).update(status="cancelled", error_code="parent_ended")
    api.delete(f"/api/v1/agents/{child_agent.pk}")
    simulator.responder = lambda _: "Done."

    assert run_retry(api, failed)["status"] == "completed"
    assert list(Task.objects.filter(agent=child_agent).values_list("status", flat=True)) == ["cancelled"]


def test_each_retry_has_a_whole_budget_which_the_request_may_change(api, agent, simulator):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5"}})
    simulator.script(create_product_call("First"), generate_prose("mugs", 2_000), "Done.")
    failed = run_task(api, max_cost_cents=2, synthesize=False)

    same_budget = run_retry(api, failed)
    larger_budget = run_retry(api, same_budget, max_cost_cents=30)

    assert [task["error"]["code"] for task in (failed, same_budget)] == ["budget_exceeded"] * 2
    # What was left of the first budget could not pay for this call.
    assert 0 < Decimal(same_budget["cost_usd"]) <= Decimal("0.02")
    assert (larger_budget["result"], Decimal(larger_budget["budget_usd"])) == ("Done.", Decimal("0.3"))
    assert list_product_names() == ["First"]


def test_a_retry_follows_the_current_routing_policy(api, agent, simulator):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5", "use_tier_fallbacks": False}})
    simulator.script(create_product_call("First"), Fail("content_filter"), "Done.")
    failed = run_task(api, synthesize=False)
    save_policy(ACTOR, agent, {"loop": {"model": "claude-haiku-5-5"}})

    assert (failed["error"]["code"], run_retry(api, failed)["result"]) == ("provider_error", "Done.")
    assert simulator.requests[-1].model.startswith("claude-haiku-5-5")


def test_a_task_without_a_provider_succeeds_once_there_is_one(api, simulator, use_providers):
    use_providers()
    failed = run_task(api)
    use_providers("anthropic")
    simulator.script("Done.")

    assert (failed["error"]["code"], run_retry(api, failed)["result"]) == ("no_provider", "Done.")


def test_a_task_that_failed_before_it_started_starts_with_its_inputs(api, simulator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "create_snapshot", lambda *_: 1 / 0)
        failed = run_task(api, images=[IMAGE], files=[FILE])
    simulator.script("Done.")

    assert (failed["error"]["code"], run_retry(api, failed)["result"]) == ("internal_error", "Done.")
    assert all(content in simulator.requests[0].raw for content in (b"AAAA", FILE_BASE64))


def test_a_write_with_an_unknown_outcome_needs_a_new_approval(api, agent, simulator, server, notes, fail_next_result):  # noqa: F811
    update_fields(agent, approval={"require": ["notes_add"]})
    failed = run_scripted_task(api, simulator, Call("notes_add", {"text": "Paid."}))
    api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve")
    fail_next_result()
    run_tasks()
    update_fields(agent, approval={})

    retry = run_retry(api, failed)

    [approval] = list_pending_approvals(api)
    assert (approval["task"], approval["in_doubt"], notes.notes) == (retry["id"], True, ["Paid."])
    api.post(f"/api/v1/approvals/{approval['id']}/deny")
    run_tasks()
    assert (Task.objects.get(pk=retry["id"]).result, notes.notes) == ("Done.", ["Paid."])


def test_a_write_needs_approval_if_the_original_task_predates_a_restore(api, simulator, server, notes, use_providers):  # noqa: F811
    use_providers()
    failed = run_task(api)
    use_providers("anthropic")
    DatabaseIdentity.objects.update_or_create(pk=1, defaults={"fingerprint": "another database"})
    detect_restore()
    simulator.script(Call("notes_add", {"text": "Paid."}))

    assert (run_retry(api, failed)["status"], notes.notes) == ("waiting_approval", [])


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_client_write_is_not_announced_again(api, simulator, fail_next_result, is_answered):
    failed = run_scripted_task(api, simulator, Call("refund"), tools=[REFUND_TOOL])
    if is_answered:
        result = {"id": failed["pending_tool_calls"][0]["id"], "content": "Refunded."}
        api.post(f"/api/v1/tasks/{failed['id']}/tool-results", {"results": [result]})
        fail_next_result()
        run_tasks()
    else:
        Task.objects.update(status="failed", error_code="worker_lost")

    assert run_retry(api, failed)["result"] == "Done."
    assert ("Refunded." if is_answered else "may or may not have happened") in get_tool_results(simulator)[0]


def test_finished_sub_agents_are_kept_and_cancelled_ones_continue(api, team):  # noqa: F811
    team.script_task("Lead", [build_spawn_call("Quick"), build_spawn_call("Slow")])
    team.script_task("Quick", create_product_call("Quick"))
    team.script_task("Slow", create_product_call("Slow"), build_spawn_call("Nested", "writer", fork=True))
    team.script_task("Nested", create_product_call("Nested"))
    failed = api.post("/api/v1/tasks", {"goal": "Lead", "synthesize": False, "timeout_seconds": 60}).json()
    while not Task.objects.filter(goal="Nested").exists():
        run_next_task()
    Task.objects.filter(goal="Nested").update(run_after=timezone.now() + timedelta(1))
    run_tasks()
    team.script_task("Lead", Call("agent_get", {"id": str(Task.objects.get(goal="Slow").pk)}), Call("agent_get"))
    advance_time(61)
    run_recovery()
    assert Task.objects.get(pk=failed["id"]).error_code == "deadline_exceeded"

    retry = run_retry(api, failed)

    assert (retry["status"], sorted(list_product_names())) == ("completed", ["Nested", "Quick", "Slow"])
    assert sorted(Task.objects.filter(root=retry["id"]).values_list("goal", "status")) == [
        ("Nested", "completed"),
        ("Slow", "completed"),
    ]
    results = team.conversations["Lead"].results
    assert [result.count('"agent":"researcher","status":"completed"') for result in results] == [1, 1, 1, 2]
    assert "cancelled" not in "".join(results)
    assert Decimal(retry["tree_cost_usd"]) > Decimal(retry["cost_usd"])


def limit_to_one_round(*agents):
    for agent in agents:
        save_policy(ACTOR, agent, {"max_rounds": 1})


@pytest.mark.parametrize("has_nested_writer", [False, True])
@pytest.mark.parametrize("is_delegated_again", [False, True])
def test_a_write_of_a_failed_sub_agent_needs_approval(api, agent, team, has_nested_writer, is_delegated_again):  # noqa: F811
    write = create_product_call("Mug")
    limit_to_one_round(agent, Agent.objects.get(name="researcher"))
    team.script_task("Lead", build_spawn_call("Failing"), Call("segment_search"))
    team.script_task("Failing", build_spawn_call("Nested", "writer") if has_nested_writer else write)
    team.script_task("Nested", write)
    failed = run_task(api, goal="Lead", synthesize=False)
    assert (Task.objects.get(goal="Failing").status, list_product_names()) == ("failed", ["Mug"])
    failed_again = run_retry(api, failed)
    save_policy(ACTOR, agent, {})
    other_write = Call("segment_create", {"name": "Buyers"})
    team.script_task("Lead", other_write, build_spawn_call("Again", "writer") if is_delegated_again else write)
    team.script_task("Again", write)

    retry = run_retry(api, failed_again)

    [approval] = list_pending_approvals(api)
    writer_id = Task.objects.get(goal="Nested" if has_nested_writer else "Failing").pk
    assert (approval["tool"], approval["in_doubt"], list_product_names()) == ("product.create", True, ["Mug"])
    assert str(writer_id) in approval["rule"]
    api.post(f"/api/v1/approvals/{approval['id']}/deny")
    run_tasks()
    assert (Task.objects.get(pk=retry["id"]).status, list_product_names()) == ("completed", ["Mug"])
    assert str(writer_id) in team.conversations["Again" if is_delegated_again else "Lead"].results[-1]


def test_every_write_needs_approval_if_a_failed_sub_agents_journal_is_pruned(api, agent, team):  # noqa: F811
    limit_to_one_round(agent, Agent.objects.get(name="researcher"))
    team.script_task("Lead", build_spawn_call("Failing"), create_product_call("Mug"))
    team.script_task("Failing", Call("segment_search"))
    failed = run_task(api, goal="Lead", synthesize=False)
    Step.objects.filter(task__goal="Failing").delete()

    assert (run_retry(api, failed)["status"], list_product_names()) == ("waiting_approval", [])


def test_concurrent_requests_get_one_retry(run_in_background, api, tenant, simulator, fail_task):
    failed, barrier = fail_task(api), threading.Barrier(6)

    def post_together(client):
        barrier.wait()
        return post_retry(client, failed).json()["id"]

    clients = [create_api_client(tenant) for _ in range(6)]
    retry_ids = {future.result() for future in [run_in_background(post_together, client) for client in clients]}
    simulator.script(create_product_call("Second"), "Done.")
    run_tasks()

    assert retry_ids == {post_retry(api, failed).json()["id"]}
    assert list_product_names() == ["First", "Second"]
    assert get_error(post_retry(api, failed, max_cost_cents=9)) == (409, "already_retried")


def test_a_retry_keeps_the_tool_policy_of_the_original_key(api, tenant, simulator, fail_task):
    restricted, other = (create_api_client(tenant, tool_policy={"deny": [name]}) for name in ("brand.*", "segment.*"))
    failed = fail_task(restricted)
    simulator.script(Call("brand_search"), "Done.")

    assert post_retry(other, failed).status_code == 404
    assert post_retry(create_api_client(tenant, scopes=["manage"]), failed).status_code == 403
    retry = run_retry(api, failed)

    assert "The key policy denies" in get_tool_results(simulator)[-1]
    assert restricted.get(f"/api/v1/tasks/{retry['id']}").status_code == 200


def test_a_conversation_that_has_moved_on_is_not_retried(api, fail_task):
    failed = fail_task(api, conversation_id="chat")
    later_turn = api.post("/api/v1/tasks", {"goal": "Go on.", "conversation_id": "chat"}).json()

    assert get_error(post_retry(api, failed)) == (409, "conversation_continued")
    api.post(f"/api/v1/tasks/{later_turn['id']}/cancel")
    assert post_retry(api, failed).status_code == 202


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        (lambda api: Task.objects.update(status="completed"), (409, "task_not_failed")),
        (lambda api: Task.objects.update(status="cancelled"), (409, "task_not_failed")),
        (lambda api: Task.objects.update(root=F("pk")), (409, "sub_agent")),
        (lambda api: Agent.objects.update(deleted_at=timezone.now(), is_default=False), (409, "agent_deleted")),
        (lambda api: api.delete("/api/v1/users/alice"), (409, "history_erased")),
        (
            lambda api: (Task.objects.update(finished_at=F("finished_at") - timedelta(31)), prune_expired_rows()),
            (409, "history_pruned"),
        ),
        (
            lambda api: Task.objects.update(state_version=None, finished_at=F("finished_at") - timedelta(31)),
            (409, "history_pruned"),
        ),
        (lambda api: Task.objects.get().files.clear(), (409, "history_pruned")),
        (lambda api: Tenant.objects.update(max_queued_tasks=0), (429, "queue_full")),
        (lambda api: Task.objects.update(min_worker_version=99), (503, "unavailable")),
    ],
)
def test_a_refused_retry_names_its_cause_and_stores_nothing(api, fail_task, change, expected_error):
    failed = fail_task(api, user="alice", images=[IMAGE])
    change(api)

    assert (get_error(post_retry(api, failed)), Task.objects.count()) == (expected_error, 1)


def test_staff_find_a_users_task_and_retry_it(admin_page, api, simulator, fail_task):
    user = "<b>ann&co/7</b>"
    failed = fail_task(api, user=user, max_cost_cents=40)
    api.post("/api/v1/tasks", {"goal": "Another user's.", "user": "bob"})
    admin_page.goto(f"/admin/agents/task/{failed['id']}/change/")
    admin_page.get_by_role("link", name=user).click()
    expect(admin_page.locator("#result_list tbody tr")).to_have_count(1)
    admin_page.get_by_text("Filters").first.click()
    admin_page.get_by_label("By user").fill("bob")
    admin_page.get_by_role("button", name="Apply Filters").click()
    expect(admin_page.locator("#result_list tbody tr")).to_contain_text(["Another user's."])
    admin_page.goto(f"/admin/agents/task/{failed['id']}/change/")

    admin_page.get_by_label("Timeout in seconds").fill("90")
    admin_page.get_by_role("button", name="Retry").click()
    admin_page.get_by_role("link", name="an earlier task").click()

    retry = Task.objects.get(retry_of=failed["id"])
    expect(admin_page.get_by_role("link", name=str(retry))).to_be_visible()
    expect(admin_page.get_by_role("button", name="Retry")).to_have_count(0)
    assert (retry.max_cost_cents, retry.timeout_seconds) == (40, 90)
    assert AuditEntry.objects.filter(action="retried").count() == 1
