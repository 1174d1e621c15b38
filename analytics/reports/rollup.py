"""Adds the calls of finished tasks, and the settled calls without a task, to the rollups.

All of a task's calls are added together, once the task has finished and every call is settled. They are marked
`rolled_up` in the same transaction, so reports count each call exactly once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby, pairwise
from typing import Any
from uuid import UUID

from django.db import connection, models, transaction
from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from agents.models import JobTurn, Task
from agents.models.tasks import FINAL_STATUSES
from analytics.models import AgentTotal, CarriedTasks, DayTotal, LlmCall, SeenVersion, UserTotal
from analytics.models.ledger import CallStatus
from analytics.reports.blocks import get_day_bit, list_blocks_containing
from analytics.reports.measures import (
    COMPLETED,
    GROUP_COLUMNS,
    SUMS,
    USAGE_SUMS,
    GroupKey,
    filter_settled_calls,
    filter_user_calls,
    iter_sent_versions,
    sum_calls,
)

# Small, so that a batch holds SQLite's write lock only briefly.
BATCH_SIZE = 1_000
_LOCK_NAME = "rollup_lock"


def roll_up_calls(batch_size: int = BATCH_SIZE) -> int:
    """Roll up all ready calls and return their count. Stop early if another worker holds the rollup lock."""
    total_count = 0
    while _filter_ready_calls().exists() and (batch_count := _roll_up_batch(batch_size)):
        total_count += batch_count
    return total_count


def _filter_ready_calls() -> QuerySet[LlmCall]:
    in_flight = LlmCall.objects.filter(status=CallStatus.RESERVED, task__isnull=False).values("task")
    # A correlated subquery, because with a join SQLite would start by scanning all finished tasks.
    task_status = Subquery(Task.objects.filter(pk=OuterRef("task")).values("status"))
    recent = LlmCall.objects.filter(rolled_up=False).alias(task_status=task_status)
    task_is_finished = Q(task_status__in=FINAL_STATUSES) & ~Q(task__in=in_flight)
    return recent.filter(task_is_finished | (Q(task=None) & ~Q(status=CallStatus.RESERVED))).order_by("pk")


def acquire_rollup_lock(*, skip_locked: bool) -> bool:
    JobTurn.objects.get_or_create(name=_LOCK_NAME, defaults={"due_at": timezone.now()})
    return bool(JobTurn.objects.select_for_update(skip_locked=skip_locked).filter(name=_LOCK_NAME).first())


@transaction.atomic
def delete_user_totals(tenant_id: UUID, user: str) -> int:
    """Delete the totals of `user`, whose spend then counts as no user's. First remove it from its tasks and calls."""
    # A batch in progress may have read them before that.
    acquire_rollup_lock(skip_locked=False)
    return UserTotal.objects.filter(tenant=tenant_id, user=user).delete()[0]


@transaction.atomic
def _roll_up_batch(batch_size: int) -> int:
    if not acquire_rollup_lock(skip_locked=True):
        return 0
    ready_calls = _filter_ready_calls().values_list("pk", "task")[:batch_size]
    task_ids = {task_id for _, task_id in ready_calls if task_id}
    taskless_call_ids = [call_id for call_id, task_id in ready_calls if not task_id]
    calls = LlmCall.objects.filter(Q(task__in=task_ids) | Q(pk__in=taskless_call_ids), rolled_up=False)
    add_to_rollups(calls)
    return calls.update(rolled_up=True)


def add_to_rollups(calls: QuerySet[LlmCall]) -> None:
    """Add `calls` to the rollups. They must be settled, and include all or none of each task's calls."""
    started_counts, carried_counts = _count_completed_tasks(calls)
    _add_sums(calls, started_counts)
    _add_user_sums(calls)
    _upsert_totals(
        CarriedTasks,
        ("day", "previous_day", *GROUP_COLUMNS),
        {key: [tasks] for key, tasks in carried_counts.items()},
        ["tasks"],
    )
    day_masks: dict[GroupKey, list[int]] = defaultdict(lambda: [0])
    for (day, *group), kind, digest in iter_sent_versions(calls, ("day", *GROUP_COLUMNS)):
        first_day, bit = get_day_bit(day)
        day_masks[first_day, *group, kind, digest][0] |= bit
    _upsert_totals(SeenVersion, ("day", *GROUP_COLUMNS, "kind", "digest"), day_masks, ["days_sent"], operator="|")


