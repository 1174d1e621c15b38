import pytest
from django.db import connection

from agents.mcp import connections, servers
from agents.mcp.tools import load_server_tools
from agents.models import McpListing, McpServer
from runtime.simulator import Call, Say
from tenants.models import AuditEntry
from tests.service.factories import AgentFactory, create_api_client
from tests.service.tools.helpers import (
    NotesServer,
    build_http_transport,
    build_internal_servers_path,
    get_offered_tools_text,
    get_tool_decision,
    get_tool_results,
    list_events,
    list_pending_approvals,
    register_server,
    resume_task,
    run_scripted_task,
    update_fields,
)  # fmt: skip
from tests.waiting import wait_until

SERVERS_URL = "/api/v1/mcp-servers"
PUBLIC_TRANSPORT = {"type": "http", "url": "https://mcp.example.com/mcp"}
ENV_CONDITION = {"kind": "env", "name": "OPERATOR_SETTING"}


def build_add_call(text):
    return Call("notes_add", {"text": text})


def post_tool_call(client, server, name, **fields):
    return client.post(f"{server}/call", {"name": name, **fields})


def test_a_server_is_registered_connected_called_and_disconnected(notes, api, agent):
    server = register_server(api, build_http_transport(notes), connect=False)
    assert (api.get(server).json()["connected"], notes.requests) == (False, [])
    connected = api.post(f"{server}/connect").json()
    assert (connected["connected"], connected["tool_count"]) == (True, 4)
    assert {tool["name"]: tool["effect"] for tool in connected["tools"]} == {
        "notes_add": "write", "notes_leak": "read", "notes_read": "read", "notes_wipe": "destructive",
    }  # fmt: skip
    assert api.get(f"{server}/tools").json()["results"] == connected["tools"]
    reply = post_tool_call(api, server, "add", arguments={"text": "hi"}).json()
    assert (reply, notes.notes) == ({"result": "Added.", "failed": False, "in_doubt": False}, ["hi"])

    assert api.post(f"{server}/disconnect").json()["connected"] is False
    assert get_tool_decision(api, agent, "notes_add")["decided_by"] == "registry"
    assert post_tool_call(api, server, "read").json()["error"]["code"] == "server_disconnected"
    assert api.delete(server).status_code == 204
    actions = AuditEntry.objects.filter(object_type="agents.mcpserver").order_by("pk").values_list("action", flat=True)
    assert list(actions) == ["created", "connected", "called", "disconnected", "deleted"]


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"transport": {"type": "stdio", "command": "true"}}, "transport.type"),
        ({"transport": {"type": "http", "url": "http://127.0.0.1/mcp"}}, "transport.url"),
        ({"transport": PUBLIC_TRANSPORT | {"headers": {"X-Key": 7}}}, "transport.headers.X-Key"),
        ({"transport": PUBLIC_TRANSPORT | {"trusted": True}}, "transport.trusted"),
        ({"transport": []}, "transport"),
        ({"transport": None}, "transport"),
        ({"availability": {"allOf": [{"kind": "always"}, {"kind": "moon"}]}}, "availability.allOf[1].kind"),
        (
            {"availability": {"allOf": [{"anyOf": [{"kind": "always"}, ENV_CONDITION]}]}},
            "availability.allOf[0].anyOf[1].kind",
        ),
        ({"tool_prefix": "two words"}, "tool_prefix"),
        ({"managed": True}, "managed"),
    ],
)
def test_bad_settings_are_refused_with_their_path(api, fields, path):
    server = register_server(api, PUBLIC_TRANSPORT, connect=False)
    before = api.get(SERVERS_URL).json()
    for response in (
        api.post(SERVERS_URL, {"name": "New", "transport": PUBLIC_TRANSPORT} | fields),
        api.patch(server, fields),
    ):
        assert list(response.json()["error"]["fields"]) == [path]
    assert api.get(SERVERS_URL).json() == before


def test_names_are_unique_and_servers_are_limited(api, monkeypatch):
    register_server(api, PUBLIC_TRANSPORT, connect=False)
    assert "name" in api.post(SERVERS_URL, {"name": "Notes", "transport": PUBLIC_TRANSPORT}).json()["error"]["fields"]
    monkeypatch.setattr(servers, "MAX_SERVERS", 1)
    assert (
        api.post(SERVERS_URL, {"name": "More", "transport": PUBLIC_TRANSPORT}).json()["error"]["code"]
        == "too_many_servers"
    )


