"""A task's journal and trajectory in the database, written under the worker's lease."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import orjson
from django.conf import settings
from django.db import transaction

from agents import round_sql
from agents.execution.restores import count_external_write
from agents.execution.task_warnings import LISTED_WARNING_CODES, add_task_warning
from agents.execution.transcripts import remove_shared_parts, restore_shared_parts
from agents.execution.versions import UnreadableState, convert_parse_errors
from agents.lifecycle.approvals import withdraw_call_approvals
from agents.lifecycle.trajectory import build_trace_event
from agents.models import Step, Task, TraceEvent
from common.database import release_connection
from common.outages import retry_on_transient_error
from common.sql import Rows, Statement, commit_statements, execute_statements
from runtime.agent.journal import (
    STATE_VERSION,
    JournalEntry,
    ModelReplied,
    TaskStarted,
    ToolCallCompleted,
    ToolCallStatus,
    WriteIntentRecorded,
    dump_entry,
    load_entry,
)
from runtime.agent.outcomes import Interrupted
from runtime.security.redaction import Redactor

_REFUSAL_STATUSES = (ToolCallStatus.REFUSED, ToolCallStatus.REPEATED)


class LeaseLost(Interrupted):
    """The worker no longer holds the lease: the task was cancelled or claimed by another worker."""


class RequeueRequested(Interrupted):
    """The task must be requeued, because the worker is shutting down or another tenant needs its slot."""


class PausedByStaff(Interrupted):
    """Staff have paused the task's tenant or agent."""


def read_entries(task: Task) -> list[JournalEntry]:
    """Return the task's journal, which is empty after retention. Raise `UnreadableState` for a newer format."""
    description = f"the journal of task {task.pk}"
    if task.min_worker_version > STATE_VERSION:
        raise UnreadableState(description)
    stored_entries = Step.objects.filter(task=task).order_by("position").values_list("entry", flat=True)
    with convert_parse_errors(description):
        entries = list(map(load_entry, stored_entries))
        if not (entries and isinstance(entries[0], TaskStarted)):
            return entries
        started = restore_shared_parts(task, entries[0])
    return [started, *entries[1:]] if started else []


class TaskJournal:
    """Implements `runtime.agent.journal.Journal` on the tables `agents_step` and `agents_traceevent`."""

    def __init__(self, task: Task, redactor: Redactor, should_requeue: Callable[[], bool]) -> None:
        self._task = task
        self._redactor = redactor
        self._should_requeue = should_requeue
        self._entries = read_entries(task) if task.state_version else []
        self._debug = settings.KERNOVA_DEBUG_TRAJECTORIES or task.agent.config.get("debug") is True
        # Written with the next entries, which saves a transaction for each.
        self._events: list[TraceEvent] = []
        # Set inside `commit_with`, which collects the entries that are appended.
        self._collected_entries: list[JournalEntry] | None = None
        self._rule_reads = [round_sql.select_tool_rules(task_id) for task_id in task.lineage]
        # Their rows, if the last write read them and nothing has used them yet.
        self._rule_rows: list[Rows] = []

    def read_tool_rules(self) -> list[Rows]:
        """Return the current tool rules of the task and its ancestors, root first.

        A reply's tool calls are authorized right after it is stored, so its write also reads the rules, in the same
        round trip.
        """
        rows, self._rule_rows = self._rule_rows, []
        return rows or execute_statements(*self._rule_reads)

    def entries(self) -> Sequence[JournalEntry]:
        return self._entries

    def append(self, *entries: JournalEntry) -> None:
        """Store `entries` and the buffered trace events. Raises `LeaseLost` if the lease is lost."""
        if self._collected_entries is None:
            self._commit_entries(entries)
        else:
            self._collected_entries += entries

    def commit_with(self, statements: Sequence[Statement], append_entries: Callable[[], None]) -> list[Rows]:
        """Commit `statements` in one transaction with the entries that `append_entries` passes to `append`.

        The statements must be idempotent, and commit even if the lease is lost. Returns the rows of each.
        """
        entries: list[JournalEntry] = []
        self._collected_entries = entries
        try:
            append_entries()
        finally:
            self._collected_entries = None
        return self._commit_entries(entries, statements) if entries else commit_statements(statements)

    def _commit_entries(self, entries: Sequence[JournalEntry], statements: Sequence[Statement] = ()) -> list[Rows]:
        """Retry on transient database errors, so that neither a paid reply nor the result of a write is lost."""
        attempt_numbers = itertools.count()

        def write_once() -> list[Rows]:
            # An earlier attempt may have committed although its acknowledgement was lost.
            if next(attempt_numbers) and entries and self._is_next_position_stored():
                return execute_statements(*statements) if statements else []
            return self._write_entries(entries, statements)

        results = retry_on_transient_error(write_once)
        self._entries += entries
        self._events = []
        if any(isinstance(entry, WriteIntentRecorded) for entry in entries):
            retry_on_transient_error(count_external_write)
        return results

    def _is_next_position_stored(self) -> bool:
        """Return whether the next journal position is stored and this worker still holds the lease.

        Without the lease, the row could be another worker's.
        """
        steps = Step.objects.filter(task=self._task, task__lease_token=self._task.lease_token)
        return steps.filter(position=len(self._entries)).exists()

    def _write_entries(self, entries: Sequence[JournalEntry], statements: Sequence[Statement]) -> list[Rows]:
        task = self._task
        refused_calls = [
            (entry.call_index,) if entry.script_index is None else (entry.script_index, entry.call_index)
            for entry in entries
            if isinstance(entry, ToolCallCompleted) and entry.status in _REFUSAL_STATUSES
        ]
        has_new_calls = any(isinstance(entry, ModelReplied) and entry.message.calls for entry in entries)
        writes = [*statements, round_sql.lock_leased_task(task), *self._build_writes(entries)]
        with transaction.atomic(savepoint=False) if refused_calls else nullcontext():
            results = execute_statements(*writes, *(self._rule_reads if has_new_calls else ()))
            is_lease_held = bool(results[len(statements)])
            if is_lease_held and refused_calls:
                withdraw_call_approvals(task, refused_calls, self._redactor)
        if not is_lease_held:
            raise LeaseLost
        self._rule_rows = results[len(writes) :]
        return results[: len(statements)]

    def _build_writes(self, entries: Sequence[JournalEntry]) -> Iterator[Statement]:
        task = self._task
        if entries and task.lost_leases:
            yield round_sql.reset_lost_leases(task)
        for position, entry in enumerate(entries, len(self._entries)):
            if isinstance(entry, TaskStarted):
                yield round_sql.set_state_version(task, STATE_VERSION)
                entry = remove_shared_parts(task, entry)
            yield round_sql.insert_step(task, position, dump_entry(entry))
        for event in self._events:
            yield round_sql.insert_trace_event(task, event)

    def atomic(self) -> AbstractContextManager[object]:
        return transaction.atomic()

    def checkpoint(self) -> None:
        """Raise `RequeueRequested` if the worker must requeue the task.

        It does not query for cancellation: the journal write or reservation before each call already raises
        `LeaseLost`.
        """
        if self._should_requeue():
            raise RequeueRequested

    def release_pooled_resources(self) -> None:
        """Release the database connection, so that none is held while the task waits for a model or a tool."""
        release_connection()

    def record_trace_event(self, event: str, data: Mapping[str, Any]) -> None:
        data = dict(data)
        if (request := data.pop("request", None)) and self._debug:
            data["request"] = orjson.loads(orjson.dumps(request))
        self._events.append(build_trace_event(self._task, event, data, self._redactor))
        if event == "warning" and data["code"] in LISTED_WARNING_CODES:
            add_task_warning(self._task, data["code"], data["message"], self._redactor)

    def flush_trace_events(self) -> None:
        """Store the buffered trace events. The caller must hold the task's lease and row lock."""
        TraceEvent.objects.bulk_create(self._events)
        self._events = []
