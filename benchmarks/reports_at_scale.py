"""Times the console pages on PostgreSQL against a plain GROUP BY over the ledger, at several sizes of ledger.

    .ci/with-services python -m benchmarks.reports_at_scale --calls 500000 5000000

The rows are synthetic and made in SQL, in a database of the run's own.
The calls of the last ten minutes are not rolled up.
"""

import argparse
import gc
import os
import statistics
import time
from datetime import timedelta

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from django.db import connection, transaction  # noqa: E402
from django.test import Client  # noqa: E402
from django.utils import timezone  # noqa: E402

from agents.models import Agent, Task  # noqa: E402
from analytics.models import (  # noqa: E402
    AgentMissTotal,
    AgentTotal,
    CacheMiss,
    CarriedTasks,
    DayMissTotal,
    DayTotal,
    LlmCall,
    SeenVersion,
)
from analytics.reports.rollup import add_to_rollups  # noqa: E402
from analytics.reports.selection import CallSelection  # noqa: E402
from analytics.reports.tables import build_usage_report  # noqa: E402
from tests.service.factories import AgentFactory, TenantFactory, make_internal_admin  # noqa: E402

TENANT_COUNT, AGENTS_PER_TENANT, DAY_COUNT, CALLS_PER_TASK = 200, 3, 90, 5
REPEAT_COUNT = 7

TASK_VALUES = {
    "id": "lpad(to_hex(n), 32, '0')::uuid",
    "tenant_id": "agent.tenant_id",
    "agent_id": "agent.id",
    "status": "CASE WHEN random() < 0.95 THEN 'completed' ELSE 'failed' END",
    "model_calls": str(CALLS_PER_TASK),
    "created_at": "%(first)s + (%(last)s - %(first)s) * (n::float / %(tasks)s)",
}
TASK_SOURCE = """
    generate_series(1, %(tasks)s) n
    JOIN (SELECT id, tenant_id, row_number() OVER (ORDER BY id) - 1 AS number FROM agents_agent) agent
      ON agent.number = abs(hashint4(n)::bigint) %% %(agents)s
    ORDER BY n
"""
# Four loop calls and a synthesis. One task in ten runs on a fallback, and each agent's prompt changes weekly.
CALL_VALUES = {
    "tenant_id": "task.tenant_id",
    "agent_id": "task.agent_id",
    "task_id": "task.id",
    "created_at": "task.created_at + step * interval '5 seconds'",
    "phase": "CASE step WHEN 5 THEN 'synthesis' ELSE 'loop' END",
    "model": "CASE WHEN step = 5 THEN 'kimi-k3' WHEN task.draw < 0.1 THEN 'claude-sonnet-5' ELSE 'gpt-5.6-terra' END",
    "provider": "CASE WHEN step = 5 THEN 'moonshot' WHEN task.draw < 0.1 THEN 'anthropic' ELSE 'openai' END",
    "is_fallback": "step < 5 AND task.draw < 0.1",
    "status": "CASE WHEN random() < 0.02 THEN 'failed' ELSE 'succeeded' END",
    "rolled_up": "task.created_at < %(last)s - interval '10 minutes'",
    "diagnosed": "true",
    "billing": "'reported'",
    "reserved_usd": "50000000000",
    "cost_usd": "(random() * 1e10)::bigint",
    "latency_ms": "(random() * 4000)::int",
    "input_tokens": "6000 + (random() * 4000)::int",
    "cache_read_tokens": "(random() * 5000)::int",
    "cache_write_tokens": "(random() * 1000)::int",
    "output_tokens": "(random() * 500)::int",
    "input_rate": "2000000000000",
    "cache_read_rate": "200000000000",
    "cache_write_rate": "2500000000000",
    "output_rate": "10000000000000",
    "cache_metrics": """jsonb_build_object('reused_reads', step %% 2, 'compacted_tokens', 0,
        'mode', 'full', 'input_tokens', 8000,
        'tools', jsonb_build_object('hash', left(md5(task.agent_id::text), 16), 'tokens', 900),
        'layers', jsonb_build_array(jsonb_build_object('tokens', 3000,
            'hash', left(md5(task.agent_id || to_char(task.created_at, 'IW')), 16))))""",
}
CALL_SOURCE = """
    (SELECT id, tenant_id, agent_id, created_at, random() AS draw FROM agents_task ORDER BY id) task,
    generate_series(1, 5) step
"""
# One call in ten missed the cache.
MISS_VALUES = {name: name for name in ("tenant_id", "agent_id", "model", "phase", "created_at", "cost_usd")} | {
    "call_id": "id",
    "cause": "(ARRAY['first_use', 'expired', 'fallback', 'unexplained'])[1 + abs(hashint8(id)::bigint) %% 4]",
    "tokens": "3000",
}
MISS_SOURCE = "llm_calls WHERE random() < 0.1"
MISS_SUMS = {"day": "created_at::date", "misses": "count(*)", "tokens": "sum(tokens)", "cost_usd": "sum(cost_usd)"}
# Less than either page shows: no prices, no distinct counts, no join to tasks and no chart.
PLAIN_GROUP_BY = """
    SELECT tenant_id, agent_id, model, phase, count(*), sum(cost_usd), sum(input_tokens), sum(cache_read_tokens),
           sum(cache_write_tokens), sum(output_tokens), avg(latency_ms)
    FROM llm_calls WHERE created_at >= %s GROUP BY 1, 2, 3, 4
"""
# What the Cache Efficiency table shows, straight from the ledger.
EQUIVALENT_GROUP_BY = """
    SELECT call.tenant_id, call.agent_id, model, phase, count(*), avg(latency_ms),
           sum(call.input_tokens), sum(call.cache_read_tokens), sum(call.cache_write_tokens),
           sum((call.input_tokens - call.cache_read_tokens - call.cache_write_tokens) * input_rate
               + call.cache_read_tokens * cache_read_rate + call.cache_write_tokens * cache_write_rate),
           sum(call.input_tokens * input_rate), sum(call.cache_write_tokens * (cache_write_rate - input_rate)),
           sum(call.cost_usd) FILTER (WHERE task.status = 'completed'),
           count(DISTINCT task_id) FILTER (WHERE task.status = 'completed'),
           count(DISTINCT cache_metrics ->> 'layers'), count(DISTINCT cache_metrics #>> '{tools,hash}'),
           sum((cache_metrics ->> 'reused_reads')::int), sum((cache_metrics ->> 'compacted_tokens')::int),
           sum((cache_metrics ->> 'script_tokens')::int), sum((cache_metrics ->> 'encoded_tokens')::int)
    FROM llm_calls call JOIN agents_task task ON task.id = task_id
    WHERE call.created_at >= %s AND call.status = 'succeeded' GROUP BY 1, 2, 3, 4
"""


