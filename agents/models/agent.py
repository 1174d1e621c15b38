import uuid
from collections.abc import Collection
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver

from common.json_values import JsonField
from common.validators import validate_approval_rules, validate_tool_policy
from tenants.models.tenant import TOOL_POLICY_HELP, Tenant

DEFAULT_AGENT_NAME = "default"
# Only staff choose models and budgets. These keys in an agent's `config` are rejected instead of silently ignored.
ROUTING_KEYS = frozenset({"llm_override", "model_routing", "loop", "synthesis", "max_task_cost_cents", "efficiency"})


def validate_config(value: Any) -> None:
    if isinstance(value, dict) and (forbidden_keys := sorted(ROUTING_KEYS & value.keys())):
        raise ValidationError(
            f"{', '.join(forbidden_keys)}: model routing is set by the operator, not in an agent's config."
        )


class UndeletedAgentManager(models.Manager["Agent"]):
    def get_queryset(self) -> models.QuerySet[Agent]:
        return super().get_queryset().filter(deleted_at=None)


class Agent(models.Model):
    """An agent's configuration. Deletion only sets `deleted_at`, so its tasks and their costs keep their agent."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="agents", verbose_name="organisation")
    name = models.CharField(max_length=100)
    description = models.TextField(max_length=2_000, blank=True)
    instructions = models.TextField(max_length=100_000, blank=True)
    role = models.CharField(
        max_length=50, default="general", help_text="Picks the default model tier. An unlisted role uses the cheap one."
    )
    tool_policy = JsonField(default=dict, blank=True, validators=[validate_tool_policy], help_text=TOOL_POLICY_HELP)
    approval = JsonField(
        default=dict,
        blank=True,
        validators=[validate_approval_rules],
        help_text='For example {"require": ["product.update"], "skip": ["memory.delete"]}. '
        "Destructive tools need approval unless skipped.",
    )
    config = JsonField(default=dict, blank=True, validators=[validate_config])
    is_default = models.BooleanField("default", default=False, help_text="Runs the tasks that name no agent.")
    paused = models.BooleanField(default=False, help_text="Stops its tasks before their next model call. Set by staff.")
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)
    deleted_at = models.DateTimeField(null=True, editable=False)

    # Declared first, so that dumps and relations include deleted agents.
    with_deleted = models.Manager()
    objects = UndeletedAgentManager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["tenant", "name"], condition=models.Q(deleted_at=None), name="agent_name_per_tenant"
            ),
            models.UniqueConstraint(
                fields=["tenant"], condition=models.Q(is_default=True), name="one_default_agent_per_tenant"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def validate_constraints(self, exclude: Collection[str] | None = None) -> None:
        """Accept a second default agent, since `save_agent` clears `is_default` on the previous one."""
        super().validate_constraints({*(exclude or ()), "is_default"})


def get_or_create_default_agent(tenant: Tenant) -> Agent:
    defaults = {"name": DEFAULT_AGENT_NAME, "description": "Runs the tasks that name no agent."}
    return Agent.objects.get_or_create(tenant=tenant, is_default=True, defaults=defaults)[0]


# A signal, because `tenants` must not import this app.
@receiver(post_save, sender=Tenant)
def _create_default_agent(instance: Tenant, created: bool, raw: bool, **_: Any) -> None:
    if created and not raw:
        get_or_create_default_agent(instance)
