import hashlib
import secrets
import uuid
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone

from common.json_values import JsonField
from common.validators import validate_tool_policy
from tenants.models.tenant import TOOL_POLICY_HELP, Tenant


class KeyScope(models.TextChoices):
    SUBMIT = "submit", "submit: run and read tasks"
    APPROVE = "approve", "approve: decide approvals"
    MANAGE = "manage", "manage: agents, records, secrets, servers and hooks"


def validate_scopes(value: Any) -> None:
    if isinstance(value, list) and any(scope not in KeyScope.values for scope in value):
        raise ValidationError(f"The scopes are {', '.join(KeyScope.values)}.")


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token`. A fast hash is enough, because a token holds 256 random bits."""
    return hashlib.sha256(token.encode()).hexdigest()


class ApiKey(models.Model):
    """A tenant's key, or an internal key that acts as a member of staff."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    name = models.CharField(max_length=200)
    tenant = models.ForeignKey(
        Tenant, models.CASCADE, null=True, blank=True, related_name="api_keys", verbose_name="organisation"
    )
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="api_keys",
        verbose_name="member of staff",
        help_text="For an internal key, instead of an organisation.",
    )
    prefix = models.CharField(max_length=12, editable=False)
    token_hash = models.CharField(max_length=64, unique=True, editable=False)
    # The token from before the last rotation, which works until its own expiry.
    previous_token_hash = models.CharField(max_length=64, blank=True, db_index=True, editable=False)
    previous_expires_at = models.DateTimeField("old token works until", null=True, blank=True, editable=False)
    scopes = JsonField(default=list, blank=True, validators=[validate_scopes])
    tool_policy = JsonField(default=dict, blank=True, validators=[validate_tool_policy], help_text=TOOL_POLICY_HELP)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "API key"
        constraints = [
            models.CheckConstraint(
                name="api_key_has_one_owner",
                condition=models.Q(tenant__isnull=True, user__isnull=False)
                | models.Q(tenant__isnull=False, user__isnull=True),
                violation_error_message="Choose either an organisation or a member of staff.",
            )
        ]

    def __str__(self) -> str:
        return f"{self.name} ({self.prefix}…)"

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"

    def get_token_state(self, token: str) -> str:
        """Return the key's `state`, or "replaced" if `token` is the previous token and its overlap has ended."""
        is_in_overlap = self.previous_expires_at and self.previous_expires_at > timezone.now()
        return self.state if is_in_overlap or hash_token(token) == self.token_hash else "replaced"

    def generate_token(self) -> str:
        """Give the key a new token and return it. Nothing can recover it later."""
        token = f"knv_{secrets.token_hex(32)}"
        self.prefix, self.token_hash = token[:12], hash_token(token)
        return token
