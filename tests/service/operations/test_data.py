"""Retention, erasure and moving the data to another database."""

import hashlib
import hmac
import threading
from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib.sessions.models import Session
from django.core.management import CommandError, call_command
from django.db import connection, models
from django.db.models import F
from django.test import Client
from django.utils import timezone

from agents.models import McpServer, PromptPrefix, Step, Task, TaskInput, TraceEvent
from agents.models.records import RECORD_MODELS
from analytics.models import LlmCall, SpendCounter
from analytics.reports.rollup import roll_up_calls
from common import database
from common.encryption import iterate_encrypted_fields
from kernova_site.operations import erasure
from kernova_site.operations.retention import prune_expired_rows
from kernova_site.wiring import recover_tasks_and_reservations
from routing.models import CooldownEntry
from runtime.simulator import Call, Say
from tenants.models import AuditEntry, Secret, Tenant
from tests.service.engine import run_task, run_tasks
from tests.service.factories import TenantFactory, create_api_client
from tests.service.operations.helpers import read_raw_tables, run_json_command
from tests.waiting import wait_until
from webhooks.models import HookDelivery
from webhooks.outbound import queue

MARKER = "zanzibar"
IMAGE = "data:image/png;base64,AAAA"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(database, "BATCH_SIZE", 2)


def backdate_finished_tasks(days):
    Task.objects.update(finished_at=F("finished_at") - timedelta(days=days))


def get_task_ids(model):
    return {str(pk) for pk in model.objects.values_list("task", flat=True)}


def test_the_journal_is_pruned_before_the_trajectory_and_the_ledger_is_kept(api, simulator):
    simulator.script(*["Done."] * 6)
    old_ids = [run_task(api, images=[IMAGE])["id"] for _ in range(5)]
    ledger_rows = list(LlmCall.objects.values())
    backdate_finished_tasks(29)
    assert set(prune_expired_rows().values()) == {0}
    backdate_finished_tasks(2)
    recent_id = run_task(api)["id"]
    run_json_command("prune")
    assert (get_task_ids(Step), get_task_ids(TaskInput), get_task_ids(TraceEvent)) == (
        {recent_id},
        set(),
        {*old_ids, recent_id},
    )
    assert PromptPrefix.objects.count() == 1
    backdate_finished_tasks(60)
    prune_expired_rows()
    assert (get_task_ids(Step), get_task_ids(TraceEvent), PromptPrefix.objects.count()) == (set(), {recent_id}, 0)
    assert list(LlmCall.objects.order_by("pk").values())[:5] == sorted(ledger_rows, key=lambda call: call["id"])
    assert api.get(f"/api/v1/tasks/{old_ids[0]}").json()["result"] == "Done."


def test_history_that_an_active_task_will_read_is_kept(api, other_api, simulator):
    simulator.script("The code is 7741.", *["Done."] * 9)
    earlier_turn = run_task(api, conversation_id="chat")["id"]
    run_task(other_api, conversation_id="chat")
    fork_source, child = run_task(api)["id"], run_task(api)["id"]
    backdate_finished_tasks(400)
    later_turn, fork, parent = (
        api.post("/api/v1/tasks", {"goal": "Go on.", **fields}).json()["id"]
        for fields in ({"conversation_id": "chat"}, {}, {})
    )
    Task.objects.filter(pk=fork).update(forked_from=fork_source)
    Task.objects.filter(pk=child).update(parent=parent, root=parent, ancestors=[parent])
    prune_expired_rows()
    assert get_task_ids(Step) == {earlier_turn, fork_source, child}
    assert get_task_ids(TraceEvent) == {earlier_turn, fork_source, child, later_turn, fork, parent}
    run_tasks()
    assert b"7741" in simulator.requests[4].raw


def test_a_conversation_continues_after_its_history_is_pruned(api, simulator):
    simulator.script("The code is 7741.", "Done.")
    run_task(api, conversation_id="chat")
    backdate_finished_tasks(400)
    prune_expired_rows()
    assert run_task(api, conversation_id="chat")["status"] == "completed"


def test_expired_sessions_and_old_deliveries_are_pruned(admin_client, marked_api):
    Session.objects.create(session_key="old", expire_date=timezone.now())
    HookDelivery.objects.update(created_at=timezone.now() - timedelta(days=91))
    pruned = prune_expired_rows()
    assert (pruned["sessions"], pruned["hook_deliveries"], Session.objects.count()) == (1, 1, 1)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has one writer at a time")
