from django.conf import settings
from django.contrib import admin
from django.urls import include, path
from django.utils.csp import CSP
from django.views.decorators.csp import csp_override
from django.views.generic import RedirectView
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView

from kernova_site import health
from kernova_site.operations.metrics import MetricsView
from kernova_site.operations.user_api import UserView

# Swagger UI, unlike the admin, runs without eval.
_forbid_eval = csp_override(settings.SECURE_CSP | {"script-src": [CSP.SELF]})

urlpatterns = [
    path("v1/", include("gateway.urls")),
    path("", RedirectView.as_view(pattern_name="admin:index")),
    # Before the admin, whose catch-all view matches every other path under `admin/`.
    path("", include("analytics.misses.urls")),
    path("admin/playground/", include("agents.admin.playground")),
    path("admin/", admin.site.urls),
    path("healthz", health.check_liveness, name="healthz"),
    path("readyz", health.check_readiness, name="readyz"),
    path("metrics", MetricsView.as_view(), name="metrics"),
    path("api/schema", SpectacularAPIView.as_view(), name="schema"),
    path("api/docs", _forbid_eval(SpectacularSwaggerSplitView.as_view(url_name="schema")), name="docs"),
    path("api/v1/users/<path:user>", UserView.as_view()),
    path("", include("tenants.urls")),
    path("", include("agents.urls")),
    path("", include("analytics.urls")),
    path("", include("routing.urls")),
    path("", include("webhooks.urls")),
]

handler400 = "common.api.errors.handle_bad_request"
handler404 = "common.api.errors.handle_not_found"
handler500 = "common.api.errors.handle_server_error"
