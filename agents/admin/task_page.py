"""Builds the context of a task's page, which polls every second and receives only the panels that changed."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from django import forms
from django.db.models import Q
from django.utils import timezone
from django.utils.http import urlencode

from agents.admin.pages import render_approval_arguments
from agents.lifecycle import trajectory
from agents.lifecycle.retry_chain import find_retry
from agents.models import Approval, Task, TraceEvent
from agents.models.approvals import ApprovalStatus
from common.admin.base import format_visible_json, render_json_block
from common.forms import LengthLimitedForm
from runtime.catalogue.pricing import format_usd
from runtime.scripts.tool import RUN_SCRIPT
from runtime.security.redaction import Redactor
from runtime.text.strings import compute_digest, truncate_text
from tenants.redaction import build_tenant_redactor

_GOAL_PREVIEW_CHARACTERS = 90
_MAX_BLOCK_CHARACTERS = 20_000
_MAX_TURN_EVENTS = 200
_TITLES = {
    "model_request": "Model call",
    "script_started": "Script",
    "child_spawned": "Sub-agent started",
    "child_finished": "Sub-agent ended",
}
_WARNING_EVENT_TYPES = ("model_skipped", "warning", "worker_lost", "postponed", "approval_requested", "output_rejected")
# Event fields that are rendered as collapsible blocks. The other fields are rendered inline.
_BLOCK_FIELDS = ("goal", "text", "message", "error", "arguments", "edited_arguments", "result", "request")
_HEADING_FIELDS = ("model", "tool", "name", "child", "status", "approval_id", "script")
_MODEL_CALL_FIELDS = (
    "provider", "served_model", "latency_ms", "billing", "cost_usd", "held_usd", "input_tokens", "cache_read_tokens",
    "cache_write_tokens", "output_tokens", "max_output_tokens", "phase", "reason", "complete", "round",
)  # fmt: skip


class PollCursorForm(LengthLimitedForm, forms.Form):
    """The state of the polling page: the id of its last event, and the digests of its panels."""

    after = forms.IntegerField(min_value=0, max_value=2**63 - 1)
    summary = forms.CharField(required=False)
    approvals = forms.CharField(required=False)


def build_page_updates(task: Task, after: int = 0, summary: str = "", approvals: str = "") -> dict[str, Any]:
    """Return the context for whatever changed since the cursor arguments, or an empty dict if nothing did."""
    tree = _load_tree(task)
    subtree = [node for node in tree if task.pk in node.lineage]
    pending = _list_pending_approvals(subtree)
    events = trajectory.read_event_batch(task.pk, after)
    cursor: dict[str, int | str] = {
        "after": events[-1].pk if events else after,
        "summary": compute_digest(*(f"{node.pk}{node.status}{node.model_calls}{_may_change(node)}" for node in tree)),
        "approvals": compute_digest("pending", *(str(approval.pk) for approval in pending)),
    }
    if cursor == {"after": after, "summary": summary, "approvals": approvals}:
        return {}
    has_more_events = len(events) == trajectory.EVENT_BATCH_SIZE
    return {
        "task": task,
        "events": [_build_timeline_entry(event, task) for event in events],
        "summary": cursor["summary"] != summary and _build_summary(tree, subtree),
        "approvals_changed": cursor["approvals"] != approvals,
        "approvals": _render_approval_arguments(pending, task),
        "cursor": urlencode(cursor),
        "has_more_events": has_more_events,
        "should_poll": has_more_events or any(map(_may_change, tree)),
    }


def build_turn_context(task: Task, redactor: Redactor) -> dict[str, Any]:
    """Return the context for `task` as a turn of a chat: its tool calls, the text before them, and its approvals."""
    tree = _load_tree(task) if not task.is_final else []
    pending = _list_pending_approvals([node for node in tree if task.pk in node.lineage])
    latest_events = task.trace.filter(type__in=("model_request", "tool_call")).order_by("-id")[:_MAX_TURN_EVENTS]
    steps = [
        _build_timeline_entry(event, task) | {"id": event.pk}
        for event in reversed(latest_events)
        if event.type == "tool_call" or event.data.get("tool_calls")
    ]
    cost = format_usd(task.tree_cost_usd)
    versions = task.status, cost, _may_change(task), [step["id"] for step in steps], [row.pk for row in pending]
    return {
        "task": task,
        "goal": redactor.preview_text(task.goal, _MAX_BLOCK_CHARACTERS),
        "steps": steps,
        "approvals": _render_approval_arguments(pending, task) if pending else [],
        "cost": cost,
        "may_change": _may_change(task),
        "digest": compute_digest(*map(str, versions)),
    }


def _list_pending_approvals(tasks: list[Task]) -> list[Approval]:
    return list(Approval.objects.filter(task__in=tasks, status=ApprovalStatus.PENDING).order_by("created_at"))


def _may_change(task: Task) -> bool:
    """Return whether `task` is active or leased: a cancelled task's worker still reports its in-flight call."""
    return not task.is_final or bool(task.lease_expires_at and task.lease_expires_at > timezone.now())


