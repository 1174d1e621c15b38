"""Cache misses: input tokens that could have been read from the prompt cache, with the likely cause."""

from decimal import Decimal

from django.db import models

from agents.models import Agent
from analytics.models.ledger import LlmCall
from common.money import MoneyField
from tenants.models import AuditEntry


class MissCause(models.TextChoices):
    FIRST_USE = "first_use", "First use"
    EXPIRED = "expired", "Expired"
    INSTRUCTIONS_CHANGED = "instructions_changed", "Instructions changed"
    BRAND_CHANGED = "brand_changed", "Brand guidance changed"
    REFERENCE_CHANGED = "reference_changed", "Business reference changed"
    TOOLS_CHANGED = "tools_changed", "Tool set changed"
    CLIENT_PROMPT_CHANGED = "client_prompt_changed", "Client's system prompt changed"
    CLIENT_TOOLS_CHANGED = "client_tools_changed", "Client's tools changed"
    CLIENT_HISTORY_CHANGED = "client_history_changed", "Client's history changed"
    FALLBACK = "fallback", "Fallback to another model"
    KEY_CHANGED = "key_changed", "Provider key changed"
    COMPACTION = "compaction", "Compaction"
    TOO_SHORT = "too_short", "Prefix too short"
    CACHING_OFF = "caching_off", "Caching off"
    UNEXPLAINED = "unexplained", "Unexplained"


class MissFields(models.Model):
    model = models.CharField(max_length=200)
    phase = models.CharField(max_length=20)
    cause = models.CharField(max_length=30, choices=MissCause)
    tokens = models.BigIntegerField(default=0)
    # The billed cost of the tokens minus the cost of reading them from the cache.
    cost_usd = MoneyField("cost (USD)", default=Decimal(0))

    class Meta:
        abstract = True


class CacheMiss(MissFields):
    """One row per call and cause. It duplicates the call's keys, so that a filtered list needs no join."""

    call = models.ForeignKey(LlmCall, models.CASCADE, related_name="misses", db_index=False)
    tenant_id = models.UUIDField()
    agent_id = models.UUIDField()
    created_at = models.DateTimeField()
    evidence = models.CharField(max_length=300)
    edit = models.ForeignKey(AuditEntry, models.SET_NULL, null=True, blank=True, related_name="+", db_index=False)

    class Meta:
        verbose_name_plural = "cache misses"
        constraints = [models.UniqueConstraint(fields=["call", "cause"], name="one_miss_per_cause")]
        indexes = [
            models.Index(fields=["created_at"], name="miss_by_time"),
            models.Index(fields=["cause", "created_at"], name="miss_by_cause"),
            models.Index(fields=["tenant_id", "created_at"], name="miss_by_tenant"),
            models.Index(fields=["edit"], condition=models.Q(edit__isnull=False), name="miss_by_edit"),
            models.Index(fields=["created_at"], condition=models.Q(edit__isnull=False), name="miss_after_edit"),
        ]

    def __str__(self) -> str:
        return self.get_cause_display()


class MissTotal(MissFields):
    day = models.DateField()
    misses = models.BigIntegerField(default=0)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.get_cause_display()} on {self.day}"


class DayMissTotal(MissTotal):
    """One day's totals across all tenants."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["day", "model", "phase", "cause"], name="one_day_miss_total")]


class AgentMissTotal(MissTotal):
    tenant_id = models.UUIDField()
    agent_id = models.UUIDField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["agent_id", "day", "model", "phase", "cause"], name="one_agent_miss_total")
        ]
        indexes = [models.Index(fields=["tenant_id", "day"], name="miss_total_by_tenant")]


class CacheLifetimeCosts(models.Model):
    """What an agent's recent input on one model would have cost under each `LongCache`, and the resulting choice."""

    agent = models.ForeignKey(Agent, models.CASCADE, related_name="+", db_index=False)
    phase = models.CharField(max_length=20)
    model = models.CharField(max_length=200)
    # USD for each `LongCache`. These are decaying sums of estimates, which are only compared with each other.
    costs = models.JSONField(default=dict)
    # A decaying count of the calls that a long lifetime would have made cheaper.
    pause_count = models.FloatField(default=0)
    long_cache = models.CharField(max_length=10, default="none")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["agent", "phase", "model"], name="one_cache_lifetime")]

    def __str__(self) -> str:
        return f"Cache lifetime on {self.model} ({self.phase})"
