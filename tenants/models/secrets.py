import uuid

from django.core.validators import RegexValidator
from django.db import models

from common.encryption import EncryptedField
from tenants.models.tenant import Tenant


class Secret(models.Model):
    """A credential that a tenant's tools use. It can be written but never read back."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="secrets", verbose_name="organisation")
    name = models.CharField(
        max_length=100,
        validators=[RegexValidator(r"^[A-Za-z0-9_.-]+$", "Use only letters, digits, '_', '.' and '-'.")],
    )
    value = EncryptedField(max_length=65_536)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="secret_name_per_tenant")]

    def __str__(self) -> str:
        return self.name