@pytest.mark.parametrize("pause_after", ["SET prefix_id = (SELECT", 'DELETE FROM "agents_promptprefix"'])
def test_a_task_that_starts_on_an_old_prefix_keeps_it(run_in_background, api, simulator, pause_after):
    simulator.script("One.", "Two.")
    run_task(api)
    Task.objects.update(prefix=None)
    second_task_id = api.post("/api/v1/tasks", {"goal": "Go."}).json()["id"]
    paused, resume = threading.Event(), threading.Event()

    def pause_after_statement(execute, sql, *arguments):
        result = execute(sql, *arguments)
        if pause_after in str(sql):
            paused.set()
            resume.wait(20)
        return result

    def run_with_pause(function):
        with connection.execute_wrapper(pause_after_statement):
            function()

    def has_lock_waiter():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
            return cursor.fetchone()

    paused_function, concurrent_function = (
        (prune_expired_rows, run_tasks) if pause_after.startswith("DELETE") else (run_tasks, prune_expired_rows)
    )
    paused_future = run_in_background(run_with_pause, paused_function)
    assert paused.wait(20)
    concurrent_future = run_in_background(concurrent_function)
    wait_until(lambda: concurrent_future.done() or has_lock_waiter())
    resume.set()
    paused_future.result(), concurrent_future.result()
    task = Task.objects.get(pk=second_task_id)
    assert (task.status, task.prefix) == ("completed", PromptPrefix.objects.get())


def create_marked_tenant(marker, admin_client, simulator):
    """Create a tenant with `marker` in every field that it or its agents can write, and return its API client."""
    tenant = TenantFactory(slug=marker, name=marker, enabled_plugins=[marker], tool_policy={"deny": [marker]})
    api = create_api_client(tenant)
    type(api.key).objects.filter(pk=api.key.pk).update(name=marker)

    def create_resource(path, **fields):
        response = api.post(f"/api/v1/{path}", fields)
        assert response.status_code == 201, response.json()
        return response.json()

    agent = create_resource("agents", name=marker, instructions=marker, role=marker, config={marker: marker})["id"]
    api.delete(f"/api/v1/agents/{create_resource('agents', name=f'{marker} 2')['id']}")
    for model in RECORD_MODELS:
        create_resource(model._meta.verbose_name_plural, name=marker, description=marker)
    create_resource("secrets", name=marker, value=f"{marker}-secret")
    create_resource("callbacks", url=f"https://{marker}.example/events")
    admin_client.post(
        "/admin/tenants/secret/add/", {"tenant": tenant.pk, "name": f"{marker}2", "value": f"{marker}-two"}
    )
    create_resource(
        "mcp-servers", name=marker, tool_prefix=marker, transport={"type": "http", "url": f"https://{marker}.example"}
    )
    McpServer.objects.update(enabled=False)
    routing_url = f"/api/v1/internal/tenants/{tenant.pk}/model-routing/{agent}"
    assert (
        admin_client.put(routing_url, {"max_task_cost_cents": 90}, content_type="application/json").status_code == 200
    )
    product = tenant.product_set.get().pk
    simulator.script(Call("memory_create", {"name": marker}), marker, Call("product_delete", {"id": product}))
    api.credentials(HTTP_AUTHORIZATION=f"Bearer {api.token}", HTTP_IDEMPOTENCY_KEY=marker)
    completed_task = run_task(
        api, marker, agent=agent, conversation_id=marker, context={marker: marker}, synthesize=False
    )
    api.credentials(HTTP_AUTHORIZATION=f"Bearer {api.token}")
    assert (completed_task["result"], run_task(api, marker)["status"]) == (marker, "waiting_approval")
    hook, body = (
        create_resource("webhooks", name=marker, secret=f"{marker}-signing-secret", goal=marker),
        f'{{"a": "{marker}"}}',
    )
    signature = hmac.new(f"{marker}-signing-secret".encode(), body.encode(), hashlib.sha256).hexdigest()
    headers = {"X-Hub-Signature-256": f"sha256={signature}", "X-GitHub-Delivery": marker}
    assert Client().post(hook["path"], body, content_type="application/json", headers=headers).status_code == 202
    queue.enqueue_outbox_events()
    roll_up_calls()
    return api


@pytest.fixture
def marked_api(admin_client, simulator):
    return create_marked_tenant(MARKER, admin_client, simulator)


def find_tables_containing(marker):
    table_names = {name for name, rows in read_raw_tables().items() if marker in str(rows).lower()}
    for field in iterate_encrypted_fields():
        if marker in str(list(field.model._base_manager.values_list(field.name))):
            table_names.add(field.model._meta.db_table)
    return table_names


def find_rows_containing(marker):
    return {name: [row for row in rows if marker in str(row)] for name, rows in read_raw_tables().items()}


def test_erasing_leaves_no_trace_in_any_table_but_keeps_the_costs(admin_client, simulator, marked_api):
    Tenant.objects.update(paused=True)
    other_api = create_marked_tenant("mombasa", admin_client, simulator)
    assert len(find_tables_containing(MARKER)) >= 20
    other_tenant_rows, costs = (
        find_rows_containing("mombasa"),
        [list(model.objects.values()) for model in (LlmCall, SpendCounter)],
    )
    with pytest.raises(CommandError, match="Give the slug"):
        run_json_command("erase_tenant", MARKER)
    assert marked_api.get("/api/v1/agents").status_code == 200

    erased = Tenant.objects.get(pk=run_json_command("erase_tenant", MARKER, "--confirm", MARKER)["tenant_id"])

    assert find_tables_containing(MARKER) == set()
    assert find_rows_containing("mombasa") == other_tenant_rows
    assert [list(model.objects.values()) for model in (LlmCall, SpendCounter)] == costs
    assert sorted(erased.tasks.values_list("status", flat=True)) == ["cancelled", "cancelled", "completed"]
    assert (marked_api.get("/api/v1/agents").status_code, other_api.get("/api/v1/agents").status_code) == (401, 200)
    assert AuditEntry.objects.filter(tenant=erased, action="erased").count() == 1


