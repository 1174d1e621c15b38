from django.apps import AppConfig
from django.contrib.admin import apps as admin_apps


class TenantsConfig(AppConfig):
    name = "tenants"
    verbose_name = "Access"


class InternalAdminConfig(admin_apps.AdminConfig):
    default_site = "tenants.admin_site.InternalAdminSite"