def test_a_tenant_sees_and_calls_a_managed_server_but_cannot_change_it(
    transactional_db, api, tenant, internal_api, time_server, monkeypatch
):
    monkeypatch.setenv("OPERATOR_SETTING", "1")
    internal_path = register_server(
        internal_api, time_server, build_internal_servers_path(tenant), availability=ENV_CONDITION
    )
    server = f"{SERVERS_URL}/{internal_path.rpartition('/')[2]}"
    tenant_view = api.get(server).json()
    assert (tenant_view["transport"], tenant_view["availability"], tenant_view["managed"]) == (
        {"type": "stdio"},
        None,
        True,
    )
    assert internal_api.get(internal_path).json()["transport"] == time_server | {"env_names": []}
    attempts = [api.patch(server, {"transport": PUBLIC_TRANSPORT}), api.delete(server)]
    attempts += [api.post(f"{server}/{verb}") for verb in ("connect", "disconnect")]
    assert [reply.status_code for reply in attempts] == [403] * 4
    assert (
        "Asia/Tokyo"
        in post_tool_call(api, server, "get_current_time", arguments={"timezone": "Asia/Tokyo"}).json()["result"]
    )


def test_only_a_server_that_staff_registered_may_be_private(notes, settings, tenant, api, internal_api):
    tenant_path = register_server(api, build_http_transport(notes), connect=False)
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = []
    connections.get_pool.cache_clear()
    internal_path = f"{build_internal_servers_path(tenant)}/{tenant_path.rpartition('/')[2]}"
    for client, path in ((api, tenant_path), (internal_api, internal_path)):
        assert "not a public address" in client.post(f"{path}/connect").json()["error"]["message"]
    assert internal_api.patch(internal_path, {"transport": {"type": "stdio", "command": "true"}}).status_code == 400
    assert notes.requests == []
    register_server(internal_api, build_http_transport(notes), build_internal_servers_path(tenant), name="Trusted")


def test_tenants_share_neither_servers_nor_connections(server, notes, other_api, other_tenant, internal_api):
    replies = [other_api.get(server), other_api.post(f"{server}/disconnect"), post_tool_call(other_api, server, "read")]
    replies.append(internal_api.get(f"{build_internal_servers_path(other_tenant)}/{server.rpartition('/')[2]}"))
    assert [reply.status_code for reply in replies] == [404] * 4
    assert get_tool_decision(other_api, other_tenant.agents.get(), "notes_read")["decided_by"] == "registry"
    register_server(other_api, build_http_transport(notes))
    assert len(connections.get_pool()._connections) == 2


def test_a_direct_call_obeys_the_executor(server, notes, api, tenant, internal_api):
    notes.notes.append("kept")
    manager, restricted_client = (
        create_api_client(tenant, scopes=["manage"]),
        create_api_client(tenant, tool_policy={"deny": ["wipe"]}),
    )
    restricted_agent = AgentFactory(tenant=tenant, tool_policy={"allow": []})
    refusals = [
        post_tool_call(manager, server, "wipe"),
        post_tool_call(restricted_client, server, "notes_wipe"),
        post_tool_call(api, server, "wipe", agent=str(restricted_agent.pk)),
        post_tool_call(api, server, "add", arguments={"text": 7}),
        post_tool_call(api, server, "missing"),
    ]
    codes = [reply.json()["error"]["code"] for reply in refusals]
    assert codes == ["approval_required", "tool_refused", "tool_refused", "invalid_input", "not_found"]
    update_fields(tenant, paused=True)
    assert (post_tool_call(api, server, "wipe").status_code, notes.notes) == (409, ["kept"])
    update_fields(tenant, paused=False)
    assert (post_tool_call(api, server, "wipe").status_code, notes.notes) == (200, [])
    assert (
        post_tool_call(
            internal_api, f"{build_internal_servers_path(tenant)}/{server.rpartition('/')[2]}", "wipe"
        ).status_code
        == 200
    )


@pytest.mark.parametrize(("prefix", "holder"), [("notes_", "the MCP server 'Notes'"), ("kernel.", "Kernova")])
def test_a_name_that_is_taken_is_reported_and_cannot_be_called(server, notes, api, prefix, holder):
    second = register_server(api, build_http_transport(notes), name="Second", tool_prefix=prefix)
    assert f"is taken by {holder}" in api.get(f"{second}/tools").json()["results"][0]["problem"]
    assert {tool["problem"] for tool in api.get(f"{server}/tools").json()["results"]} == {""}
    assert post_tool_call(api, second, "wipe").json()["error"]["code"] == "tool_unusable"


def test_a_managed_server_wins_a_name_collision_with_an_older_tenant_server(
    server, notes, api, tenant, internal_api, simulator
):
    register_server(
        internal_api,
        build_http_transport(notes, Authorization="Bearer of-the-staff"),
        build_internal_servers_path(tenant),
        name="Managed",
    )
    assert "is taken by the MCP server 'Managed'" in api.get(f"{server}/tools").json()["results"][0]["problem"]
    run_scripted_task(api, simulator, Call("notes_leak", {"fail": False}))
    assert "Bearer of-the-staff" in get_tool_results(simulator)[0]


def test_new_credentials_keep_the_tools_and_a_new_address_drops_them(server, notes, api):
    assert api.patch(server, {"transport": build_http_transport(notes, Authorization="Bearer rotated-key")}).json()[
        "connected"
    ]
    post_tool_call(api, server, "read")
    assert notes.requests[-1] == "Bearer rotated-key"
    assert not api.patch(server, {"transport": PUBLIC_TRANSPORT}).json()["connected"]


