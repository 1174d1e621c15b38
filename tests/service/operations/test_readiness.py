"""`/readyz` and inbound hooks, against a database that really refuses writes."""

from contextlib import contextmanager
from unittest import mock

import pytest
from django.db import connection

from agents.models import Task
from kernova_site import health
from kernova_site.operations.doctor import run_checks
from tests.service.operations.helpers import read_raw_tables, reserve_closed_port
from tests.service.webhooks.helpers import deliver_event, get_status_and_code, make_hook

pytestmark = pytest.mark.usefixtures("transactional_db")

RAISE_DISK_FULL = """
    CREATE FUNCTION raise_disk_full() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN RAISE disk_full USING MESSAGE = 'could not extend file'; END $$
"""


@pytest.fixture(autouse=True)
def uncached_write_probe(monkeypatch):
    monkeypatch.setattr(health, "WRITE_PROBE_INTERVAL_SECONDS", 0)


def execute_sql(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


def reset_connection():
    connection.close()
    if connection.vendor == "postgresql":
        connection.close_pool()


@contextmanager
def override_connection_option(name, value):
    try:
        with mock.patch.dict(connection.settings_dict["OPTIONS"], {name: value}):
            reset_connection()
            yield
    finally:
        reset_connection()


def make_database_read_only():
    if connection.vendor == "sqlite":
        return override_connection_option("init_command", "PRAGMA query_only=ON")
    return override_connection_option("options", "-c default_transaction_read_only=on")


@contextmanager
def simulate_full_disk():
    """SQLite cannot grow by a page. PostgreSQL has no quota, so a trigger raises a full disk's error."""
    if connection.vendor == "sqlite":
        execute_sql("VACUUM")
        with override_connection_option("init_command", "PRAGMA max_page_count=1"):
            yield
        return
    trigger = "CREATE TRIGGER disk_full BEFORE INSERT ON {} EXECUTE FUNCTION raise_disk_full()"
    execute_sql(RAISE_DISK_FULL, *map(trigger.format, connection.introspection.table_names()))
    try:
        yield
    finally:
        execute_sql("DROP FUNCTION raise_disk_full CASCADE")


def test_the_service_is_ready_without_redis_and_reports_it(client, settings):
    with reserve_closed_port() as port:
        settings.REDIS_URL = f"redis://127.0.0.1:{port}"
        response = client.get("/readyz")
    assert response.status_code == 200
    assert response.json() == {"status": "degraded", "checks": {"database": "ok", "broker": "unreachable"}}


@pytest.mark.parametrize("storage_failure", [make_database_read_only, simulate_full_disk])
def test_the_service_is_not_ready_while_nothing_can_be_stored(client, storage_failure):
    with storage_failure():
        response = client.get("/readyz")
        assert (response.status_code, response.json()["checks"]["database"]) == (503, "not writable")
        assert client.get("/healthz").status_code == 200
        assert run_checks()["storage"][0].status == "failure"
    assert client.get("/readyz").status_code == 200


@pytest.mark.parametrize("storage_failure", [make_database_read_only, simulate_full_disk])
def test_a_delivery_that_cannot_be_stored_gets_503_and_can_be_retried(api, storage_failure):
    hook, body = make_hook(api), b'"%s"' % (b"x" * 50_000)
    with storage_failure():
        assert get_status_and_code(deliver_event(hook, body, id="one")) == (503, "unavailable")
    assert deliver_event(hook, body, id="one").json() == {"task_id": str(Task.objects.get().pk), "duplicate": False}


def test_the_write_probe_leaves_no_row(client):
    before = read_raw_tables()
    assert client.get("/readyz").status_code == 200
    assert read_raw_tables() == before


def test_repeated_requests_share_one_write_probe(client, monkeypatch):
    assert client.get("/readyz").status_code == 200
    monkeypatch.setattr(health, "WRITE_PROBE_INTERVAL_SECONDS", 3_600)
    with make_database_read_only():
        assert client.get("/readyz").status_code == 200


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite has a single write lock.")
def test_a_long_write_transaction_does_not_make_the_service_unready(client):
    execute_sql("BEGIN IMMEDIATE")
    try:
        assert client.get("/readyz").status_code == 200
    finally:
        execute_sql("ROLLBACK")