def execute_sql(sql, parameters=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else None


def insert_rows(model, values, source, parameters):
    """Insert rows of `values` selected from `source`. Other columns get the model's defaults."""
    other_fields = [
        field for field in model._meta.concrete_fields if field.column not in values and not field.primary_key
    ]
    defaults = {field.column: field.get_db_prep_save(field.get_default(), connection) for field in other_fields}
    columns = values | {name: f"%({name})s" for name, default in defaults.items() if default is not None}
    names = ", ".join(map(connection.ops.quote_name, columns))
    select = f"SELECT {', '.join(columns.values())} FROM {source}"
    execute_sql(f"INSERT INTO {model._meta.db_table} ({names}) {select}", defaults | parameters)


def insert_cache_misses():
    insert_rows(CacheMiss, MISS_VALUES, MISS_SOURCE, {})
    for table, owner in ((DayMissTotal, []), (AgentMissTotal, ["tenant_id", "agent_id"])):
        keys = ["model", "phase", "cause", *owner]
        source = f"{CacheMiss._meta.db_table} GROUP BY 1, {', '.join(keys)}"
        insert_rows(table, MISS_SUMS | {key: key for key in keys}, source, {})


def populate_database(call_count, start_time):
    tables = [
        model._meta.db_table
        for model in (Task, AgentTotal, DayTotal, CarriedTasks, SeenVersion, AgentMissTotal, DayMissTotal)
    ]
    execute_sql(f"TRUNCATE {', '.join(tables)} CASCADE")
    last = timezone.now() - timedelta(minutes=1)
    sizes = {"tasks": call_count // CALLS_PER_TASK, "agents": Agent.objects.count(), "first": start_time, "last": last}
    # Checking three foreign keys a row would take longer than all the rest.
    execute_sql("SET session_replication_role = replica")
    insert_rows(Task, TASK_VALUES, TASK_SOURCE, sizes)
    insert_rows(LlmCall, CALL_VALUES, CALL_SOURCE, sizes)
    insert_cache_misses()
    execute_sql("RESET session_replication_role")
    execute_sql("VACUUM ANALYZE")
    # Call the rollup job's function on 30 days at once. The job's own batches would take several times as long.
    for day in range(0, DAY_COUNT, 30):
        period = start_time + timedelta(day), start_time + timedelta(day + 30, microseconds=-1)
        with transaction.atomic():
            execute_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            execute_sql("SET LOCAL work_mem = '256MB'")
            add_to_rollups(LlmCall.objects.filter(rolled_up=True, task__created_at__range=period))
    execute_sql("VACUUM ANALYZE")
    print(f"{call_count:,} calls, {LlmCall.objects.filter(rolled_up=False).count():,} not rolled up", flush=True)


def measure_seconds(function):
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def measure_pages(client, start_time):
    start, agent = start_time.date(), Agent.objects.earliest("pk")
    period = f"start={start}"
    efficiency, one_tenant = f"/admin/analytics/cacheefficiency/?{period}", f"tenant={agent.tenant_id}"
    pages = {
        "Cache Efficiency": efficiency,
        "Cache Efficiency, one organisation": f"{efficiency}&{one_tenant}",
        "Cache Efficiency, one model": f"{efficiency}&model=kimi-k3",
        "Cache Efficiency, sorted by versions": f"{efficiency}&sort=-prefix_versions",
        "Why it missed": f"/admin/analytics/cache-misses/?{period}",
        "Why it missed, one organisation": f"/admin/analytics/cache-misses/?{period}&{one_tenant}",
        "Cache misses": f"/admin/analytics/cachemiss/?{period}",
        "Usage by agent": f"/admin/analytics/usage/?{period}",
        "Usage by day": f"/admin/analytics/usage/?{period}&group_by=day",
        "Overview": "/admin/",
        "Model calls": f"/admin/analytics/llmcall/?{period}",
        "Model calls, a model never called": f"/admin/analytics/llmcall/?{period}&model=claude-opus-5",
        "Model Routing, an agent with its preview": f"/admin/routing/agentrouting/{agent.pk}/",
    }

    def load_page(url):
        assert client.get(url, HTTP_HOST="localhost").status_code == 200, url

    cases = {name: lambda url=url: load_page(url) for name, url in pages.items()}
    cases["Plain GROUP BY"] = lambda: execute_sql(PLAIN_GROUP_BY, [start_time])
    for case in cases.values():
        case()
    # As `kernova web` does once it has started.
    gc.freeze()
    # Interleaved, so that a load spike on the machine affects all cases equally.
    rounds = [{name: measure_seconds(case) for name, case in cases.items()} for _ in range(REPEAT_COUNT)]
    report = build_usage_report(CallSelection(start, timezone.now().date()), ["agent"])
    ledger_total = execute_sql("SELECT sum(cost_usd) FROM llm_calls")[0][0].scaleb(-12)
    assert sum(row["cost_usd"] for row in report.iter_records()) == report.totals["cost_usd"] == ledger_total
    medians = {name: statistics.median(timings[name] for timings in rounds) for name in cases}
    return medians | {
        "GROUP BY of the same figures": measure_seconds(lambda: execute_sql(EQUIVALENT_GROUP_BY, [start_time]))
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, nargs="+", default=[500_000, 5_000_000])
    sizes = parser.parse_args().calls
    if connection.vendor != "postgresql":
        parser.error("Set KERNOVA_TEST_DATABASE_URL to a PostgreSQL server, or run this under .ci/with-services.")
    original = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, serialize=False)
    try:
        for tenant in TenantFactory.create_batch(TENANT_COUNT):
            AgentFactory.create_batch(AGENTS_PER_TENANT - 1, tenant=tenant)
        client = Client()
        client.force_login(make_internal_admin())
        start_time = timezone.now().replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(DAY_COUNT - 1)
        results = []
        for calls in sizes:
            populate_database(calls, start_time)
            results.append(measure_pages(client, start_time))
            print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores", flush=True)
    finally:
        connection.creation.destroy_test_db(original, verbosity=0)
    smallest, largest = results[0], results[-1]
    print(f"| Page | {' | '.join(f'{calls:,} calls' for calls in sizes)} | Growth | Against plain | Against same |")
    for name, seconds in largest.items():
        times = " | ".join(f"{result[name] * 1000:,.0f} ms" for result in results)
        ratios = (
            seconds / smallest[name],
            *(largest[baseline_name] / seconds for baseline_name in largest if "GROUP BY" in baseline_name),
        )
        print(f"| {name} | {times} | {' | '.join(f'{ratio:.1f}x' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
