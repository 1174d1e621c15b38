"""Servers that restart, use the SSE transport, or deviate from the SDK's replies."""

import threading
from dataclasses import replace

import pytest
from starlette.responses import RedirectResponse, Response, StreamingResponse

from runtime.security.ssrf import SsrfGuard
from runtime.tools.base import OutcomeUnknown, ToolError
from runtime.tools.mcp import HttpTransport, ServerUnavailable, parse_transport
from tests.runtime.tools.connections import ensure_connected
from tests.runtime.tools.sdk_server import SdkServer
from tests.runtime.tools.wire_server import WireServer, describe_tool
from tests.waiting import wait_until

ALL_MODES = pytest.mark.parametrize("sdk", ["stateless", "handshake", "sse"], indirect=True)
SSE_MODE = pytest.mark.parametrize("sdk", ["sse"], indirect=True)


def resolve_to_loopback(host):
    return ["127.0.0.1"]


@pytest.fixture
def wire():
    with WireServer() as server:
        yield server


@pytest.fixture
def sdk(request):
    with SdkServer(request.param) as server:
        yield server


@pytest.fixture
def pool(make_pool):
    return make_pool(SsrfGuard(["notes.test"], resolve_to_loopback))


def build_page(*names, **fields):
    return {"result": {"tools": list(map(describe_tool, names)), **fields}}


def get_names(listing):
    return [tool.name for tool in listing.tools]


@pytest.mark.parametrize("status", [400, 401, 404, 410])
def test_a_restarted_server_gets_a_new_session_and_the_call_runs_once(pool, wire, status):
    pool.connect(wire.config)
    wire.unknown_session_status = status
    wire.sessions.clear()
    assert pool.call_tool(wire.config, "save", {}) == "Saved."
    assert wire.calls == ["save"]
    wire.sessions.clear()
    assert get_names(pool.connect(wire.config)) == ["save"]


def test_a_server_error_for_a_lost_session_is_not_resent_but_the_next_call_succeeds(pool, wire):
    pool.connect(wire.config)
    wire.unknown_session_status = 500
    wire.sessions.clear()
    with pytest.raises(OutcomeUnknown):
        pool.call_tool(wire.config, "save", {})
    assert wire.calls == []
    assert pool.call_tool(wire.config, "save", {}) == "Saved."


@pytest.mark.parametrize("reply", [{"error": {"code": -32603, "message": "The session crashed."}}, {}])
def test_a_call_that_ran_and_then_lost_its_session_is_not_resent(pool, wire, reply):
    wire.call_status, wire.call_reply, wire.after_call = 400, reply, wire.sessions.clear
    with pytest.raises(ToolError):
        pool.call_tool(wire.config, "save", {})
    assert wire.calls == ["save"]


def test_a_400_on_a_valid_session_is_not_resent(pool, wire):
    wire.call_status, wire.call_reply = 400, {"error": {"code": -32602, "message": "No such session of the course"}}
    with pytest.raises(ToolError, match="refused the call: HTTP 400, No such session"):
        pool.call_tool(wire.config, "save", {})
    assert (wire.calls, len(wire.sessions)) == (["save"], 1)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"structuredContent": {"id": 7}}, '{"id":7}'),
        ({"structuredContent": [7], "content": None}, "[7]"),
        ({"toolResult": {"id": 7}}, '{"id":7}'),
        ({}, ""),
        ({"content": "Saved."}, "Saved."),
        ({"content": {"type": "text", "text": "Saved."}}, "Saved."),
        ({"content": [{"text": "Saved.", "annotations": 1}], "isError": None}, "Saved."),
        ({"content": [{"type": "text", "text": {"id": 7}}]}, '{"id":7}'),
        ({"content": [{"type": "json", "json": 7}]}, '{"type":"json","json":7}'),
        ({"content": [{"type": "image", "data": "AAAA", "mimeType": None}]}, "[Binary image left out: , 3 bytes]"),
    ],
)
def test_a_result_that_the_sdk_would_reject_is_returned(pool, wire, result, expected):
    wire.call_reply = {"result": result}
    assert pool.call_tool(wire.config, "save", {}) == expected


