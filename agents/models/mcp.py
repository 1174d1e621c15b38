import uuid
from typing import Any

from django.core.validators import RegexValidator
from django.db import models

from common.encryption import EncryptedField
from common.json_values import JsonField
from tenants.models import Tenant


class McpServer(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(
        Tenant, models.CASCADE, related_name="mcp_servers", db_index=False, verbose_name="organisation"
    )
    name = models.CharField(max_length=100)
    tool_prefix = models.CharField(
        max_length=50,
        blank=True,
        validators=[RegexValidator(r"^[A-Za-z0-9_.-]+\Z", "Use only letters, digits, '_', '.' and '-'.")],
        help_text="Put before the name of each of its tools, such as github_.",
    )
    enabled = models.BooleanField(default=True, help_text="Switching it off hides its tools and keeps their list.")
    availability = JsonField(
        default=dict,
        blank=True,
        help_text='Its tools are visible only while this holds. For example {"kind": "auth", "providerId": "github"}.',
    )
    # Immutable, so that an address chosen by a tenant can never become trusted.
    managed = models.BooleanField("registered by staff", default=False, editable=False)
    # The transport's public and secret settings. Every string in `credentials` is masked wherever text is displayed.
    endpoint = models.JSONField(editable=False)
    credentials: Any = EncryptedField(editable=False)
    last_error = models.TextField(blank=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        verbose_name = "MCP server"
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="mcp_server_name_per_tenant")]

    def __str__(self) -> str:
        return self.name

    @property
    def connected(self) -> bool:
        return hasattr(self, "listing")


class McpListing(models.Model):
    """A server's `tools/list` result. The server is connected while it has one, and each connect replaces it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    server = models.OneToOneField(McpServer, models.CASCADE, related_name="listing")
    # JSON as text, because PostgreSQL's JSON type would rewrite a schema's numbers.
    content = models.TextField()
    tool_count = models.PositiveIntegerField()
    partial = models.TextField("why the list may be incomplete", blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Tools of {self.server_id}"
