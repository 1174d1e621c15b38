from django.urls import include, path
from rest_framework.routers import SimpleRouter

from tenants.api.keys import OwnKeyView, RotateKeyView
from tenants.api.organisations import OrganisationViewSet
from tenants.api.own_organisation import OwnOrganisationView
from tenants.api.secrets import SecretViewSet

router = SimpleRouter(trailing_slash=False)
router.register("secrets", SecretViewSet)
internal_router = SimpleRouter(trailing_slash=False)
internal_router.register("tenants", OrganisationViewSet)

urlpatterns = [
    path("api/v1/", include(router.urls)),
    path("api/v1/key", OwnKeyView.as_view()),
    path("api/v1/key/rotate", RotateKeyView.as_view()),
    path("api/v1/organisation", OwnOrganisationView.as_view()),
    path("api/v1/internal/", include(internal_router.urls)),
]