def test_an_error_with_only_structured_content_is_a_known_failure(pool, wire):
    wire.call_reply = {"result": {"structuredContent": {"reason": "locked"}, "isError": True}}
    with pytest.raises(ToolError, match="locked") as caught:
        pool.call_tool(wire.config, "save", {})
    assert type(caught.value) is ToolError


def test_an_output_schema_is_never_evaluated(pool, wire):
    output_schema = {"type": "object", "properties": {"id": {"pattern": "^(a+)+$"}}, "required": ["absent"]}
    wire.pages[None] = {"result": {"tools": [describe_tool("save", outputSchema=output_schema)]}}
    wire.call_reply = {"result": {"content": [], "structuredContent": {"id": "a" * 20 + "!"}}}
    pool.connect(wire.config)
    assert pool.call_tool(wire.config, "save", {}) == '{"id":"' + "a" * 20 + '!"}'


def test_an_input_required_result_names_the_question(pool, wire):
    params = {"message": "Which account?", "requestedSchema": {"type": "object", "properties": {}}}
    requests = {"account": {"method": "elicitation/create", "params": params}}
    wire.call_reply = {"result": {"resultType": "input_required", "inputRequests": requests}}
    with pytest.raises(ToolError, match=r"asked for input.*Which account\?") as caught:
        pool.call_tool(wire.config, "save", {})
    assert (type(caught.value), wire.calls) == (ToolError, ["save"])


@ALL_MODES
def test_a_tool_that_asks_for_input_is_a_known_failure(pool, sdk):
    with pytest.raises(ToolError, match="asked for input") as caught:
        pool.call_tool(sdk.config, "confirm", {})
    assert type(caught.value) is ToolError


@pytest.mark.parametrize(
    ("next_page", "expected"),
    [
        (build_page("b"), ["a", "b"]),
        (build_page("b", nextCursor=""), ["a", "b"]),
        (build_page("a", nextCursor=""), ["a"]),
        (build_page("a", nextCursor="page-2"), ["a"]),
        ({"error": {"code": -32602, "message": "Invalid cursor"}}, ["a"]),
    ],
)
def test_an_empty_cursor_is_followed_once(pool, wire, next_page, expected):
    wire.pages = {None: build_page("a", nextCursor=""), "": next_page}
    listing = pool.connect(wire.config)
    assert (get_names(listing), listing.partial, wire.cursors) == (expected, "", [None, ""])


@ALL_MODES
def test_a_list_changed_notification_marks_the_server_until_it_is_listed(pool, sdk):
    pool.connect(sdk.config)
    assert pool.get_changed_servers("acme") == []
    assert pool.call_tool(sdk.config, "upgrade", {}) == "Upgraded."
    wait_until(lambda: pool.get_changed_servers("acme") == [sdk.config])
    assert pool.get_changed_servers("globex") == []
    assert get_names(pool.connect(sdk.config)) == ["confirm", "ping", "upgrade"]
    assert pool.get_changed_servers("acme") == []


@SSE_MODE
def test_an_sse_server_is_listed_and_called_with_the_headers(pool, sdk):
    config = replace(sdk.config, transport=parse_transport({"type": "sse", **vars(sdk.config.transport)}))
    assert "add_note" in get_names(pool.connect(config))
    assert [pool.call_tool(config, "add_note", {"text": "hi"}) for _ in range(2)] == ["1", "2"]
    assert [method for method, _ in sdk.requests].count("GET") == 1
    assert {authorization for _, authorization in sdk.requests} == {b"Bearer sk-planted"}


@SSE_MODE
def test_the_sse_stream_passes_the_ssrf_guard(make_pool, sdk, monkeypatch):
    """The host is public for the streamable HTTP attempt, and private by the time of the SSE attempt."""
    monkeypatch.setattr("runtime.security.ssrf.is_public_address", lambda address: len(sdk.requests) < 2)
    with pytest.raises(ServerUnavailable, match="not a public address"):
        make_pool(SsrfGuard(resolver=resolve_to_loopback)).connect(sdk.config)
    assert [method for method, _ in sdk.requests] == ["POST", "POST"]


