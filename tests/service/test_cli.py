"""Only a command that runs creates the data directory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernova_site import data_directory
from tests.service.test_site import ROOT


def run_manage_py(directory, arguments):
    variables = {"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)}
    command = [sys.executable, ROOT / "manage.py", *arguments.split()]
    return subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        ("--help", 0, "Usage: kernova"),
        ("serve --demo --help", 0, "--concurrency"),
        ("migrate -h", 0, "--fake"),
        ("help create_tenant", 0, "slug"),
        ("help --commands", 0, "dumpdata"),
        ("doctor --version", 0, "."),
        ("sevre", 1, "Did you mean serve?"),
        ("serve --prot 80", 2, "unrecognized arguments"),
    ],
)
def test_help_and_usage_errors_create_nothing(tmp_path, arguments, exit_code, expected):
    result = run_manage_py(tmp_path, arguments)
    assert (result.returncode, expected in result.stdout + result.stderr) == (exit_code, True)
    assert list(tmp_path.iterdir()) == []


def test_a_command_that_runs_stores_the_keys_that_it_uses(tmp_path):
    result = run_manage_py(tmp_path, "diffsettings")
    data_directory_path = tmp_path / ".kernova"
    assert data_directory_path.stat().st_mode & 0o777 == 0o700
    assert all((data_directory_path / name).read_text() in result.stdout for name in ("secret_key", "encryption_keys"))


def test_a_deferred_key_never_replaces_one_that_another_process_stored(tmp_path):
    with data_directory.defer_writes() as pending_writes:
        data_directory.get_or_create_key(tmp_path, "key")
        (tmp_path / "key").write_text("stored first")
        assert pending_writes.commit() is False
    assert data_directory.get_or_create_key(tmp_path, "key") == "stored first"


def test_commands_that_start_together_use_the_same_keys(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_manage_py, [tmp_path] * 3, ["diffsettings"] * 3))
    key = (tmp_path / ".kernova/encryption_keys").read_text()
    assert [key in result.stdout for result in results] == [True] * 3
