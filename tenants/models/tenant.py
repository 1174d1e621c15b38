import uuid
from decimal import Decimal

from django.core.validators import MinValueValidator
from django.db import models

from common.json_values import JsonField
from common.money import MoneyField
from common.validators import validate_names, validate_provider_names, validate_tool_policy

TOOL_POLICY_HELP = (
    'For example {"allow": ["product.*"], "deny": ["*.delete"]}. '
    "Deny wins. Leave allow out to allow everything; an empty allow list allows nothing."
)


class Tenant(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    slug = models.SlugField(max_length=63, unique=True, help_text="Part of the organisation's webhook addresses.")
    name = models.CharField(max_length=200)
    paused = models.BooleanField(default=False, help_text="Stops every task before its next model call.")
    daily_cap_usd = MoneyField("daily cap (USD)", default=Decimal(100))
    monthly_cap_usd = MoneyField("monthly cap (USD)", null=True, blank=True, help_text="Leave empty for no cap.")
    user_daily_cap_usd = MoneyField(
        "daily cap per user (USD)", null=True, blank=True, help_text="For each end user. Leave empty for no cap."
    )
    tool_policy = JsonField(default=dict, blank=True, validators=[validate_tool_policy], help_text=TOOL_POLICY_HELP)
    enabled_plugins = JsonField(default=list, blank=True, validators=[validate_names])
    allowed_providers = models.JSONField(
        null=True,
        blank=True,
        validators=[validate_provider_names],
        help_text="The only providers that get its data, under any key. Null allows all, and an empty list none.",
    )
    allow_platform_credentials = models.BooleanField(
        "may fall back to the operator's keys",
        default=False,
        db_default=False,
        help_text="Whether a call may move to the operator's keys when the organisation's own key cannot serve it.",
    )
    max_running_tasks = models.PositiveIntegerField(default=32, validators=[MinValueValidator(1)])
    max_queued_tasks = models.PositiveIntegerField(default=10_000, validators=[MinValueValidator(1)])
    max_requests_per_minute = models.PositiveIntegerField(
        default=30_000, validators=[MinValueValidator(1)], help_text="For all its API keys together."
    )
    erasure_started_at = models.DateTimeField(null=True, blank=True, editable=False)
    erased_at = models.DateTimeField(null=True, blank=True, editable=False)
    last_served_at = models.DateTimeField(null=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "organisation"
        permissions = [("internal_admin", "InternalAdmin: operate Kernova for every organisation")]

    def __str__(self) -> str:
        return self.name
