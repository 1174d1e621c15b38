"""Runs the commands of docs/deployment.md in order, on temporary databases."""

import os
import re
import uuid
from contextlib import closing
from urllib.parse import urlsplit

import httpx2
import psycopg
import pytest

from tests.service.manual.pages import list_inline_tokens, split_commands, use_blocks
from tests.service.manual.terminal import Terminal

pytestmark = pytest.mark.skipif(
    not {"KERNOVA_TEST_DATABASE_URL", "KERNOVA_TEST_REDIS_URL"} <= os.environ.keys(),
    reason="Needs PostgreSQL and Redis: use .ci/with-services.",
)


@pytest.fixture
def terminal(tmp_path):
    with closing(Terminal(tmp_path)) as shell:
        yield shell


@pytest.fixture
def create_database():
    """A function that creates an empty database and returns its URL."""
    server_url, names = os.environ["KERNOVA_TEST_DATABASE_URL"], []
    with psycopg.connect(server_url, autocommit=True) as server:

        def create():
            names.append(f"test_{uuid.uuid4().hex}")
            server.execute(f"CREATE DATABASE {names[-1]}")
            return urlsplit(server_url)._replace(path=f"/{names[-1]}").geturl()

        yield create
        for name in names:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


def query_column(url, query):
    with psycopg.connect(url) as database:
        return [value for (value,) in database.execute(query)]


@use_blocks(
    "deployment.md: KERNOVA_PUBLIC_URL=",
    "deployment.md: check --deploy",
    "deployment.md: pg_dump",
    "deployment.md: pg_restore",
)
def test_a_deployment_serves_and_its_backup_restores(create_database, terminal, blocks):
    env_file, deploy, back_up, restore = blocks
    live_url, restored_url = create_database(), create_database()
    key_commands = [
        code.content for code in list_inline_tokens("configuration.md", "code_inline") if "openssl" in code.content
    ]
    encryption_key, secret_key = (terminal.run(command).strip() for command in key_commands)
    terminal.write_env(
        dict(line.split("=") for line in env_file.splitlines())
        | {"KERNOVA_SECRET_KEY": secret_key, "KERNOVA_ENCRYPTION_KEYS": encryption_key}
        | {"DATABASE_URL": live_url, "REDIS_URL": os.environ["KERNOVA_TEST_REDIS_URL"]}
        # No task runs, so nothing is sent.
        | {"ANTHROPIC_API_KEY": "unused", "ANTHROPIC_BASE_URL": "http://provider.invalid"}
    )
    check, migrate, create_admin, web, worker, doctor = split_commands(deploy)

    assert "no issues" in terminal.run(check)
    terminal.run(migrate)
    ready_waiters = terminal.start(web.replace("8000", "0")), terminal.start(worker)
    [admin] = terminal.run_json(create_admin)
    url, _ = (wait_until_ready() for wait_until_ready in ready_waiters)
    assert httpx2.get(f"{url}/metrics", headers={"Authorization": f"Bearer {admin['api_key']}"}).status_code == 200
    assert re.search(r"^ok +workers: 1 alive", terminal.run(doctor), re.MULTILINE)

    terminal.run(back_up, DATABASE_URL=live_url)
    assert "No migrations to apply" in terminal.run(restore, DATABASE_URL=restored_url)
    assert query_column(restored_url, "SELECT username FROM auth_user") == ["ops"]


@use_blocks("deployment.md: dumpdata")
def test_an_installation_moves_from_sqlite_to_postgresql(create_database, terminal, blocks):
    target_url = create_database()
    [tenant] = terminal.run_json("kernova create_tenant acme")

    terminal.run(blocks[0].replace("postgres://…", target_url))

    assert query_column(target_url, "SELECT id::text FROM tenants_tenant") == [tenant["tenant_id"]]
