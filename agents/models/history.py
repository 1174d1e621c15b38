"""The parts of the working history that tasks share."""

from django.db import models

from tenants.models import Tenant


class StoredFile(models.Model):
    """An inline image or a part of a document, stored once per tenant and shared by all the tasks that refer to it."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False)
    digest = models.CharField(max_length=32)
    # An image's `data:` URL, a PDF in base64, or a document's text.
    content = models.TextField()
    # The tasks whose input or history refers to the file. Retention deletes a file that has none.
    tasks = models.ManyToManyField("agents.Task", related_name="files")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "digest"], name="one_file_per_digest")]

    def __str__(self) -> str:
        return self.digest


class Transcript(models.Model):
    """A conversation's messages since its last compaction. It is append-only, and each task refers to a prefix."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    length = models.PositiveIntegerField()

    def __str__(self) -> str:
        return f"Transcript of {self.length} messages"


class TranscriptMessage(models.Model):
    pk = models.CompositePrimaryKey("transcript", "position")
    transcript = models.ForeignKey(Transcript, models.CASCADE, related_name="messages", db_index=False)
    position = models.PositiveIntegerField()
    # JSON as text, because PostgreSQL's JSON type would reorder keys.
    content = models.TextField()

    def __str__(self) -> str:
        return f"Message {self.position}"
