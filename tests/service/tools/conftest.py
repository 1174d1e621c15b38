import pytest

from agents.execution import tool_registry
from agents.mcp import connections
from common.plugins import get_plugins
from tests.mcp_servers import git_repository, git_server, time_server  # noqa: F401
from tests.runtime.tools.test_plugins import install_plugin, shipping_plugin  # noqa: F401
from tests.service.tools.helpers import NotesServer, build_http_transport, register_server, update_fields


def _reset_process_state():
    connections.get_pool().close()
    connections._used_servers.clear()
    for cached in (connections.get_pool, tool_registry._get_fetch_tool, get_plugins):
        cached.cache_clear()


@pytest.fixture(autouse=True)
def clean_process_state():
    _reset_process_state()
    yield
    _reset_process_state()


@pytest.fixture(scope="session")
def notes_server():
    server = NotesServer()
    yield server
    server.stop()


@pytest.fixture
def notes(notes_server, settings, transactional_db):
    """A `NotesServer` on an allowlisted private host. Calls to it read the database from another thread."""
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [notes_server.host]
    notes_server.reset()
    return notes_server


@pytest.fixture
def server(notes, api, agent):
    """The API path of the tenant's connected `notes` server, whose tools are the only ones the default agent has."""
    update_fields(agent, tool_policy={"allow": ["notes_*"]})
    return register_server(api, build_http_transport(notes))
