"""Servers whose tools change, or that hang."""

import threading

import pytest

from agents.execution.tool_diagnostics import build_agent_executor
from agents.mcp import connections
from agents.mcp.tools import hide_unreachable_servers
from agents.models import McpListing, McpServer
from runtime.simulator import Call
from tenants.models import AuditEntry
from tests.runtime.tools.sdk_server import READ_ONLY, SdkServer
from tests.runtime.tools.wire_server import WireServer
from tests.service.tools.helpers import (
    build_http_transport,
    build_internal_servers_path,
    get_offered_tools_text,
    get_tool_results,
    list_events,
    register_server,
    run_scripted_task,
    update_fields,
)
from tests.waiting import wait_until

STATELESS_MODE = pytest.mark.parametrize("sdk", ["stateless"], indirect=True)


@pytest.fixture(params=["stateless", "handshake", "sse"])
def sdk(request, settings, transactional_db):
    with SdkServer(request.param) as server:
        settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [f"127.0.0.1:{server.port}"]
        yield server


@pytest.fixture
def server_path(sdk, api, agent):
    update_fields(agent, tool_policy={"allow": ["notes_*"]})
    return register_server(api, {"type": "http", "url": f"http://127.0.0.1:{sdk.port}{sdk.path}"})


def change_tools(api, server_path, tenant):
    assert api.post(f"{server_path}/call", {"name": "upgrade"}).json()["result"] == "Upgraded."
    wait_until(lambda: connections.get_pool().get_changed_servers(str(tenant.pk)))


def test_the_next_task_gets_the_changed_tools(server_path, api, tenant, simulator):
    change_tools(api, server_path, tenant)
    assert run_scripted_task(api, simulator, Call("notes_ping"))["status"] == "completed"
    assert "Pong." in get_tool_results(simulator)[0]
    assert "notes_add_note" not in get_offered_tools_text(simulator)
    assert AuditEntry.objects.filter(action="refreshed").count() == 1


@STATELESS_MODE
def test_the_api_lists_the_changed_tools(server_path, api, tenant):
    change_tools(api, server_path, tenant)
    names = [tool["own_name"] for tool in api.get(f"{server_path}/tools").json()["results"]]
    assert names == ["confirm", "ping", "upgrade"]


@STATELESS_MODE
def test_a_new_connection_finds_a_missed_change_and_stores_only_a_different_list(server_path, sdk, api, simulator):
    listing_id = McpListing.objects.get().pk
    connections.get_pool().close()
    run_scripted_task(api, simulator)
    assert McpListing.objects.get().pk == listing_id

    connections.get_pool().close()
    sdk.tools.add_tool(lambda: "Pong.", "ping", annotations=READ_ONLY)
    run_scripted_task(api, simulator, Call("notes_ping"))
    assert "Pong." in get_tool_results(simulator)[0]


def test_a_managed_servers_failure_reaches_the_tenant_without_its_cause(notes, api, internal_api, tenant, simulator):
    register_server(internal_api, build_http_transport(notes), build_internal_servers_path(tenant))
    connections.get_pool().close()
    notes.rejects_requests = True
    [warning] = list_events(run_scripted_task(api, simulator), "warning")
    [listed_server] = api.get("/api/v1/mcp-servers").json()["results"]
    assert (
        warning["message"]
        == listed_server["last_error"]
        == "The MCP server 'Notes' is unavailable: staff can see the cause."
    )
    assert "HTTP 401" in internal_api.get(build_internal_servers_path(tenant)).json()["results"][0]["last_error"]


def test_hanging_servers_are_reported_by_name_and_start_no_thread_each(
    api, agent, settings, transactional_db, monkeypatch
):
    with WireServer() as wire:
        settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [wire.host]
        names = [f"server{index}" for index in range(25)]
        for name in names:
            register_server(api, build_http_transport(wire), name=name, tool_prefix=name)
        McpServer.objects.update(endpoint={"type": "http", "url": f"http://{wire.host}/hang"})
        for server in McpServer.objects.all():
            server.save()
        executor, starting_thread_ids, start_thread = build_agent_executor(agent), [], threading.Thread.start
        monkeypatch.setattr(
            threading.Thread,
            "start",
            lambda thread: starting_thread_ids.append(threading.get_ident()) or start_thread(thread),
        )

        messages = hide_unreachable_servers(executor, 0.1)

        assert threading.get_ident() not in starting_thread_ids
        assert sorted(messages) == sorted(
            f"The MCP server '{name}' is unavailable: it is still starting." for name in names
        )
