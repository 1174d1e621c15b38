import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection

from tests.service.upgrade.create_fixture import ENCRYPTION_KEY


def replace_database(script):
    """Drop every table of the test database, then run the SQL `script`."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {script}")
    else:
        connection.ensure_connection()
        with closing(sqlite3.connect(":memory:")) as source:
            source.executescript(script)
            source.backup(connection.connection)
    ContentType.objects.clear_cache()


def migrate_database():
    call_command("migrate", verbosity=0)


@pytest.fixture
def released_database(transactional_db, settings):
    """The test database becomes the one that version 1 wrote, with its schema. The test migrates it."""
    settings.KERNOVA_ENCRYPTION_KEYS = [ENCRYPTION_KEY]
    replace_database(Path(__file__).with_name(f"version_1.{connection.vendor}.sql").read_text())
    yield
    migrate_database()
    ContentType.objects.clear_cache()
