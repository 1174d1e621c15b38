import uuid

from django.db import models

from agents.models.tasks import Task
from tenants.models import Tenant


class ApprovalStatus(models.TextChoices):
    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    EXPIRED = "expired"
    # The task ended, or the call could no longer run, before anyone decided.
    CANCELLED = "cancelled"


class Approval(models.Model):
    """Permission to execute one tool call once."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False, verbose_name="organisation")
    task = models.ForeignKey(Task, models.CASCADE, related_name="approvals", db_index=False)
    call_key = models.CharField(max_length=50)
    tool = models.CharField(max_length=300)
    # For display, with stored secrets masked. `call_digest` is computed from the exact tool name and arguments.
    arguments = models.JSONField()
    call_digest = models.CharField(max_length=64)
    # The tool's JSON Schema, and the approver's replacement for `arguments`.
    parameters = models.JSONField(null=True, blank=True)
    edited_arguments = models.JSONField(null=True, blank=True)
    rule = models.TextField("why it needs approval")
    in_doubt = models.BooleanField("may already have happened", default=False)
    status = models.CharField(max_length=10, choices=ApprovalStatus, default=ApprovalStatus.PENDING)
    reason = models.TextField(blank=True, help_text="Given with the decision. The model sees it after a denial.")
    decided_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()
    decided_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["task", "call_key", "call_digest"], name="one_approval_per_call")
        ]
        indexes = [
            models.Index(fields=["tenant", "created_at"], name="approval_by_tenant"),
            models.Index(fields=["tenant", "status", "created_at"], name="approval_by_tenant_status"),
            models.Index(fields=["created_at"], name="approval_by_time"),
            models.Index(fields=["status", "expires_at"], name="approval_by_status"),
        ]

    def __str__(self) -> str:
        return self.tool
