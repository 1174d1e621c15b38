import gc
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import get_commands
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder

from kernova_site import cli, data_directory, environment, health
from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]


def test_a_new_data_directory_gets_private_keys_and_a_windows_env_file_is_read(tmp_path):
    (tmp_path / ".env").write_bytes(b"\xef\xbb\xbfKERNOVA_LEASE_SECONDS=7\r\nKERNOVA_SECRET_KEY=\r\n")
    script = "from kernova_site.settings import *; print([DEBUG, KERNOVA_LEASE_SECONDS, len(SECRET_KEY)])"
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables, text=True)
    assert output == "[False, 7.0, 52]\n"
    data_directory_path = tmp_path / ".kernova"
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in [data_directory_path, *data_directory_path.iterdir()]
    }
    assert modes == {".kernova": 0o700, "secret_key": 0o600, "encryption_keys": 0o600}


def test_concurrent_key_creation_returns_one_key(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        keys = set(pool.map(lambda _: data_directory.get_or_create_key(tmp_path / "home", "key"), range(16)))
    assert keys == {(tmp_path / "home/key").read_text()}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "mysql://db/x"),
        *[("KERNOVA_DB_POOL_SIZE", size) for size in ("0", "many", "nan", "1.5", "1.000", "1,000")],
    ],
)
def test_a_bad_variable_is_named(monkeypatch, tmp_path, name, value):
    monkeypatch.setenv("DATABASE_URL", "postgres://db/x")
    monkeypatch.setenv(name, value)
    with pytest.raises(ImproperlyConfigured, match=name):
        environment.read_database_settings(tmp_path)


def test_a_list_is_split_on_commas_semicolons_and_whitespace(monkeypatch):
    monkeypatch.setenv("KERNOVA_ALLOWED_HOSTS", "a.example, b.example;[::1] c.example,")
    assert environment.read_list("KERNOVA_ALLOWED_HOSTS") == ["a.example", "b.example", "[::1]", "c.example"]


def test_the_database_is_set_up_for_concurrent_workers(db):
    query, expected = {
        "sqlite": ("PRAGMA journal_mode", "wal"),
        "postgresql": ("SHOW idle_in_transaction_session_timeout", "5min"),
    }[connection.vendor]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(query)
        assert cursor.fetchone() == (expected,)


def test_health_checks_pass_and_the_root_redirects_to_the_admin(client, db):
    assert client.get("/healthz").json()["status"] == client.get("/readyz").json()["status"] == "ok"
    assert client.get("/").url == "/admin/"


def test_readiness_names_what_is_missing(client, db, settings, monkeypatch):
    monkeypatch.setattr(health, "_load_latest_migrations", lambda: {("agents", "9999_of_a_newer_version")})
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        settings.REDIS_URL = f"redis://127.0.0.1:{unused_socket.getsockname()[1]}"
        response = client.get("/readyz")
    assert response.status_code == 503
    assert response.json()["checks"] == {"database": "not migrated", "broker": "unreachable"}


def test_readiness_times_out_on_an_unresponsive_database_and_then_recovers(client, db, monkeypatch):
    may_respond, queries = threading.Event(), []
    applied_migrations = MigrationRecorder.applied_migrations

    def block_query(recorder):
        queries.append(recorder)
        assert may_respond.wait(30)
        return applied_migrations(recorder)

    monkeypatch.setattr(MigrationRecorder, "applied_migrations", block_query)
    with monkeypatch.context() as patch:
        patch.setattr(health, "_CHECK_TIMEOUT_SECONDS", 0.1)
        assert [client.get("/readyz").json()["checks"]["database"] for _ in range(3)] == ["unreachable"] * 3
    assert len(wait_until(lambda: queries)) == 1
    may_respond.set()
    assert client.get("/readyz").status_code == 200


def test_an_installed_package_finds_each_template_once(tmp_path):
    """Uses the wheel's layout. A template that is found twice extends itself, and repeats its scripts."""
    package = shutil.copytree(ROOT / "kernova_site", tmp_path / "kernova_site")
    shutil.copytree(ROOT / "templates", package / "templates")
    script = (
        "import django; django.setup(); from django.template import engines; "
        "print(*engines['django'].engine.template_loaders[0].get_dirs(), sep='\\n')"
    )
    variables = {"PYTHONPATH": str(ROOT), "DJANGO_SETTINGS_MODULE": "kernova_site.settings"}
    template_directories = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, text=True
    )
    assert template_directories.splitlines()[0] == str(package / "templates")
    assert template_directories.count(str(package / "templates")) == 1


@pytest.mark.parametrize("arguments", [[], ["--help"], ["help"]])
def test_the_help_names_each_of_kernovas_commands(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kernova", *arguments])
    cli.main()
    listed_commands = set(re.findall(r"^  (\w+)", capsys.readouterr().out, re.MULTILINE))
    project_commands = {name for name, app in get_commands().items() if (ROOT / app).is_dir()}
    assert project_commands <= listed_commands <= get_commands().keys()


def test_the_version_is_kernovas_and_not_djangos(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kernova", "--version"])
    cli.main()
    assert capsys.readouterr().out == f"{version('kernova')}\n"


def test_the_garbage_collection_threshold_is_lowered_after_start_up(monkeypatch):
    original_thresholds = gc.get_threshold()
    monkeypatch.setattr(cli, "_GC_DEFERRAL_SECONDS", 0)
    gc.unfreeze()
    cli._defer_garbage_collection()
    wait_until(lambda: gc.get_freeze_count() and gc.get_threshold()[0] == cli._GC_THRESHOLD)
    gc.unfreeze()
    gc.set_threshold(*original_thresholds)


def test_the_site_starts_without_its_slow_libraries():
    script = (
        "import sys, django; django.setup(); import kernova_site.urls, kernova_site.management.commands.serve;"
        "print(*sys.modules.keys() & {'numpy', 'tiktoken', 'openpyxl', 'mcp', 'runtime.simulator'})"
    )
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == []
