from django.urls import path

from analytics import api

urlpatterns = [
    path("api/v1/usage", api.OwnUsageView.as_view()),
    path("api/v1/internal/usage", api.UsageView.as_view()),
    path("api/v1/internal/cache-efficiency", api.CacheEfficiencyView.as_view()),
]
