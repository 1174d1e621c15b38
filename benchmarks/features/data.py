"""Fills an installation by copying, in SQL, the rows that one real task created.

The first tenant has half of the tasks and all of the records. Rare statuses are among the oldest rows.
"""

import time
from datetime import timedelta
from uuid import UUID

from django.db import connection, transaction
from django.utils import timezone

from agents.models import Agent, Approval, Brand, Memory, Playbook, Product, Segment, Strategy, Task, TraceEvent
from analytics.models import CacheMiss, LlmCall
from analytics.reports.rollup import add_to_rollups
from benchmarks.features.inputs import generate_phrases
from routing.models import CooldownEntry
from tenants.models import AuditEntry, Secret, Tenant
from webhooks.models import Callback, CallbackDelivery, HookDelivery, Webhook

# The id of the large tenant and of its default agent, webhook and callback; and the same for a small tenant.
LARGE_TENANT_ID, SMALL_TENANT_ID = UUID(int=1), UUID(int=2)
IMPORT_TENANT_ID = UUID(int=3)
LONG_TASK_ID = UUID(int=100)
HOOK_SECRET = "a secret of the benchmark"
_PHRASE_COUNT = 20_011
_PERIOD_SECONDS = 28 * 86_400


def execute_sql(sql, parameters=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)


def _build_uuid_sql(number):
    on_sqlite = connection.vendor == "sqlite"
    return f"printf('%032x', {number})" if on_sqlite else f"lpad(to_hex({number}), 32, '0')::uuid"


def _build_timestamp_sql(count):
    seconds = f"{int(time.time()) - 600 - _PERIOD_SECONDS} + n * {_PERIOD_SECONDS / count}"
    return f"datetime({seconds}, 'unixepoch')" if connection.vendor == "sqlite" else f"to_timestamp({seconds})"


def _build_text_sql(*factors):
    return " || '. ' || ".join(
        f"(SELECT text FROM phrases WHERE id = n * {factor} % {_PHRASE_COUNT})" for factor in factors
    )


def _copy_row(row, count, **columns):
    """Insert `count` copies of `row`, numbered `n` from 1. `columns` holds SQL for the values that differ."""
    options, quote = row._meta, connection.ops.quote_name
    values = {
        field.column: f"original.{quote(field.column)}" for field in options.concrete_fields if not field.primary_key
    }
    values |= {"created_at": _build_timestamp_sql(count)} if "created_at" in values else {}
    values |= ({} if options.auto_field else {"id": _build_uuid_sql("n")}) | columns
    key = options.pk.get_db_prep_value(row.pk, connection)
    execute_sql(f"""
        WITH RECURSIVE numbers(n) AS (SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
        INSERT INTO {options.db_table} ({", ".join(map(quote, values))}) SELECT {", ".join(values.values())}
        FROM {options.db_table} original CROSS JOIN numbers WHERE original.id = '{key}'
    """)


def create_tenants(sizes):
    count = sizes["organisations"]
    ids = [UUID(int=number) for number in range(1, count + 1)]
    limits = {"daily_cap_usd": 100_000, "max_queued_tasks": 100_000}
    Tenant.objects.bulk_create(
        Tenant(id=tenant_id, slug=f"shop-{tenant_id.int}", name=f"Shop {tenant_id.int}", **limits) for tenant_id in ids
    )
    few_tools = {"allow": ["product.*", "shop_report"]}
    Agent.objects.bulk_create(
        Agent(id=tenant_id, tenant_id=tenant_id, name="Default", is_default=True, tool_policy=few_tools)
        for tenant_id in ids
    )
    Agent.objects.bulk_create(
        Agent(tenant_id=LARGE_TENANT_ID, name=f"Agent {number}") for number in range(sizes["agents"] - 1)
    )
    Webhook.objects.bulk_create(
        Webhook(id=tenant_id, tenant_id=tenant_id, name="orders", secret=HOOK_SECRET) for tenant_id in ids
    )
    # Disabled, so that nothing is ever sent.
    Callback.objects.bulk_create(
        Callback(id=tenant_id, tenant_id=tenant_id, url="https://example.com/events", enabled=False)
        for tenant_id in ids
    )
    Secret.objects.bulk_create(
        Secret(tenant_id=LARGE_TENANT_ID, name=f"key-{n}", value=f"value-{n:020}") for n in range(20)
    )
    CooldownEntry.objects.create(provider="xai", reason="rate_limit", failures=1, until=time.time() + 86_400)


def populate_database(task, sizes):
    execute_sql("CREATE TABLE phrases (id integer PRIMARY KEY, text text)")
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.executemany("INSERT INTO phrases VALUES (%s, %s)", list(enumerate(generate_phrases(_PHRASE_COUNT))))
    # Checking foreign keys would take longer than all the rest.
    if connection.vendor == "sqlite":
        execute_sql("PRAGMA foreign_keys = OFF")
        execute_sql("PRAGMA cache_size = -500000")
    else:
        execute_sql("SET session_replication_role = replica")
        execute_sql("SET idle_in_transaction_session_timeout = 0")
    _add_records(sizes)
    _add_history(task, sizes)
    _add_logs(sizes)
    execute_sql("DROP TABLE phrases")
    if connection.vendor == "postgresql":
        # As autovacuum would. SQLite has no equivalent.
        execute_sql("VACUUM ANALYZE")
        execute_sql("RESET ALL")
    connection.close()


