"""Queries for a selection's sums and distinct counts. Call them inside one `use_read_snapshot` block."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import Count, Q, QuerySet, Sum, TextField
from django.db.models.functions import Cast

from analytics.models import AgentTotal, CarriedTasks, DayTotal, LlmCall, SeenVersion, UserTotal
from analytics.reports.blocks import build_block_filter, build_days_sent_filter
from analytics.reports.measures import GROUP_COLUMNS, GroupKey, filter_user_calls, iter_sent_versions, sum_calls
from analytics.reports.selection import CallSelection

_VERSION_KINDS = ("prefix", "tools")
# Without more `work_mem`, grouping all agents' rows spills to disk. These queries are too short to gain from parallel
# workers or JIT.
_BEGIN_ON_POSTGRESQL = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; "
    "SET LOCAL work_mem = '32MB'; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL jit = off"
)


class Sums(dict[str, int]):
    """Sums by name. A missing name has the value 0."""

    def __missing__(self, name: str) -> int:
        return 0

    def add(self, amounts: Iterable[tuple[str, int | None]]) -> None:
        for name, amount in amounts:
            self[name] += amount or 0


@contextmanager
def use_read_snapshot() -> Iterator[None]:
    """Run the enclosed queries on one database snapshot, so that a call rolled up between two of them is counted once.

    `atomic` is unsuitable: it takes SQLite's write lock, and on PostgreSQL each statement would get a new snapshot.
    """
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else _BEGIN_ON_POSTGRESQL)
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def _filter_calls_not_rolled_up(selection: CallSelection) -> QuerySet[LlmCall]:
    """Return the selected calls that are not rolled up. The lookups keep the query planner from scanning the period by
    another index.
    """
    lookups = {name.replace("tenant", "agent__tenant"): value for name, value in selection.lookups.items()}
    recent = LlmCall.objects.filter(pk__in=LlmCall.objects.filter(rolled_up=False).values("pk"))
    return recent.filter(created_at__date__range=(selection.start, selection.end), **lookups)


def _build_user_filter(selection: CallSelection) -> Q:
    return Q(user=selection.user) if selection.user else Q()


def _filter_rollups(selection: CallSelection, keys: Sequence[str]) -> QuerySet[Any]:
    period = selection.start, selection.end
    rows: QuerySet[Any]
    if selection.user or "user" in keys:
        rows = UserTotal.objects.filter(_build_user_filter(selection), **selection.lookups)
    elif {"tenant_id", "agent_id"} & {*keys, *selection.lookups}:
        rows = AgentTotal.objects.filter(**selection.lookups)
    else:
        return DayTotal.objects.filter(day__range=period, **selection.lookups)
    return rows.filter(days=1, day__range=period) if "day" in keys else rows.filter(build_block_filter(*period))


def query_sums(selection: CallSelection, keys: Sequence[str], names: Collection[str]) -> dict[GroupKey, Sums]:
    # Cast to text, because PostgreSQL returns these sums as decimals, which are slow to load.
    sums = {f"{name}_sum": Cast(Sum(name), TextField()) for name in names}
    stored = _filter_rollups(selection, keys).values_list(*keys).annotate(**sums)
    key_length = len(keys)
    sums_by_key = {row[:key_length]: Sums(zip(names, map(int, row[key_length:]), strict=True)) for row in stored}
    calls = _filter_calls_not_rolled_up(selection)
    if selection.user or "user" in keys:
        calls = filter_user_calls(calls).filter(_build_user_filter(selection))
    for row in sum_calls(calls, keys, names):
        sums_by_key.setdefault(row[:key_length], Sums()).add(zip(names, row[key_length:], strict=True))
    return sums_by_key


def query_sums_by_user(selection: CallSelection, keys: Sequence[str], names: Collection[str]) -> dict[GroupKey, Sums]:
    """Group by `keys` and then by user. The user "" gets the rest of each group, so the rows add up to the ledger."""
    sums_by_key = query_sums(selection, [*keys, "user"], names)
    remainders = query_sums(selection, keys, names)
    for key, sums in sums_by_key.items():
        remainder = remainders[key[:-1]]
        for name, amount in sums.items():
            remainder[name] -= amount
    return sums_by_key | {(*key, ""): sums for key, sums in remainders.items() if any(sums.values())}


def merge_sums(parts: Iterable[Sums]) -> Sums:
    merged = Sums()
    for part in parts:
        merged.add(part.items())
    return merged


def count_carried_tasks(selection: CallSelection) -> Counter[GroupKey]:
    """Count, per group, the rolled-up completed tasks that began before the period and continued in it."""
    rows = CarriedTasks.objects.filter(previous_day__lt=selection.start, day__range=(selection.start, selection.end))
    return Counter({row[:-1]: row[-1] for row in rows.values_list(*GROUP_COLUMNS).annotate(Sum("tasks"))})


def count_versions(selection: CallSelection, agents: Collection[UUID] | None) -> dict[GroupKey, Sums]:
    """Count each group's distinct versions by kind, for `agents` or, if it is None, for all agents."""
    lookups = {name: value for name, value in selection.lookups.items() if name in GROUP_COLUMNS}
    stored = all_agent_versions = SeenVersion.objects.filter(
        build_days_sent_filter(selection.start, selection.end), **lookups
    )
    calls = _filter_calls_not_rolled_up(selection)
    if agents is not None:
        stored, calls = stored.filter(agent_id__in=agents), calls.filter(agent__in=agents)
    # Count in the database, because an agent may have a new prefix for every task.
    distinct = {kind: Count("digest", distinct=True, filter=Q(kind=kind)) for kind in _VERSION_KINDS}
    counts: dict[GroupKey, Sums] = defaultdict(Sums)
    for row in stored.values_list(*GROUP_COLUMNS).annotate(**distinct):
        counts[row[: len(GROUP_COLUMNS)]].update(zip(_VERSION_KINDS, row[len(GROUP_COLUMNS) :], strict=True))
    recent = {(*group, kind, digest) for group, kind, digest in iter_sent_versions(calls, GROUP_COLUMNS)}
    # Not `stored`: with two lists of agents, PostgreSQL would search the index for every pair.
    stored_recent_versions = all_agent_versions.filter(
        agent_id__in={version[0] for version in recent}, digest__in={version[-1] for version in recent}
    )
    for *group, kind, _ in recent.difference(stored_recent_versions.values_list(*GROUP_COLUMNS, "kind", "digest")):
        counts[tuple(group)][kind] += 1
    return counts
