from django.core.serializers.json import DjangoJSONEncoder
from django.db import models

from tenants.models.tenant import Tenant


class ActorKind(models.TextChoices):
    PERSON = "person"
    KEY = "key"
    TOOL = "tool"
    SYSTEM = "system"


class AuditEntry(models.Model):
    """One change. Actor and object are plain text, so the entry outlives both."""

    tenant = models.ForeignKey(
        Tenant, models.CASCADE, null=True, related_name="audit_entries", verbose_name="organisation"
    )
    actor_kind = models.CharField(max_length=10, choices=ActorKind)
    actor_id = models.CharField(max_length=64, blank=True)
    actor_name = models.CharField(max_length=200)
    action = models.CharField(max_length=50)
    object_type = models.CharField(max_length=100)
    object_id = models.CharField(max_length=64)
    object_name = models.CharField(max_length=200)
    before = models.JSONField(null=True, encoder=DjangoJSONEncoder)
    after = models.JSONField(null=True, encoder=DjangoJSONEncoder)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "audit log"
        indexes = [
            models.Index(fields=["object_id", "object_type"], name="audit_by_object"),
            models.Index(fields=["object_type", "id"], name="audit_by_type"),
            models.Index(fields=["tenant", "object_type", "id"], name="audit_by_tenant_type"),
            models.Index(fields=["actor_kind", "id"], name="audit_by_actor_kind"),
            models.Index(fields=["tenant", "actor_kind", "id"], name="audit_by_tenant_actor_kind"),
        ]

    def __str__(self) -> str:
        return f"{self.actor_name} {self.action} {self.object_name}"
