from django.urls import include, path
from rest_framework.routers import SimpleRouter

from webhooks import views
from webhooks.api.callbacks import CallbackViewSet
from webhooks.api.hooks import WebhookViewSet

router = SimpleRouter(trailing_slash=False)
router.register("webhooks", WebhookViewSet)
router.register("callbacks", CallbackViewSet)

urlpatterns = [
    path("api/v1/", include(router.urls)),
    path("hooks/<str:tenant_slug>/<str:name>", views.handle_hook_request, name="hook"),
]
