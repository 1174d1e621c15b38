"""Requests, decides, withdraws and expires approvals of tool calls."""

import json
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from agents.lifecycle import trajectory, transitions
from agents.lifecycle.edited_arguments import restore_unchanged_values, validate_edit
from agents.lifecycle.outbox import publish_task_event
from agents.models import Approval, Task
from agents.models.approvals import ApprovalStatus
from agents.models.tasks import EventType, TaskStatus
from common.errors import Conflict
from runtime.security.redaction import Redactor
from runtime.text.strings import compute_digest, truncate_text
from runtime.tools.approvals import ApprovalRequest, Verdict
from tenants import audit
from tenants.audit import Actor
from tenants.redaction import build_tenant_redactor

MAX_REASON_CHARACTERS = 2_000
_DENIAL_MESSAGES = {
    ApprovalStatus.EXPIRED: "Nobody decided in time.",
    ApprovalStatus.CANCELLED: "The request was withdrawn.",
}


def request_approval(task: Task, request: ApprovalRequest, lifetime_seconds: float, redactor: Redactor) -> Verdict:
    """Get or create the approval for `request`, and return its verdict. The caller must hold the task's row lock."""
    approval, created = Approval.objects.get_or_create(
        task=task,
        call_key=request.key,
        call_digest=compute_digest(request.tool, request.arguments, length=64),
        defaults={
            "tenant_id": task.tenant_id,
            "tool": truncate_text(request.tool, 300),
            "arguments": redactor.redact_known_secrets(json.loads(request.arguments)),
            "parameters": dict(request.parameters),
            "rule": request.reason,
            "in_doubt": request.in_doubt,
            "expires_at": timezone.now() + timedelta(seconds=lifetime_seconds),
        },
    )
    if created:
        event_data = _build_event_data(approval) | {"arguments": approval.arguments}
        event_data |= {
            "rule": approval.rule,
            "in_doubt": approval.in_doubt,
            "expires_at": approval.expires_at.isoformat(),
        }
        trajectory.record_event(task, "approval_requested", event_data, redactor)
        publish_task_event(task, EventType.APPROVAL_NEEDED, event_data)
    if approval.edited_arguments is not None:
        original = json.loads(request.arguments)
        arguments = restore_unchanged_values(approval.edited_arguments, approval.arguments, original)
        return Verdict("approved", arguments=arguments)
    if approval.status in (ApprovalStatus.PENDING, ApprovalStatus.APPROVED):
        return Verdict("pending" if approval.status == ApprovalStatus.PENDING else "approved")
    reason = f"The reason given: {approval.reason}" if approval.reason else ""
    return Verdict("denied", _DENIAL_MESSAGES.get(ApprovalStatus(approval.status), reason))


@transaction.atomic
def decide_approval(
    actor: Actor, approval: Approval, status: ApprovalStatus, reason: str = "", arguments: dict[str, Any] | None = None
) -> Approval:
    """Record the decision `status` and requeue the task. Raise `Conflict` if `approval` is decided or expired.

    `arguments` replace those of an approved call.
    """
    redactor = build_tenant_redactor(approval.tenant_id)
    edit = {}
    if status == ApprovalStatus.APPROVED and arguments is not None and arguments != approval.arguments:
        validate_edit(approval, arguments, redactor)
        edit = {"edited_arguments": arguments}
    task = transitions.lock_lineage(approval.task)
    approval.refresh_from_db()
    now = timezone.now()
    is_expired = approval.expires_at <= now and status != ApprovalStatus.EXPIRED
    if approval.status != ApprovalStatus.PENDING or is_expired:
        state = ApprovalStatus.EXPIRED if approval.status == ApprovalStatus.PENDING else approval.status
        raise Conflict(f"This approval is already {state}.", code="approval_decided")
    reason = redactor.redact_known_secrets(reason)
    decision = {"status": status, "reason": reason, "decided_by": truncate_text(actor.name, 200)}
    Approval.objects.filter(pk=approval.pk).update(**decision, **edit, decided_at=now)
    approval.refresh_from_db()
    audit.record_change(
        actor, status, approval, before={"status": ApprovalStatus.PENDING}, after=decision | {"is_edited": bool(edit)}
    )
    trajectory.record_event(task, "approval_decided", _build_event_data(approval) | decision | edit, redactor)
    if task.status == TaskStatus.WAITING_APPROVAL:
        transitions.requeue_task(task)
    return approval


def withdraw_call_approvals(task: Task, call_paths: Collection[tuple[int, ...]], redactor: Redactor) -> None:
    """Cancel the approvals of the calls at `call_paths` within the latest round, and of the calls that they made.

    The caller must hold the task's row lock.
    """
    # `Approval.call_key` is the `CallId`, then the intent count. Only the latest round can have pending approvals.
    paths_pattern = "|".join(r"\.".join(map(str, path)) for path in call_paths)
    pending = _filter_pending_approvals(task).filter(call_key__regex=rf"^[0-9]+\.({paths_pattern})\.")
    _withdraw_approvals(task, pending, redactor)


def reconcile_pending_approvals(task: Task, awaited_keys: Collection[str], redactor: Redactor) -> bool:
    """Cancel the pending approvals that are not in `awaited_keys`, and return whether all of `awaited_keys` are
    pending.

    The caller must hold the task's row lock.
    """
    _withdraw_approvals(task, _filter_pending_approvals(task).exclude(call_key__in=awaited_keys), redactor)
    return _filter_pending_approvals(task).count() == len(awaited_keys)


def _filter_pending_approvals(task: Task) -> QuerySet[Approval]:
    return Approval.objects.filter(task=task, status=ApprovalStatus.PENDING)


def _withdraw_approvals(task: Task, pending: QuerySet[Approval], redactor: Redactor) -> None:
    for approval in pending:
        approval.status = ApprovalStatus.CANCELLED
        approval.save(update_fields=["status"])
        decision = {"status": approval.status, "reason": "The call can no longer run.", "decided_by": ""}
        trajectory.record_event(task, "approval_decided", _build_event_data(approval) | decision, redactor)


def _build_event_data(approval: Approval) -> dict[str, Any]:
    return {"approval_id": str(approval.pk), "tool": approval.tool}


def expire_approvals() -> None:
    expired_approvals = Approval.objects.filter(status=ApprovalStatus.PENDING, expires_at__lte=timezone.now())
    for approval in expired_approvals.prefetch_related("task")[:500]:
        with suppress(Conflict):
            decide_approval(Actor.from_system("expiry"), approval, ApprovalStatus.EXPIRED)