def _count_completed_tasks(calls: QuerySet[LlmCall]) -> tuple[Counter[GroupKey], Counter[GroupKey]]:
    """Count completed tasks per group: by their first day, and by each pair of successive days with a call."""
    started_counts: Counter[GroupKey] = Counter()
    carried_counts: Counter[GroupKey] = Counter()
    columns = ("task_id", *GROUP_COLUMNS, "day")
    rows = filter_settled_calls(calls).filter(COMPLETED).values_list(*columns).order_by(*columns).distinct()
    for (_, *group), task_rows in groupby(rows, lambda row: row[:-1]):
        days = [row[-1] for row in task_rows]
        started_counts[days[0], *group] += 1
        carried_counts.update((day, previous, *group) for previous, day in pairwise(days))
    return started_counts, carried_counts


def _add_sums(calls: QuerySet[LlmCall], started_counts: Counter[GroupKey]) -> None:
    day_rows, agent_rows = defaultdict(list), defaultdict(list)
    for day, tenant, agent, model, phase, *raw_sums in sum_calls(calls, ("day", "tenant_id", *GROUP_COLUMNS), SUMS):
        sums = [value or 0 for value in raw_sums]
        day_rows[day, model, phase].append(sums)
        for block in list_blocks_containing(day):
            agent_rows[*block, agent, model, phase, tenant].append([*sums, started_counts[day, agent, model, phase]])
    _upsert_totals(DayTotal, ("day", "model", "phase"), _sum_columns(day_rows), [*SUMS])
    _upsert_totals(
        AgentTotal, ("days", "day", *GROUP_COLUMNS, "tenant_id"), _sum_columns(agent_rows), [*SUMS, "completed_tasks"]
    )


def _add_user_sums(calls: QuerySet[LlmCall]) -> None:
    """Sum and insert in one statement. There can be more rows than calls, which is too many to pass through Python."""
    user_calls, keys = filter_user_calls(calls), ("tenant_id", "user", *GROUP_COLUMNS)
    days = filter_settled_calls(user_calls).values_list("day", flat=True).distinct()
    blocks: list[tuple[Any, ...]] = [(day, *block) for day in days for block in list_blocks_containing(day)]
    if not blocks:
        return
    daily_sql, daily_params = sum_calls(user_calls, ("day", *keys), USAGE_SUMS).query.sql_with_params()
    key_columns, sum_columns = ", ".join(_quote_columns(UserTotal, keys)), _quote_columns(UserTotal, USAGE_SUMS)
    select = f"""
        WITH daily (day, {key_columns}, {", ".join(sum_columns)}) AS ({daily_sql}),
            blocks (day, days, first_day) AS (VALUES {", ".join(["(%s, %s, %s)"] * len(blocks))})
        SELECT days, first_day, {key_columns}, {", ".join(f"COALESCE(SUM({column}), 0)" for column in sum_columns)}
        FROM daily JOIN blocks USING (day)
        GROUP BY days, first_day, {key_columns}
    """
    with connection.cursor() as cursor:
        statement = _build_upsert(UserTotal, ("days", "day", *keys), [*USAGE_SUMS], select)
        cursor.execute(statement, [*daily_params, *chain.from_iterable(blocks)])


def _sum_columns(parts: Mapping[Any, list[list[int]]]) -> dict[GroupKey, list[int]]:
    return {key: [*map(sum, zip(*rows, strict=True))] for key, rows in parts.items()}


def _upsert_totals(
    table: type[models.Model],
    keys: Sequence[str],
    rows: Mapping[GroupKey, Iterable[int]],
    sums: Sequence[str],
    operator: str = "+",
) -> None:
    placeholders = ", ".join(["%s"] * (len(keys) + len(sums)))
    statement = _build_upsert(table, keys, sums, f"VALUES ({placeholders})", operator)
    options: Any = table._meta
    fields = [options.get_field(key) for key in keys]
    with connection.cursor() as cursor:
        values = [
            [*(field.get_db_prep_value(part, cursor.db) for field, part in zip(fields, key, strict=True)), *amounts]
            for key, amounts in rows.items()
        ]
        cursor.executemany(statement, values)


def _build_upsert(
    table: type[models.Model], keys: Sequence[str], sums: Sequence[str], rows_sql: str, operator: str = "+"
) -> str:
    """Return SQL that inserts rows, or combines them with existing ones using `operator`.

    The ORM's upsert can only overwrite.
    """
    options: Any = table._meta
    name = connection.ops.quote_name(options.db_table)
    additions = (f"{column} = {name}.{column} {operator} excluded.{column}" for column in _quote_columns(table, sums))
    return (
        f"INSERT INTO {name} ({', '.join(_quote_columns(table, [*keys, *sums]))}) {rows_sql} "
        f"ON CONFLICT ({', '.join(_quote_columns(table, options.constraints[0].fields))}) "
        f"DO UPDATE SET {', '.join(additions)}"
    )


def _quote_columns(table: type[models.Model], field_names: Iterable[str]) -> list[str]:
    options: Any = table._meta
    return [connection.ops.quote_name(options.get_field(field_name).column) for field_name in field_names]