def _add_records(sizes):
    def copy_record(model, count, columns=None, **fields):
        first = model.objects.create(tenant_id=LARGE_TENANT_ID, name="First", **fields)
        _copy_row(first, count, name=_build_text_sql(1), description=_build_text_sql(3, 5, 7, 11), **columns or {})

    copy_record(Product, sizes["products"], {"sku": "'AB-' || n", "price": "n % 500"}, attributes={"colour": "green"})
    copy_record(Memory, sizes["memories"])
    long_text = "\n".join(generate_phrases(3_000, seed=3))[: sizes["document characters"]]
    copy_record(Playbook, sizes["documents"], content=long_text)
    copy_record(Strategy, sizes["documents"], content=long_text, status="published")
    copy_record(Brand, sizes["documents"], writing_guidance=long_text[: len(long_text) // 5])
    copy_record(Segment, sizes["documents"])


def _build_owner_sql(sizes, number="n"):
    return _build_uuid_sql(
        f"CASE WHEN {number} % 2 = 0 THEN 1 ELSE 2 + {number} / 2 % {sizes['organisations'] - 1} END"
    )


def _add_history(task, sizes):
    owner, tasks = _build_owner_sql(sizes), sizes["tasks"]
    status = "CASE WHEN n < 10 THEN 'cancelled' WHEN n % 23 = 0 THEN 'failed' ELSE 'completed' END"
    conversation = "CASE WHEN n % 10 = 0 THEN 'chat-' || (n / 100) ELSE '' END"
    owners = {"tenant_id": owner, "agent_id": owner}
    _copy_row(
        task,
        tasks,
        **owners,
        status=status,
        goal=_build_text_sql(1, 3),
        conversation_id=conversation,
        queued_at=_build_timestamp_sql(tasks),
    )
    _copy_row(task.trace.filter(type="tool_call").first(), sizes["events"], task_id=_build_uuid_sql(LONG_TASK_ID.int))
    newest = f"(n + {tasks - sizes['calls']})"
    task_owners = {"tenant_id": _build_owner_sql(sizes, newest), "agent_id": _build_owner_sql(sizes, newest)}
    task.calls.update(diagnosed=True)
    call = task.calls.first()
    _copy_row(call, sizes["calls"], **task_owners, task_id=_build_uuid_sql(newest), rolled_up="true")
    with transaction.atomic():
        add_to_rollups(LlmCall.objects.filter(rolled_up=True))
    miss = {
        "tenant_id": LARGE_TENANT_ID,
        "agent_id": LARGE_TENANT_ID,
        "created_at": call.created_at,
        "model": call.model,
        "phase": "loop",
    }
    last_call = LlmCall.objects.latest("pk").pk
    first_miss = CacheMiss.objects.create(call=call, cause="expired", **miss)
    _copy_row(first_miss, sizes["calls"] // 5, **task_owners, call_id=f"{last_call - sizes['calls']} + n")
    approval_fields = {
        "tool": "product.delete",
        "arguments": {"id": 1},
        "expires_at": timezone.now() + timedelta(days=1),
    }
    approval = Approval.objects.create(tenant_id=LARGE_TENANT_ID, task=task, status="approved", **approval_fields)
    status = "CASE WHEN n < 10 THEN 'denied' ELSE 'approved' END"
    _copy_row(approval, sizes["approvals"], tenant_id=owner, task_id=_build_uuid_sql("n"), status=status)
    assert (Task.objects.get(pk=LONG_TASK_ID).tenant_id, TraceEvent.objects.count() > sizes["events"]) == (
        LARGE_TENANT_ID,
        True,
    )


def _add_logs(sizes):
    owner, count = _build_owner_sql(sizes), sizes["deliveries"]
    entry = AuditEntry.objects.create(
        tenant_id=LARGE_TENANT_ID,
        actor_kind="key",
        action="updated",
        object_type="agents.product",
        after={"name": "First"},
    )
    _copy_row(entry, sizes["audit entries"], tenant_id=owner, object_id="'' || n", object_name=_build_text_sql(1))
    inbound = HookDelivery.objects.create(
        webhook_id=LARGE_TENANT_ID, outcome="accepted", verified=True, event="push", body="{}"
    )
    _copy_row(inbound, count, webhook_id=owner, task_id=_build_uuid_sql("n"), body_digest="'' || n")
    outbound = CallbackDelivery.objects.create(
        callback_id=LARGE_TENANT_ID, event="task.completed", status="delivered", body="{}"
    )
    _copy_row(outbound, count, callback_id=owner, task_id=_build_uuid_sql("n"))
