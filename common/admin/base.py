"""Base classes and helpers of every admin page."""

import json
from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import BadRequest, ValidationError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html
from unfold.admin import ModelAdmin

from common.errors import ApiError
from runtime.text.strings import truncate_text

_MAX_WARNING_CHARACTERS = 2_000
# Each word of a search adds conditions to the query.
_MAX_SEARCH_CHARACTERS = 200


def show_warnings(request: HttpRequest, warning_messages: Iterable[str]) -> None:
    """Add one flash message, shortened because it is stored in a cookie."""
    if text := " ".join(warning_messages):
        messages.warning(request, truncate_text(text, _MAX_WARNING_CHARACTERS))


def format_visible_json(value: Any) -> str:
    """Return `value` as indented JSON. Invisible and bidirectional control characters are shown as escapes."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=str)
    escapes = {
        ord(character): json.dumps(character)[1:-1] for character in set(text) - {"\n"} if not character.isprintable()
    }
    return text.translate(escapes)


def render_json_block(value: Any) -> str:
    return format_html('<pre class="kn-code">{}</pre>', format_visible_json(value))


class BaseAdmin(ModelAdmin):
    """Shows an `ApiError` as a flash message, after the page's transaction has rolled back."""

    list_per_page = 50
    show_full_result_count = False

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        if len(request.GET.get("q", "")) > _MAX_SEARCH_CHARACTERS:
            raise BadRequest(f"q: A search has at most {_MAX_SEARCH_CHARACTERS} characters.")
        return super().get_changelist_instance(request)

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self._call_view_and_show_error(super().changeform_view, request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self._call_view_and_show_error(super().delete_view, request, *args, **kwargs)

    def response_action(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        # Django has no documented hook that runs before it filters by the selected ids.
        try:
            queryset.filter(pk__in=request.POST.getlist(ACTION_CHECKBOX_NAME)).exists()
        except (ValidationError, ValueError, OverflowError) as error:
            raise BadRequest("The selection holds something that is not an id.") from error
        return self._call_view_and_show_error(super().response_action, request, queryset, *args, **kwargs)

    def skip_log_entry(self, *args: Any, **kwargs: Any) -> Any:
        """Django's own log would keep names outside the audit log, where erasing a tenant cannot find them."""

    log_addition = log_change = log_deletions = skip_log_entry

    def get_object_or_404(self, request: HttpRequest, object_id: str) -> Any:
        if (instance := self.get_object(request, object_id)) is None:
            raise Http404
        return instance

    def render_confirmation_page(
        self, request: HttpRequest, instance: Any, form: forms.Form, **labels: str
    ) -> HttpResponse:
        """Render a page that asks to confirm an action. `labels` are its `title`, `explanation` and `button`."""
        back_url = reverse(f"admin:{self.opts.app_label}_{self.opts.model_name}_change", args=[instance.pk])
        context = {**self.admin_site.each_context(request), "form": form, "back": back_url, **labels}
        return TemplateResponse(request, "admin/tenants/confirm.html", context)

    def _call_view_and_show_error(self, view: Any, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return view(request, *args, **kwargs)
        except ApiError as error:
            messages.error(request, error.message)
            return HttpResponseRedirect(request.get_full_path())


class ReadOnlyAdmin(BaseAdmin):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
