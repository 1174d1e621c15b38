"""Keeps simulated tasks out of the real database. Runs before the settings load."""

import os

from django.core.exceptions import ImproperlyConfigured

from kernova_site import environment
from kernova_site.data_directory import prepare_data_path
lazy from runtime.catalogue import CatalogueError, load_catalogue
lazy from runtime.router import Router


def has_provider() -> bool:
    try:
        return bool(Router(load_catalogue(environment.read_string("KERNOVA_MODELS_FILE"))).endpoints)
    except CatalogueError as error:
        raise ImproperlyConfigured(error) from None


def isolate_demo_data() -> None:
    """Switch to a separate data directory, SQLite and the shipped catalogue if no provider is configured."""
    if not has_provider():
        demo_directory = prepare_data_path(environment.read_data_directory(), "demo")
        os.environ.update(KERNOVA_HOME=str(demo_directory), DATABASE_URL="", REDIS_URL="", KERNOVA_MODELS_FILE="")
