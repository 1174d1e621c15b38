"""A tenant's business records, which agents read and change through tools."""

import time
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, ClassVar

from django.core.validators import MinValueValidator, RegexValidator
from django.db import models, transaction
from django.db.models.functions import Greatest, Lower
from django.utils import timezone

from agents.models.users import build_user_field
from common.json_values import JsonField
from tenants.models import ApiKey, Tenant


class RecordClock(models.Model):
    """The latest revision of a tenant's records of one `kind`. Search compares it to find unindexed records."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    kind = models.CharField(max_length=20)
    revision = models.BigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "kind"], name="one_clock_per_tenant_and_kind")]

    def __str__(self) -> str:
        return f"{self.kind} at {self.revision}"

    @classmethod
    def get_revision(cls, tenant_id: Any, kind: str) -> int:
        return cls.objects.filter(tenant=tenant_id, kind=kind).values_list("revision", flat=True).first() or 0

    @classmethod
    def advance_revision(cls, tenant_id: Any, kind: str) -> int:
        """Return a new revision. The row stays locked until the transaction ends, so revisions commit in order."""
        # Revisions track the wall clock, so the revision of a rolled-back write is not reused.
        next_revision = Greatest(models.F("revision") + 1, time.time_ns() // 1000)
        clock = cls.objects.filter(tenant=tenant_id, kind=kind)
        if not clock.update(revision=next_revision):
            cls.objects.get_or_create(tenant_id=tenant_id, kind=kind)
            clock.update(revision=next_revision)
        return cls.get_revision(tenant_id, kind)


class RecordManager(models.Manager[Any]):
    @transaction.atomic
    def bulk_create(self, objs: Iterable[Record], *args: Any, **kwargs: Any) -> list[Any]:
        records = list(objs)
        revisions = {
            tenant: RecordClock.advance_revision(tenant, self.model.kind)
            for tenant in {record.tenant_id for record in records}
        }
        for record in records:
            record.revision = revisions[record.tenant_id]
        return super().bulk_create(records, *args, **kwargs)


class Record(models.Model):
    """Base of the business records. Write with `save` or `bulk_create`: search does not detect `QuerySet.update`."""

    kind: ClassVar[str]
    # The user-editable fields other than `name` and `description`, and the subset of them that search indexes.
    extra_fields: ClassVar[tuple[str, ...]] = ()
    searched_fields: ClassVar[tuple[str, ...]] = ()
    # A case-insensitive exact match on one of these fields ranks the record first. Each needs an index.
    key_fields: ClassVar[tuple[str, ...]] = ("name",)
    uses_semantic_search: ClassVar[bool] = False
    # Its text enters every agent's system prompt without an <untrusted> frame.
    is_instruction: ClassVar[bool] = False

    tenant = models.ForeignKey(Tenant, models.CASCADE, db_index=False, verbose_name="organisation")
    name = models.CharField(max_length=200)
    description = models.TextField(max_length=20_000, blank=True)
    archived = models.BooleanField(default=False, help_text="Leaves it out of search and of prompts.")
    revision = models.BigIntegerField(editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    objects = RecordManager()

    class Meta:
        abstract = True
        indexes = [
            models.Index(fields=["tenant", "id"], name="%(class)s_by_id"),
            models.Index(fields=["tenant", "revision"], name="%(class)s_by_revision"),
            models.Index("tenant", Lower("name"), name="%(class)s_by_name"),
        ]

    def __str__(self) -> str:
        return self.name

    @transaction.atomic
    def save(self, *, update_fields: Iterable[str] | None = None, **kwargs: Any) -> None:
        self.revision = RecordClock.advance_revision(self.tenant_id, self.kind)
        super().save(update_fields=None if update_fields is None else [*update_fields, "revision"], **kwargs)

    @classmethod
    def get_editable_fields(cls) -> tuple[str, ...]:
        return ("name", "description", *cls.extra_fields, "archived")


class Brand(Record):
    kind = "brand"
    is_instruction = True
    extra_fields = searched_fields = ("voice", "writing_guidance")

    voice = models.TextField(max_length=5_000, blank=True)
    writing_guidance = models.TextField(max_length=20_000, blank=True)


def format_price(price: Decimal) -> str:
    """Format `price` with two decimal places, or up to four if it has them."""
    return f"{price:.4f}".removesuffix("0").removesuffix("0")


class Product(Record):
    kind = "product"
    extra_fields = ("sku", "category", "price", "currency", "attributes")
    searched_fields = ("sku", "category", "attributes")
    key_fields = ("sku", "name")
    uses_semantic_search = True

    sku = models.CharField("SKU", max_length=100, blank=True)
    category = models.CharField(max_length=200, blank=True)
    # SQLite stores 15 significant digits exactly.
    price = models.DecimalField(
        max_digits=15, decimal_places=4, null=True, blank=True, validators=[MinValueValidator(Decimal(0))]
    )
    currency = models.CharField(
        max_length=3, default="USD", validators=[RegexValidator(r"^[A-Z]{3}$", "Use an ISO 4217 code such as EUR.")]
    )
    attributes = JsonField(default=dict, blank=True)

    class Meta(Record.Meta):
        indexes = [*Record.Meta.indexes, models.Index("tenant", Lower("sku"), name="product_by_sku")]


class Segment(Record):
    kind = "segment"
    extra_fields = searched_fields = ("criteria",)
    uses_semantic_search = True

    criteria = JsonField(default=dict, blank=True)


class Playbook(Record):
    kind = "playbook"
    is_instruction = True
    extra_fields = searched_fields = ("content",)

    content = models.TextField(max_length=100_000, blank=True)


class StrategyStatus(models.TextChoices):
    DRAFT = "draft"
    PUBLISHED = "published"


class Strategy(Record):
    kind = "strategy"
    is_instruction = True
    extra_fields = ("content", "status", "review_by")
    searched_fields = ("content",)

    content = models.TextField(max_length=100_000, blank=True)
    status = models.CharField(max_length=10, choices=StrategyStatus, default=StrategyStatus.DRAFT)
    review_by = models.DateField(null=True, blank=True, help_text="After this date the strategy is stale.")

    class Meta(Record.Meta):
        verbose_name_plural = "strategies"

    @property
    def stale(self) -> bool:
        return self.review_by is not None and self.review_by < timezone.localdate()


class ScopeType(models.TextChoices):
    ORGANISATION = "organisation"
    CONVERSATION = "conversation"
    USER = "user"


ORGANISATION_WIDE = models.Q(conversation_id="", user="")
SCOPE_FILTERS: dict[str, models.Q] = {
    ScopeType.ORGANISATION: ORGANISATION_WIDE,
    ScopeType.CONVERSATION: ~models.Q(conversation_id=""),
    ScopeType.USER: ~models.Q(user=""),
}


class Memory(Record):
    kind = "memory"
    uses_semantic_search = True

    # The scope, which never changes. At most one is set, and neither for an organisation-wide memory.
    conversation_id = models.CharField("conversation", max_length=200, default="", db_default="", editable=False)
    user = build_user_field()
    # For a conversation's or a user's memory, the key of the task that last wrote it.
    key = models.ForeignKey(ApiKey, models.SET_NULL, null=True, editable=False, related_name="+", db_index=False)

    class Meta(Record.Meta):
        verbose_name_plural = "memories"
        indexes = [
            *Record.Meta.indexes,
            models.Index(fields=["tenant", "conversation_id", "user", "id"], name="memory_by_scope"),
        ]

    @property
    def scope(self) -> ScopeType:
        if self.user:
            return ScopeType.USER
        return ScopeType.CONVERSATION if self.conversation_id else ScopeType.ORGANISATION


RECORD_MODELS: tuple[type[Record], ...] = (Brand, Product, Segment, Playbook, Strategy, Memory)
