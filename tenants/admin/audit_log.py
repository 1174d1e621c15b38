from typing import Any

from django.contrib import admin
from django.db.models import Case, QuerySet, When
from django.http import HttpRequest

from common.admin.base import render_json_block
from common.admin.large_tables import LargeTableAdmin
from tenants.models import AuditEntry


class ObjectTypeFilter(admin.SimpleListFilter):
    """Finds the distinct object types with one index lookup each. Django's own filter would scan the whole log."""

    title = "object type"
    parameter_name = "object_type"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        object_types, names = AuditEntry.objects.order_by("object_type").values_list("object_type", flat=True), [""]
        while next_name := object_types.filter(object_type__gt=names[-1]).first():
            names.append(next_name)
        return [(name, name) for name in names[1:]]

    def has_output(self) -> bool:
        """Return True, because Django does not apply a filter that has no output."""
        return True

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(object_type=self.value()) if self.value() else queryset


@admin.register(AuditEntry)
class AuditEntryAdmin(LargeTableAdmin):
    list_display = (
        "created_at",
        "tenant",
        "actor_kind",
        "actor_name",
        "action",
        "object_type",
        "object_name",
        "format_changed_fields",
    )
    list_filter = ("tenant", "actor_kind", ObjectTypeFilter)
    # Prefetched instead, because with a join the planner does not use the index that gives the order.
    list_select_related = ()
    search_fields = ("object_name", "actor_name", "=object_id", "=actor_id")
    ordering = ("-id",)
    fields = (
        "created_at",
        "tenant",
        ("actor_kind", "actor_name", "actor_id"),
        "action",
        ("object_type", "object_name", "object_id"),
        "format_changed_fields",
        "render_state_before",
        "render_state_after",
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[AuditEntry]:
        # A list needs `after` only to compare it with `before`. Alone, it can hold the arguments of a large MCP call.
        compared_after = Case(When(before__isnull=False, then="after"))
        return AuditEntry.objects.prefetch_related("tenant").defer("after").annotate(compared_after=compared_after)

    @admin.display(description="changed")
    def format_changed_fields(self, entry: Any) -> str:
        before, after = entry.before, entry.compared_after
        if not (isinstance(before, dict) and isinstance(after, dict)):
            return ""
        return ", ".join(name for name in before | after if before.get(name) != after.get(name))

    @admin.display(description="before")
    def render_state_before(self, entry: AuditEntry) -> str:
        return render_json_block(entry.before)

    @admin.display(description="after")
    def render_state_after(self, entry: AuditEntry) -> str:
        return render_json_block(entry.after)