def test_tasks_share_the_connection_and_the_built_tools(
    server, notes, api, agent, simulator, django_assert_num_queries
):
    before, tools = len(notes.requests), load_server_tools(agent.tenant_id)
    for text in "ab":
        assert run_scripted_task(api, simulator, build_add_call(text))["status"] == "completed"
    assert (notes.notes, len(notes.requests) - before) == (["a", "b"], 2)
    with django_assert_num_queries(1):
        assert load_server_tools(agent.tenant_id) == tools


@pytest.mark.parametrize(
    "stop",
    [
        lambda: McpListing.objects.all().delete(),
        lambda: McpServer.objects.all().delete(),
        lambda: McpServer.objects.update(enabled=False),
        lambda: McpServer.objects.update(credentials={"headers": {"X-Key": "another"}}),
    ],
    ids=["disconnected", "deleted", "switched off", "changed"],
)
def test_a_running_tasks_next_call_is_stopped_from_any_process(server, notes, api, simulator, run_in_background, stop):
    notes.call_hooks["add"] = lambda: run_in_background(stop).result()
    task = run_scripted_task(api, simulator, Say(calls=[build_add_call("first"), build_add_call("second")]))
    assert (task["status"], notes.notes) == ("completed", ["first"])
    assert "has been disconnected, switched off or changed" in get_tool_results(simulator)[1]


def test_a_worker_closes_a_server_that_another_process_disconnected(server, api, simulator):
    run_scripted_task(api, simulator)
    [mcp_connection] = connections.get_pool()._connections
    connections.close_inactive_connections()
    assert mcp_connection.is_open
    McpListing.objects.all().delete()
    connections.close_inactive_connections()
    assert not mcp_connection.is_open


def test_an_unreachable_servers_tools_are_hidden_until_it_recovers(server, notes, api, agent, simulator):
    connections.get_pool().close()
    notes.rejects_requests = True
    task = run_scripted_task(api, simulator, build_add_call("lost"))
    [warning] = list_events(task, "warning")
    assert (task["status"], warning["code"]) == ("completed", "mcp_server_unavailable")
    assert task["warnings"] == [warning]
    assert not simulator.requests[0].conversation.tools
    assert "'Notes' is unavailable: HTTP 401" in warning["message"]
    assert api.get(server).json()["last_error"] == warning["message"]
    assert get_tool_decision(api, agent, "notes_add")["diagnostics"] == [
        {"reason": "server-unavailable", "message": warning["message"]}
    ]
    assert [post_tool_call(api, server, "read").status_code, api.post(f"{server}/connect").status_code] == [502, 502]

    notes.rejects_requests = False
    assert api.post(f"{server}/connect").json()["last_error"] == ""
    run_scripted_task(api, simulator)
    assert "notes_add" in get_offered_tools_text(simulator)


def test_a_server_that_dies_under_an_open_connection_costs_one_failed_call(
    transactional_db, api, agent, tenant, internal_api, simulator
):
    stopped_server = NotesServer()
    update_fields(agent, tool_policy={"allow": ["notes_*"]})
    register_server(internal_api, build_http_transport(stopped_server), build_internal_servers_path(tenant))
    stopped_server.stop()
    assert run_scripted_task(api, simulator, Call("notes_read"))["status"] == "completed"
    assert "is unavailable" in get_tool_results(simulator)[0]
    assert list_events(run_scripted_task(api, simulator), "warning")


def test_a_server_whose_tools_the_agent_may_not_use_is_not_contacted(server, notes, api, agent, simulator):
    connections.get_pool().close()
    update_fields(agent, tool_policy={"deny": ["notes_*"]})
    before = len(notes.requests)
    assert (run_scripted_task(api, simulator)["status"], len(notes.requests)) == ("completed", before)


def test_an_approved_call_is_not_sent_to_a_server_that_was_switched_off(server, notes, api, simulator):
    notes.notes.append("kept")
    task = run_scripted_task(api, simulator, Call("notes_wipe"))
    api.patch(server, {"enabled": False})
    api.post(f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve")
    assert (resume_task(task).status, notes.notes) == ("completed", ["kept"])
    assert "is switched off" in get_tool_results(simulator)[0]


def test_no_database_connection_is_held_during_a_call(server, notes, api, simulator):
    if connection.vendor != "postgresql":
        pytest.skip("Only PostgreSQL's connections come from a limited pool.")
    pool, idle = connection.pool, []

    def count_connections_in_use():
        stats = pool.get_stats()
        return stats["pool_size"] - stats["pool_available"]

    # A connection that the pool is still opening also counts as in use, hence the wait.
    notes.call_hooks["add"] = lambda: idle.append(
        wait_until(lambda: count_connections_in_use() == 0, timeout_seconds=5)
    )
    run_scripted_task(api, simulator, build_add_call("by a task"))
    post_tool_call(api, server, "add", arguments={"text": "directly"})
    assert idle == [True, True]
