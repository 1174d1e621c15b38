"""Admin lists, newest first, of tables that may hold millions of rows."""

from functools import cached_property
from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.http import HttpRequest
from unfold.views import ChangeList

from common.admin.base import ReadOnlyAdmin

MAX_LISTED_ROWS = 10_000


class _CappedPaginator(Paginator[Any]):
    """Counts at most `MAX_LISTED_ROWS` rows, because a full count would take longer than the rest of the page."""

    @cached_property
    def count(self) -> int:
        return int(self.object_list.order_by().values("pk")[:MAX_LISTED_ROWS].count())  # type: ignore[attr-defined]


class CappedChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if self.result_count == MAX_LISTED_ROWS and self.result_list:
            field = str(self.model_admin.get_ordering(request)[0]).removeprefix("-")
            last_shown = getattr(list(self.result_list)[-1], field)
            self.older_query = self.get_query_string({f"{field}__lte": str(last_shown)}, ["p"])


class LargeTableAdmin(ReadOnlyAdmin):
    """`ordering` is one indexed field, descending."""

    sortable_by = ()
    paginator = _CappedPaginator
    list_before_template = "admin/capped.html"  # type: ignore[assignment]
    show_facets = admin.ShowFacets.NEVER

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return CappedChangeList
