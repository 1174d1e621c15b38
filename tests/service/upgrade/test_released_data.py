"""A released version's data migrates unchanged, and its active tasks finish. `create_fixture.py` wrote the dumps."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F, Max, Sum
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from agents.lifecycle import transitions
from agents.models import Approval, McpServer, Product, Task
from analytics.models import LlmCall
from kernova_site.wiring import recover_tasks_and_reservations
from routing.cooldowns import read_routing_state
from routing.models import CooldownEntry
from tenants.models import Secret, Tenant
from tests.service.engine import run_task, run_tasks
from tests.service.factories import create_api_client
from tests.service.upgrade.conftest import migrate_database
from tests.service.upgrade.create_fixture import IDEMPOTENT_REQUEST, IMAGE_URL
from webhooks.models import Webhook

# Kernova writes nothing to these tables of Django and django-axes.
UNUSED_TABLES = {
    *("auth_group", "auth_group_permissions", "auth_user_groups", "django_admin_log"),
    *("axes_accessattemptexpiration", "axes_accessfailurelog", "axes_accesslog"),
}
# Every migration adds to these.
GROWING_TABLES = {"django_migrations", "django_content_type", "auth_permission"}


def read_columns():
    describe_table = connection.introspection.get_table_description
    with connection.cursor() as cursor:
        tables = connection.introspection.table_names()
        return {table: [column.name for column in describe_table(cursor, table)] for table in tables}


def read_rows(columns_by_table):
    """Return the driver's raw values, so that no model field's conversion can hide a change."""
    quote, rows = connection.ops.quote_name, {}
    with connection.cursor() as cursor:
        for table, columns in columns_by_table.items():
            cursor.execute(f"SELECT {', '.join(map(quote, columns))} FROM {quote(table)}")
            rows[table] = sorted(map(repr, cursor.fetchall()))
    return rows


@pytest.fixture
def api(released_database, simulator):
    """A client of the migrated database, as if the upgrade had taken place a minute after the dump."""
    migrate_database()
    elapsed = timezone.now() - Task.objects.aggregate(latest=Max("created_at"))["latest"] - timedelta(minutes=1)
    Task.objects.update(**{name: F(name) + elapsed for name in ("deadline_at", "clock_stopped_at", "lease_expires_at")})
    Task.objects.update(run_after=timezone.now())
    Approval.objects.update(expires_at=F("expires_at") + elapsed)
    CooldownEntry.objects.all().delete()
    read_routing_state.cache_clear()
    return create_api_client(Tenant.objects.get())


def test_migration_changes_no_stored_value(released_database):
    columns = read_columns()
    before = read_rows(columns)
    assert {table for table, rows in before.items() if not rows} == UNUSED_TABLES

    migrate_database()

    after = read_rows(columns)
    for table in GROWING_TABLES:
        assert set(before.pop(table)) <= set(after.pop(table))
    assert after == before


def test_every_row_loads_and_every_admin_page_opens(api):
    for model in apps.get_models():
        assert all(map(str, model._base_manager.all()))
    assert Secret.objects.get().value == "value-of-the-crm-secret"
    assert Webhook.objects.get().secret == "value-of-the-hook-secret"
    assert "UTC" in str(McpServer.objects.get().credentials)

    browser, operator = Client(), User.objects.get()
    browser.force_login(operator)
    for model in apps.get_models():
        if admin.site.is_registered(model):
            prefix = f"admin:{model._meta.app_label}_{model._meta.model_name}"
            assert browser.get(reverse(f"{prefix}_changelist"), follow=True).status_code == 200, prefix
    for task in Task.objects.all():
        assert browser.get(reverse("admin:agents_task_change", args=[task.pk])).status_code == 200


def test_live_tasks_finish(api, simulator):
    assert dict(Task.objects.filter(finished_at=None).values_list("goal", "status")) == {
        "Wait for an approval.": "waiting_approval",
        "Wait for a child.": "waiting_children",
        "Delete the old cup.": "waiting_approval",
        "Wait for a provider.": "queued",
        "Lose the worker.": "running",
    }
    simulator.responder = lambda conversation: f"Finished after {' '.join(conversation.results)}"

    for approval in api.get("/api/v1/approvals?status=pending").json()["results"]:
        assert api.post(f"/api/v1/approvals/{approval['id']}/approve").status_code == 200
    recover_tasks_and_reservations()
    run_tasks()

    assert set(Task.objects.values_list("status", flat=True)) == {"completed"}
    results = dict(Task.objects.values_list("goal", "result"))
    assert '"deleted"' in results["Wait for an approval."]
    assert "Finished after" in results["Wait for a child."].removeprefix("Finished after")
    assert "Blue mug" in results["Wait for a provider."]
    assert [product.name for product in Product.objects.all()] == ["Blue mug"]
    assert not LlmCall.objects.filter(status="reserved").exists()
    assert Task.objects.aggregate(total=Sum("cost_usd")) == LlmCall.objects.aggregate(total=Sum("cost_usd"))


def test_conversation_continues_with_its_whole_history(api, simulator):
    Task.objects.filter(finished_at=None).update(run_after=timezone.now() + timedelta(days=1))

    for goal in ("Is it in stock?", "Thank you."):
        assert run_task(api, goal, conversation_id="chat", synthesize=False)["status"] == "completed"

        request = simulator.requests[-1]
        for expected in ("I like this mug.", "Noted.", "What does it cost?", "It costs 12.50.", "Is it in stock?"):
            assert expected in request.conversation.text
        assert IMAGE_URL.partition(",")[2].encode() in request.raw


def test_idempotency_key_still_returns_the_first_task(api):
    first = Task.objects.get(idempotency_key="order-1")

    repeated = api.post("/api/v1/tasks", IDEMPOTENT_REQUEST, headers={"Idempotency-Key": "order-1"})
    changed = api.post("/api/v1/tasks", IDEMPOTENT_REQUEST | {"images": []}, headers={"Idempotency-Key": "order-1"})

    assert (repeated.status_code, repeated.json()["id"]) == (202, str(first.pk))
    assert changed.status_code == 409


def test_usage_marks_the_stored_estimates_and_holds_nothing_for_them(api):
    estimated = LlmCall.objects.filter(billing__in=["estimated", "unknown"], rolled_up=True)
    expected = estimated.aggregate(total=Sum("cost_usd"))["total"]
    day = estimated.first().created_at.date()

    for group_by in ("day", "agent"):
        query = {"start": day - timedelta(40), "end": day + timedelta(40), "group_by": group_by}
        rows = api.get("/api/v1/usage", query).json()["results"]
        assert sum(Decimal(row["estimated_cost_usd"]) for row in rows) == expected > 0
        assert {row["held_usd"] for row in rows} == {"0"}
    assert Task.objects.get(goal="Name another colour.").estimated_cost_usd == expected


def test_a_failed_task_and_its_sub_agent_are_retried_from_their_journals(api, simulator):
    Task.objects.filter(finished_at=None).update(run_after=timezone.now() + timedelta(days=1))
    parent = Task.objects.get(goal="Wait for a child.")
    with transaction.atomic():
        transitions.finish_task(transitions.lock_lineage(parent), "failed", code="deadline_exceeded")
    simulator.responder = lambda conversation: f"Finished after {' '.join(conversation.results)}"

    retry_id = api.post(f"/api/v1/tasks/{parent.pk}/retry").json()["id"]
    run_tasks()
    approval = Approval.objects.get(task__parent=retry_id, status="pending")
    api.post(f"/api/v1/approvals/{approval.pk}/approve")
    run_tasks()

    retry = Task.objects.get(pk=retry_id)
    assert (retry.status, retry.children.get().retry_of) == ("completed", parent.children.get().pk)
    assert not Product.objects.filter(pk=approval.arguments["id"]).exists()