@SSE_MODE
def test_an_sse_server_cannot_direct_requests_to_another_origin(pool, sdk, wire):
    other_url = f"http://notes.test:{wire.server_port}/hang"
    sdk.overrides["GET"] = [Response(f"event: endpoint\ndata: {other_url}\n\n", media_type="text/event-stream")]
    with pytest.raises(ServerUnavailable, match="another origin"):
        pool.connect(sdk.config)
    pool.connect(sdk.config)
    sdk.overrides["POST"] = [RedirectResponse(other_url)]
    with pytest.raises(ToolError, match="HTTP 307"):
        pool.call_tool(sdk.config, "add_note", {"text": "hi"})
    assert not wire.hanging.acquire(blocking=False)


@SSE_MODE
def test_an_sse_stream_follows_a_redirect_within_its_origin(pool, sdk):
    sdk.overrides["GET"] = [RedirectResponse("/sse?redirected")]
    assert pool.connect(sdk.config).tools


@SSE_MODE
def test_sse_failures_are_classified_and_a_lost_session_is_replaced(pool, sdk):
    pool.connect(sdk.config)
    for status, error_type in [(429, ToolError), (502, OutcomeUnknown)]:
        sdk.overrides["POST"] = [Response(status_code=status)]
        with pytest.raises(ToolError, match=f"HTTP {status}") as caught:
            pool.call_tool(sdk.config, "add_note", {"text": "hi"})
        assert type(caught.value) is error_type
    sdk.overrides["POST"] = [Response(status_code=404)] * 2
    assert pool.call_tool(sdk.config, "add_note", {"text": "hi"}) == "1"


@SSE_MODE
def test_an_oversized_sse_event_ends_the_connection(pool, sdk):
    chunks = ["event: endpoint\ndata: /ignored\n\ndata: ", *["x" * 1_000_000] * 33]
    sdk.overrides["GET"] = [StreamingResponse(iter(chunks), media_type="text/event-stream")]
    sdk.overrides["POST"] = [Response(status_code=status) for status in (405, 405, 202)]
    with pytest.raises(ServerUnavailable, match="more than 32,000,000 bytes"):
        pool.connect(sdk.config)


def start_hanging_connections(pool, wire, tenant_id, count, host=None):
    transport = HttpTransport(f"http://{host or wire.host}/hang")
    for index in range(count):
        config = replace(wire.config, tenant_id=tenant_id, server_id=str(index), transport=transport)
        with pytest.raises(ServerUnavailable, match="still starting"):
            ensure_connected(pool, config, 0)


def test_hanging_servers_of_other_tenants_do_not_evict_a_connection(pool, wire):
    pool.connect(wire.config)
    for tenant_id in "abcd":
        start_hanging_connections(pool, wire, tenant_id, 25)
    assert pool.call_tool(replace(wire.config, tenant_id="globex"), "save", {}) == "Saved."
    assert pool.call_tool(wire.config, "save", {}) == "Saved."
    assert len(wire.sessions) == 2


def test_a_tenant_at_its_limit_is_refused_while_another_connects_to_a_full_pool(make_pool, wire):
    pool = make_pool(max_connections=2, max_tenant_connections=2)
    hanging = [
        replace(wire.config, server_id=name, transport=HttpTransport(f"http://{wire.host}/hang")) for name in "ab"
    ]
    waiter = threading.Thread(target=pool.find_unreachable, args=([(config, 30) for config in hanging],))
    waiter.start()
    assert all(wire.hanging.acquire(timeout=30) for _ in hanging)
    with pytest.raises(ServerUnavailable, match="organisation has 2 MCP connections in use"):
        pool.call_tool(wire.config, "save", {})
    assert pool.call_tool(replace(wire.config, tenant_id="globex"), "save", {}) == "Saved."
    pool.close()
    waiter.join()


def test_hanging_dns_lookups_of_other_tenants_do_not_delay_a_connection(make_pool, wire):
    def resolve(host):
        if host == "slow.test":
            wire.stopping.wait()
        return ["127.0.0.1"]

    pool = make_pool(SsrfGuard(resolver=resolve))
    for tenant_id in "ab":
        start_hanging_connections(pool, wire, tenant_id, 25, f"slow.test:{wire.server_port}")
    try:
        assert pool.call_tool(wire.config, "save", {}, timeout_seconds=8) == "Saved."
    finally:
        wire.stopping.set()
