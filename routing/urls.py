from django.urls import include, path
from rest_framework.routers import SimpleRouter

from routing import api
from routing.credential_api import CredentialViewSet, ProviderKeyViewSet

_router = SimpleRouter(trailing_slash=False)
_router.register("provider-keys", ProviderKeyViewSet, basename="provider-key")
_internal_router = SimpleRouter(trailing_slash=False)
_internal_router.register("credentials", CredentialViewSet, basename="credential")

_POLICY_PATH = "tenants/<uuid:tenant_id>/model-routing/<uuid:agent_id>"
_internal_patterns = [
    path("model-routing/models", api.ModelsView.as_view()),
    path("tenants/<uuid:tenant_id>/model-routing", api.TenantPoliciesView.as_view()),
    path(_POLICY_PATH, api.PolicyView.as_view()),
    path(f"{_POLICY_PATH}/history", api.HistoryView.as_view()),
    path(f"{_POLICY_PATH}/revert", api.RevertView.as_view()),
    path(f"{_POLICY_PATH}/preview", api.CostPreviewView.as_view()),
    path("cooldowns", api.CooldownsView.as_view()),
    *_internal_router.urls,
]

urlpatterns = [path("api/v1/internal/", include(_internal_patterns)), path("api/v1/", include(_router.urls))]
