import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import product

import pytest
from django.db import DatabaseError, connection
from django.utils import timezone

from agents.models import Task
from analytics.models import DayTotal, LlmCall
from analytics.reports.queries import count_versions, merge_sums
from analytics.reports.rollup import roll_up_calls
from analytics.reports.selection import CallSelection
from analytics.reports.tables import build_efficiency_report, build_usage_report
from kernova_site.celery import app
from kernova_site.tasks import roll_up_usage
from tests.service.analytics.factories import make_cache_metrics, make_call, make_task


def select_today():
    return CallSelection(timezone.now().date(), timezone.now().date())


def count_reported_calls():
    report = build_usage_report(select_today(), ["agent"])
    assert sum(row["calls"] for row in report.iter_records()) == report.totals["calls"]
    return report.totals["calls"]


def test_workers_run_the_job():
    assert roll_up_usage.name in app.conf.beat_schedule


def test_a_call_that_settles_after_its_task_ended_and_after_later_calls_is_counted_once(agent):
    cancelled = make_task(agent, "cancelled")
    make_call(cancelled)
    late = make_call(cancelled, status="reserved", cost_usd=0)
    make_call(make_task(agent))
    assert (roll_up_calls(), count_reported_calls()) == (1, 2)
    LlmCall.objects.filter(pk=late.pk).update(status="succeeded", cost_usd=Decimal(1))
    assert (count_reported_calls(), roll_up_calls(), count_reported_calls(), roll_up_calls()) == (3, 2, 3, 0)
    assert build_usage_report(select_today(), ["day"]).totals["cost_usd"] == Decimal("1.00404")


def test_a_task_that_completes_later_adds_its_earlier_calls_to_the_completed_cost(agent):
    task = make_task(agent, "waiting_approval")
    make_call(task)
    assert roll_up_calls() == 0
    assert next(build_efficiency_report(select_today()).iter_records())["completed_task_cost_usd"] is None
    Task.objects.filter(pk=task.pk).update(status="completed")
    assert roll_up_calls() == 1
    assert next(build_efficiency_report(select_today()).iter_records())["completed_task_cost_usd"] == Decimal("0.00202")


def test_a_batch_that_fails_halfway_is_rolled_back(agent):
    def fail_to_mark(execute, sql, *args):
        if sql.startswith('UPDATE "llm_calls"'):
            raise DatabaseError("The connection was lost.")
        return execute(sql, *args)

    make_call(make_task(agent))
    with connection.execute_wrapper(fail_to_mark), pytest.raises(DatabaseError):
        roll_up_calls()
    assert (DayTotal.objects.count(), count_reported_calls(), roll_up_calls(), count_reported_calls()) == (0, 1, 1, 1)


def test_concurrent_workers_roll_up_each_call_once(run_in_background, agent):
    for _ in range(20):
        task = make_task(agent)
        make_call(task)
        make_call(task)
    workers = [run_in_background(roll_up_calls, 2) for _ in range(4)]
    assert sum(worker.result() for worker in workers) == DayTotal.objects.get().attempts == count_reported_calls() == 40


@pytest.mark.parametrize(
    "build_report",
    [lambda: build_usage_report(select_today(), ["agent"]), lambda: build_efficiency_report(select_today())],
)
def test_a_rollup_between_a_reports_queries_changes_no_figure(run_in_background, agent, build_report):
    rolled_up_counts = []

    def roll_up_after_the_rollups_were_read(execute, sql, *args):
        if 'FROM "llm_calls"' in sql and not rolled_up_counts:
            rolled_up_counts.append(run_in_background(roll_up_calls).result())
        return execute(sql, *args)

    make_call(make_task(agent))
    with connection.execute_wrapper(roll_up_after_the_rollups_were_read):
        report = build_report()
    assert (rolled_up_counts, report.totals["calls"], [row["calls"] for row in report.iter_records()]) == ([1], 1, [1])


@pytest.mark.parametrize("is_filtered", [False, True])
def test_reports_on_sqlite_read_the_ledger_only_through_the_index_of_recent_calls(agent, is_filtered):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL plans by the table's size, which the scale benchmark covers.")
    queries = []

    def record_query(execute, sql, params, *args):
        queries.append((sql, params))
        return execute(sql, params, *args)

    make_call(make_task(agent))
    day = timezone.now().date()
    with connection.execute_wrapper(record_query):
        build_efficiency_report(CallSelection(day, day, *(agent.tenant_id, agent.pk) if is_filtered else ()))
        roll_up_calls()
    with connection.cursor() as cursor:
        steps = [
            step[-1]
            for sql, params in queries
            if sql.startswith("SELECT") and 'FROM "llm_calls"' in sql
            for step in cursor.execute(f"EXPLAIN QUERY PLAN {sql}", params).fetchall()
            if " llm_calls" in step[-1] or " agents_task" in step[-1]
        ]
    assert steps
    assert [step for step in steps if not re.search(r"call_not_rolled_up|\((rowid|task_id|id)=\?\)", step)] == []


def test_a_version_counts_in_exactly_the_periods_that_contain_one_of_its_days(agent):
    first, sent = datetime(2027, 1, 1, tzinfo=UTC), {"a": [0, 130], "b": [1, 59, 60, 61], "c": range(5, 125, 7)}
    for prefix, offsets in sent.items():
        for offset in offsets:
            make_call(
                make_task(agent), created_at=first + timedelta(offset), cache_metrics=make_cache_metrics(prefix, "t")
            )
        roll_up_calls()

    for start, length in product(range(0, 131, 3), (0, 4, 70)):
        selection = CallSelection(first.date() + timedelta(start), first.date() + timedelta(start + length))
        expected = sum(any(start <= offset <= start + length for offset in offsets) for offsets in sent.values())
        assert merge_sums(count_versions(selection, None).values())["prefix"] == expected