def test_every_model_with_text_fields_is_tenant_owned_or_allowlisted():
    """A model that names a tenant without a foreign key would escape erasure."""
    text_field_types = models.CharField | models.TextField | models.JSONField | models.BinaryField
    unowned = {
        model._meta.label
        for model in set(apps.get_models()) - erasure._find_tenant_paths().keys()
        if not model._meta.proxy
        and model._meta.app_label not in ("auth", "axes", "admin", "sessions", "contenttypes")
        and any(isinstance(field, text_field_types) for field in model._meta.concrete_fields)
    }
    assert unowned == {
        *("agents.JobTurn", "kernova_site.Process", "kernova_site.TaskTally", "kernova_site.WriteProbe"),
        *("agents.DatabaseIdentity", "routing.CooldownEntry", "routing.CredentialRevision", "routing.ListedModel"),
        *("analytics.AgentTotal", "analytics.CarriedTasks", "analytics.DayTotal", "analytics.SeenVersion"),
        *("analytics.AgentMissTotal", "analytics.DayMissTotal"),
    }


def test_erasure_deletes_only_the_tenants_own_cooldowns(tenant, other_tenant):
    for owner in (tenant.pk, other_tenant.pk, ""):
        CooldownEntry.objects.create(tenant=str(owner), reason="server", failures=1, detail="It quotes a request.")

    erasure.erase_tenant(tenant)

    assert {entry.tenant for entry in CooldownEntry.objects.all()} == {str(other_tenant.pk), ""}


def test_a_call_in_flight_during_an_erasure_is_settled_and_stores_no_content(run_in_background, api, simulator):
    gate = threading.Event()
    simulator.script(Say(MARKER, [Call("memory_create", {"name": MARKER})], gate=gate))
    api.post("/api/v1/tasks", {"goal": MARKER})
    worker_future = run_in_background(run_tasks)
    wait_until(lambda: simulator.requests)
    run_json_command("erase_tenant", "acme", "--confirm", "acme")
    gate.set()
    worker_future.result()
    recover_tasks_and_reservations()
    assert (find_tables_containing(MARKER), TraceEvent.objects.count()) == (set(), 0)
    assert (SpendCounter.objects.get().reserved_usd, LlmCall.objects.get().cost_usd > 0) == (0, True)


def test_staff_erase_a_tenant_by_typing_its_slug_and_a_worker_runs_two_passes(admin_page, marked_api):
    tenant = marked_api.key.tenant
    admin_page.goto(f"/admin/tenants/tenant/{tenant.pk}/change/")
    admin_page.get_by_role("link", name="Erase").click()
    for confirmation, status in (("yes", 200), (MARKER, 401)):
        admin_page.get_by_label("slug").fill(confirmation)
        with admin_page.expect_navigation():
            admin_page.get_by_role("button", name="Erase for good").click()
        assert marked_api.get("/api/v1/agents").status_code == status
    erasure.finish_erasures()
    assert find_tables_containing(MARKER) == set()

    Secret.objects.create(tenant=tenant, name=MARKER, value="written by a request that was already under way")
    erasure.finish_erasures()
    assert find_tables_containing(MARKER) == {"tenants_secret"}
    backdated_fields = {name: F(name) - erasure.SECOND_PASS_DELAY for name in ("erasure_started_at", "erased_at")}
    Tenant.objects.update(**backdated_fields)
    erasure.finish_erasures()
    assert find_tables_containing(MARKER) == set()


def test_a_dump_round_trips_exactly_and_tasks_run_afterwards(transactional_db, marked_api, simulator, tmp_path):
    def read_rows():
        project_models = (model for model in apps.get_models() if model._meta.app_label not in ("auth", "contenttypes"))
        return {model: list(model._base_manager.order_by("pk").values()) for model in project_models}

    before, dump = read_rows(), tmp_path / "kernova.jsonl"
    exclude_options = ["--exclude=contenttypes", "--exclude=auth.permission"]
    call_command("dumpdata", "--all", "--natural-foreign", "--format=jsonl", *exclude_options, output=dump, verbosity=0)
    assert "signing-secret" not in dump.read_text()
    call_command("flush", interactive=False)
    call_command("loaddata", dump, verbosity=0)
    assert read_rows() == before

    simulator.script("Done.", "Done.")
    assert run_task(marked_api)["status"] == "completed"
