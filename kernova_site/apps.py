from importlib import import_module

from django.apps import AppConfig


class SiteConfig(AppConfig):
    name = "kernova_site"

    def ready(self) -> None:
        # Submitting a task requires the Celery application, which cannot be configured before the settings load.
        import_module("kernova_site.celery")
