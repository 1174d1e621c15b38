"""The ASGI entry point."""

import os

import django

lazy from kernova_site.asgi_handler import ThreadPoolHandler  # Importing it requires the settings.

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kernova_site.settings")
django.setup(set_prefix=False)

application = ThreadPoolHandler()
