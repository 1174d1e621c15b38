from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_http_methods
from unfold.admin import ModelAdmin


class CustomPagesAdmin(ModelAdmin):
    """A model admin with custom pages instead of the standard change list and form."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def build_url_pattern(
        self, pattern: str, view: Callable[..., HttpResponse], name: str, *methods: str
    ) -> URLPattern:
        admin_view = self.admin_site.admin_view(require_http_methods(list(methods))(view))
        return path(pattern, admin_view, name=f"{self.opts.app_label}_{self.opts.model_name}_{name}")

    def render_page(
        self, request: HttpRequest, template: str, context: dict[str, Any], status: int = 200
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        admin_context = self.admin_site.each_context(request) | {"title": self.opts.verbose_name_plural}
        return TemplateResponse(request, f"routing/{template}.html", admin_context | context, status=status)
