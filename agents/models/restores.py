from django.db import models


class DatabaseIdentity(models.Model):
    """One row, by which `agents.execution.restores` recognises a restored or copied database."""

    # Identifies the physical storage in which this row was written, so it does not match in a restored or copied
    # database.
    fingerprint = models.CharField(max_length=100)
    # The number of external writes. Only counted on SQLite, where a sidecar file stores the same number.
    outside_write_count = models.BigIntegerField(default=0)
    restored_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.fingerprint
