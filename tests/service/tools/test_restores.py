"""A task that was active when its database was copied repeats no external write without approval."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from django.db import connection

from agents.execution.restores import detect_restore
from agents.models import Task
from runtime.simulator import Call
from tests.service.engine import get_test_database_url, run_task, run_tasks
from tests.service.tools.helpers import list_pending_approvals, update_fields


@pytest.fixture
def back_up(transactional_db, tmp_path):
    """A function that takes a backup as documented, and returns a function that restores it in place."""

    def back_up_postgresql():
        url, path = get_test_database_url(), tmp_path / "kernova.dump"
        subprocess.run(["pg_dump", "--format=custom", f"--file={path}", url], check=True)
        return lambda: subprocess.run(["pg_restore", "--clean", "--exit-on-error", f"--dbname={url}", path], check=True)

    def back_up_sqlite():
        backup = sqlite3.connect(tmp_path / "backup.sqlite3")
        connection.connection.backup(backup)

        def restore():
            with closing(backup):
                backup.backup(connection.connection)

        return restore

    detect_restore()
    return back_up_postgresql if connection.vendor == "postgresql" else back_up_sqlite


def add_one_note(conversation):
    return "Done." if conversation.results else Call("notes_add", {"text": "Paid."})


def test_queued_task_asks_before_it_repeats_a_write(back_up, server, notes, api, simulator):
    simulator.responder = add_one_note
    api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False})
    restore = back_up()
    run_tasks()

    restore()
    run_tasks()

    (approval,) = list_pending_approvals(api)
    assert (approval["in_doubt"], "restored from a backup" in approval["rule"], notes.notes) == (True, True, ["Paid."])
    api.post(f"/api/v1/approvals/{approval['id']}/deny")
    run_tasks()
    assert (Task.objects.get().status, notes.notes) == ("completed", ["Paid."])


def test_approval_from_before_the_backup_is_not_used_twice(back_up, server, notes, api, agent, simulator):
    update_fields(agent, approval={"require": ["notes_add"]})
    simulator.responder = add_one_note
    run_task(api, synthesize=False)
    api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve")
    restore = back_up()
    run_tasks()

    restore()
    run_tasks()
    assert notes.notes == ["Paid."]

    api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve")
    run_tasks()
    assert (Task.objects.get().status, notes.notes) == ("completed", ["Paid.", "Paid."])


def test_reads_and_later_tasks_need_no_approval(back_up, server, notes, api, simulator):
    api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False})
    restore = back_up()
    simulator.responder = add_one_note
    run_tasks()
    restore()
    assert detect_restore()

    simulator.script(Call("notes_read"), "Done.")
    run_task(api, synthesize=False)

    assert set(Task.objects.values_list("status", flat=True)) == {"completed"}
    assert notes.notes == ["Paid.", "Paid."]


def test_original_database_is_never_mistaken_for_a_copy(back_up, server, notes, api, simulator):
    simulator.responder = add_one_note
    for _ in range(3):
        back_up()
        assert run_task(api, synthesize=False)["status"] == "completed"

    assert detect_restore() is None


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite is a file.")
def test_copy_of_the_database_file_is_recognised(transactional_db, tmp_path):
    detect_restore()
    connection.close()
    path = Path(connection.settings_dict["NAME"])
    path.copy(path.with_suffix(".copy")).replace(path)

    assert detect_restore()
