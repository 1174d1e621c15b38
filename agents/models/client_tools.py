from django.db import models

from agents.models.tasks import Task


class ClientCallStatus(models.TextChoices):
    PENDING = "pending"
    ANSWERED = "answered"
    EXPIRED = "expired"


class ClientToolCall(models.Model):
    """A call that the task's caller runs, and the result that it posted. The worker copies that to the journal."""

    task = models.ForeignKey(Task, models.CASCADE, related_name="client_calls", db_index=False)
    call_id = models.CharField(max_length=100)
    name = models.CharField(max_length=64)
    # JSON as text, because PostgreSQL's JSON type would reorder keys.
    arguments = models.TextField()
    status = models.CharField(max_length=10, choices=ClientCallStatus, default=ClientCallStatus.PENDING)
    content = models.TextField(blank=True)
    is_error = models.BooleanField(default=False)
    expires_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["task", "call_id"], name="one_row_per_client_call")]

    def __str__(self) -> str:
        return self.name
