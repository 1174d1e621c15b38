from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from unfold.decorators import action

from agents.admin.record_import import render_import_page
from agents.models.records import (
    SCOPE_FILTERS,
    Brand,
    Memory,
    Playbook,
    Product,
    Record,
    ScopeType,
    Segment,
    Strategy,
    format_price,
)
from tenants.admin.audited import TenantOwnedAdmin


@admin.register(Brand, Playbook)
class RecordAdmin(TenantOwnedAdmin):
    list_display: tuple[str, ...] = ("name", "id", "tenant", "show_archived", "updated_at")
    list_filter: ClassVar[tuple[Any, ...]] = ("tenant", "archived")
    search_fields: ClassVar[tuple[str, ...]] = ("name", "description")
    ordering = ("-id",)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return ("tenant", *self.model.get_editable_fields())

    @admin.display(description="archived", ordering="archived")
    def show_archived(self, record: Record) -> str | None:
        """Return text, because Django's red cross for `False` would make every unarchived record look like an error."""
        return "Archived" if record.archived else None


class ScopeFilter(admin.SimpleListFilter):
    title = parameter_name = "scope"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return ScopeType.choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        condition = SCOPE_FILTERS.get(self.value() or "")
        return queryset.filter(condition) if condition else queryset


@admin.register(Memory)
class MemoryAdmin(RecordAdmin):
    list_display = ("name", "id", "tenant", "show_scope", "show_archived", "updated_at")
    list_filter = ("tenant", ScopeFilter, "archived")
    search_fields = ("name", "description", "conversation_id__exact", "user__exact")
    readonly_fields = ("show_scope",)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return (*super().get_fields(request, obj), "show_scope")

    @admin.display(description="scope", ordering="conversation_id")
    def show_scope(self, memory: Memory) -> str:
        return f"{memory.scope.label} {memory.conversation_id or memory.user}".strip()


@admin.register(Segment)
class ImportableAdmin(RecordAdmin):
    actions_list: Any = ("import_file",)

    @action(description="Import", url_path="import", icon="upload")
    def import_file(self, request: HttpRequest) -> HttpResponse:
        return render_import_page(request, self.model)


@admin.register(Product)
class ProductAdmin(ImportableAdmin):
    list_display = ("name", "id", "tenant", "sku", "show_price", "show_archived", "updated_at")
    search_fields = ("name", "description", "sku")

    @admin.display(description="price", ordering="price")
    def show_price(self, product: Product) -> str | None:
        return None if product.price is None else f"{format_price(product.price)} {product.currency}"


@admin.register(Strategy)
class StrategyAdmin(RecordAdmin):
    list_display = ("name", "id", "tenant", "status", "review_by", "show_archived", "updated_at")
    list_filter = ("tenant", "status", "archived")
