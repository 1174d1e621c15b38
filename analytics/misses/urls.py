from django.contrib import admin
from django.urls import path

from analytics.misses import views

urlpatterns = [
    path("admin/analytics/cache-misses/", admin.site.admin_view(views.render_panel), name="analytics-cache-misses"),
    path("api/v1/internal/cache-misses", views.CacheMissesView.as_view()),
]