def add_goal_previews(tasks: Iterable[Any]) -> None:
    get_redactor = cache(build_tenant_redactor)
    for task in tasks:
        task.goal_preview = " ".join(
            get_redactor(task.tenant_id).preview_text(task.goal, _GOAL_PREVIEW_CHARACTERS).split()
        )


def _load_tree(task: Task) -> list[Task]:
    """Return all the tasks under the root of `task`, in depth-first order."""
    root_id = task.lineage[0]
    rows = list(
        Task.objects.filter(Q(pk=root_id) | Q(root=root_id)).defer("goal", "result", "context").order_by("created_at")
    )
    positions = {node.pk: position for position, node in enumerate(rows)}
    return sorted(rows, key=lambda node: [positions[pk] for pk in node.lineage])


def _build_summary(tree: list[Task], subtree: list[Task]) -> dict[str, Any]:
    # Read again after the digest was computed, so that the panel is never older than its digest.
    rows = Task.objects.select_related("tenant", "agent").defer("context").in_bulk([node.pk for node in tree])
    task, nodes = rows[subtree[0].pk], [rows[node.pk] for node in tree]
    add_goal_previews(nodes)
    redactor = build_tenant_redactor(task.tenant_id)
    return {
        "task": task,
        "goal": redactor.preview_text(task.goal, _MAX_BLOCK_CHARACTERS),
        "result": redactor.redact_text(task.result),
        "cost": format_usd(task.cost_usd),
        "estimated_cost": format_usd(task.estimated_cost_usd),
        "held": format_usd(task.held_usd),
        "tree_cost": format_usd(task.tree_cost_usd),
        "budget": None if task.budget_usd is None else format_usd(task.budget_usd),
        "duration": None if task.duration_ms is None else _format_duration(task.duration_ms / 1000),
        "retry": task.error_code and find_retry(task),
        "cancellable": any(not node.is_final for node in subtree),
        "tree": [(node, format_usd(node.cost_usd)) for node in nodes] if len(nodes) > 1 else [],
    }


def _render_approval_arguments(approvals: list[Approval], task: Task) -> list[tuple[Approval, str, bool]]:
    """Return each approval, its redacted arguments as HTML, and whether redaction left them unchanged.

    The page offers approval only if they are unchanged, so that nobody approves arguments that they cannot see.
    """
    redactor = build_tenant_redactor(task.tenant_id)
    redacted = ((approval, redactor.redact_json(approval.arguments)) for approval in approvals)
    return [
        (approval, render_approval_arguments(approval), True)
        if arguments == approval.arguments
        else (approval, render_json_block(arguments), False)
        for approval, arguments in redacted
    ]


def _build_timeline_entry(event: TraceEvent, task: Task) -> dict[str, Any]:
    data, is_model_call = event.data, event.type == "model_request"
    title = _TITLES.get(event.type) or event.type.replace("_", " ").capitalize()
    block_fields = ("code",) if event.type == "script_started" else _BLOCK_FIELDS
    if event.type == "tool_call" and data.get("tool") == RUN_SCRIPT and data.get("status") in ("ok", "error"):
        # Its code is already on the page, above its calls.
        title, block_fields = "Script result", ("result",)
    rendered_fields = (*block_fields, *_BLOCK_FIELDS, *_HEADING_FIELDS, *(_MODEL_CALL_FIELDS if is_model_call else ()))
    details = {
        name: value
        for name, value in data.items()
        if name not in rendered_fields and value not in (None, False, "", [])
    }
    return {
        "type": event.type,
        "at": event.at,
        "elapsed": _format_duration((event.at - task.created_at).total_seconds()),
        "title": title,
        "subject": data.get("model") or data.get("tool") or data.get("name"),
        "data": data,
        "tone": "warn" if event.type in _WARNING_EVENT_TYPES or (is_model_call and data.get("reason")) else "",
        "details": [(name.replace("_", " "), _format_detail(value)) for name, value in details.items()],
        "blocks": [
            (name, truncate_text(_format_block(data[name]), _MAX_BLOCK_CHARACTERS))
            for name in block_fields
            if data.get(name)
        ],
    }


def _format_detail(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else "yes" if value is True else str(value)


def _format_block(value: Any) -> str:
    return value if isinstance(value, str) else format_visible_json(value)


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7_200 else f"{seconds / 3_600:.1f} h"
