"""Fixtures for the reference MCP servers, as transports in the API's JSON form. Import them where needed."""

import shutil
import subprocess
import sysconfig

import pytest


def _find_command(name):
    command = shutil.which(name, path=sysconfig.get_path("scripts"))
    if command is None:
        pytest.fail(f"{name} is not installed; run `make install`")
    return command


def run_git(repository, *arguments):
    return subprocess.run(["git", "-C", repository, *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="session")
def git_server():
    return {"type": "stdio", "command": _find_command("mcp-server-git"), "args": []}


@pytest.fixture(scope="session")
def time_server():
    return {"type": "stdio", "command": _find_command("mcp-server-time"), "args": ["--local-timezone", "UTC"]}


@pytest.fixture
def git_repository(tmp_path):
    """A repository with one commit and one staged change."""
    repository = tmp_path / "repository"
    repository.mkdir()
    run_git(repository, "init", "--initial-branch=main")
    run_git(repository, "config", "user.name", "Kernova tests")
    run_git(repository, "config", "user.email", "tests@example.com")
    run_git(repository, "config", "commit.gpgsign", "false")
    (repository / "notes.txt").write_text("first\n")
    run_git(repository, "add", ".")
    run_git(repository, "commit", "-m", "Start the notes")
    (repository / "notes.txt").write_text("first\nsecond\n")
    run_git(repository, "add", ".")
    return repository
