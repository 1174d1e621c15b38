import json
import logging
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from runtime.tools.availability import AvailabilitySignals, partition_by_availability
from runtime.tools.base import Effect, OutcomeUnknown, ToolContext, ToolError
from runtime.tools.mcp import ServerConfig, ServerUnavailable, StdioTransport, ToolListing, paging, parse_transport
from tests.mcp_servers import git_repository, git_server, run_git, time_server  # noqa: F401
from tests.runtime.tools.connections import ensure_connected

SECRET = "sk-planted-secret"


@pytest.fixture
def event_log(tmp_path):
    return tmp_path / "events"


@pytest.fixture
def make_config(event_log):
    def build_config(launcher=(), **settings):
        script = Path(__file__).with_name("faulty_server.py")
        command, *args = *launcher, sys.executable, "-IS", str(script), json.dumps({"log": str(event_log)} | settings)
        return ServerConfig("acme", "1", "Faulty", StdioTransport(command, tuple(args), {"TOKEN": SECRET}), "u_")

    return build_config


# The trailing command prevents an `exec`, so the shell stays the server's parent.
LAUNCHER = ("sh", "-c", '"$@"; true', "sh")


def build_tool_entry(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}} | fields


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def wait_for_exit(pid):
    deadline = time.monotonic() + 20
    while is_running(pid):
        assert time.monotonic() < deadline, f"process {pid} is still running"
        time.sleep(0.05)


def test_the_git_server_reads_and_commits(pool, git_server, git_repository):  # noqa: F811
    config = ServerConfig("acme", "1", "Git", parse_transport(git_server), "repo_")
    stored = json.dumps(pool.connect(config).to_json())
    visibility = partition_by_availability(
        pool.build_tools(config, ToolListing.from_json(json.loads(stored))), AvailabilitySignals()
    )
    tools = {tool.name: tool for tool in visibility.visible}
    repository_arguments = {"repo_path": str(git_repository)}
    assert visibility.hidden == ()
    assert tools["repo_git_log"].unprefixed_name == "git_log"
    assert [tools[f"repo_git_{name}"].effect for name in ("log", "commit", "reset")] == list(Effect)
    assert "Start the notes" in tools["repo_git_log"].run(repository_arguments, ToolContext())
    tools["repo_git_commit"].run(repository_arguments | {"message": "Add a line"}, ToolContext())
    assert run_git(git_repository, "log", "--format=%s").splitlines() == ["Add a line", "Start the notes"]


def test_the_time_server_answers_and_reports_a_bad_zone(pool, time_server):  # noqa: F811
    config = ServerConfig("acme", "1", "Time", parse_transport(time_server))
    assert [tool.name for tool in pool.connect(config).tools] == ["convert_time", "get_current_time"]
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00+09:00" in pool.call_tool(config, "convert_time", noon)
    with pytest.raises(ToolError, match="Invalid timezone"):
        pool.call_tool(config, "get_current_time", {"timezone": "Nowhere"})


@pytest.mark.parametrize(
    ("paging_mode", "names", "partial"),
    [
        (None, "abcde", ""),
        ("repeating", "bcde", "The server repeated a page cursor."),
        ("endless", "abcde", "The list has more than 200 pages."),
        ("failing", "de", "A later page failed: the index is offline."),
    ],
)
def test_every_page_is_read_and_a_partial_list_reports_the_reason(pool, make_config, paging_mode, names, partial):
    listing = pool.connect(make_config(tools=[build_tool_entry(name) for name in "edcba"], paging=paging_mode))
    assert ("".join(tool.name for tool in listing.tools), listing.partial) == (names, partial)


def test_the_number_of_tools_is_capped(pool, make_config, monkeypatch):
    monkeypatch.setattr(paging, "MAX_TOOLS", 3)
    listing = pool.connect(make_config(tools=[build_tool_entry(name) for name in "abcde"]))
    assert (len(listing.tools), listing.partial) == (3, "The server has more than 3 tools.")


def test_the_size_of_the_list_is_capped_within_a_page_too(pool, make_config, monkeypatch):
    monkeypatch.setattr(paging, "MAX_CHARACTERS", len(str(build_tool_entry("a"))))
    listing = pool.connect(make_config(tools=[build_tool_entry(name) for name in "ab"]))
    assert len(listing.tools) == 1
    assert "The list is longer than" in listing.partial


def test_a_result_of_ten_megabytes_arrives_whole(pool, make_config):
    assert len(pool.call_tool(make_config(), "large", {}).encode()) == 10_200_000


def test_checking_the_schemas_has_a_deadline_too():
    listing = ToolListing.from_wire([build_tool_entry("a"), build_tool_entry("b")], "", deadline=0)
    assert (len(listing.tools), listing.partial) == (1, "Its schemas took too long to check.")


def test_an_unusable_tool_is_hidden_with_a_reason_and_the_rest_are_kept(pool, make_config):
    dangling = {"type": "object", "properties": {"a": {"$ref": "#/absent"}}}
    tools = [
        build_tool_entry("plain"),
        build_tool_entry("untyped", inputSchema={"properties": {"any": True}}, annotations={"readOnlyHint": "yes"}),
        {"description": "It has no name."},
        build_tool_entry("dangling", inputSchema=dangling),
        build_tool_entry("scalar", inputSchema={"type": "string"}),
        build_tool_entry("two words"),
    ]
    config = make_config(tools=tools)
    visibility = partition_by_availability(pool.build_tools(config, pool.connect(config)), AvailabilitySignals())
    assert [(tool.name, tool.effect) for tool in visibility.visible] == [
        ("u_plain", Effect.DESTRUCTIVE),
        ("u_untyped", Effect.DESTRUCTIVE),
    ]
    reasons = {hidden.tool.unprefixed_name: hidden.diagnostics[0].message for hidden in visibility.hidden}
    assert list(reasons) == ["dangling", "scalar", "two words"]
    assert "'/absent' does not exist" in reasons["dangling"]


def test_threads_share_a_connection_but_tenants_and_changed_settings_do_not(pool, make_config):
    config = make_config()
    with ThreadPoolExecutor(8) as threads:
        pids = set(threads.map(lambda _: pool.call_tool(make_config(), "pid", {}), range(32)))
    assert len(pids) == 1
    pids |= {
        pool.call_tool(other_config, "pid", {})
        for other_config in (replace(config, tenant_id="globex"), make_config(changed=True))
    }
    assert len(pids) == 3
    pool.disconnect(config)
    assert sum(map(is_running, pids)) == 1


def test_an_idle_connection_closes_and_reopens_on_demand(make_pool, make_config):
    pool = make_pool(idle_timeout_seconds=0.1)
    wait_for_exit(first := pool.call_tool(make_config(), "pid", {}))
    assert pool.call_tool(make_config(), "pid", {}) != first


def test_the_least_recently_used_connection_is_evicted(make_pool, make_config):
    pool = make_pool(max_connections=2)
    first, second, _, _ = (pool.call_tool(replace(make_config(), server_id=name), "pid", {}) for name in "abac")
    wait_for_exit(second)
    assert is_running(first)


def test_disconnecting_kills_a_server_that_ignores_sigterm_behind_a_launcher(pool, make_config):
    config = make_config(LAUNCHER, ignores_shutdown=True)
    pid = pool.call_tool(config, "pid", {})
    assert is_running(pid)
    pool.disconnect(config)
    assert not is_running(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt its orphaned descendants")
def test_a_descendant_that_left_the_process_group_is_ended_too(pool, make_config):
    pid = pool.call_tool(make_config(), "daemon", {})
    assert is_running(pid)
    pool.close()
    assert not is_running(pid)


WORKER_SCRIPT = """
import sys
from runtime.tools.mcp import McpPool, ServerConfig, StdioTransport
pool, config = McpPool(), ServerConfig("acme", "1", "Faulty", StdioTransport(sys.argv[1], tuple(sys.argv[2:])))
print(pool.call_tool(config, "pid", {}), flush=True)
sys.stdin.read()
"""


def test_a_server_does_not_outlive_a_killed_worker(make_config):
    transport = make_config(LAUNCHER, ignores_shutdown=True).transport
    command = [sys.executable, "-c", WORKER_SCRIPT, transport.command, *transport.args]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]
    ) as worker:
        pid = int(worker.stdout.readline())
        assert is_running(pid)
        worker.kill()
    wait_for_exit(pid)


def test_a_failed_start_begins_a_cooldown_is_logged_without_secrets_and_can_be_retried(
    pool, make_config, event_log, caplog
):
    config = make_config(handshake="exit")
    for _ in range(3):
        with pytest.raises(ServerUnavailable, match="its process ended"):
            ensure_connected(pool, config)
    assert event_log.read_text().split() == ["start"]
    with pytest.raises(ServerUnavailable):
        pool.connect(config)
    assert event_log.read_text().split() == ["start", "start"]
    assert "bad token [redacted]" in caplog.text


def test_a_failed_server_is_retried_after_its_cooldown(make_pool, make_config, event_log):
    pool = make_pool(cooldown_seconds=0)
    for _ in range(2):
        with pytest.raises(ServerUnavailable):
            ensure_connected(pool, make_config(handshake="exit"))
    assert event_log.read_text().split() == ["start", "start"]


def test_an_unanswered_handshake_times_out(make_pool, make_config):
    with pytest.raises(ServerUnavailable, match="did not complete the handshake in time"):
        make_pool(connect_timeout_seconds=0.2).call_tool(make_config(handshake="silent"), "pid", {})


def test_a_missing_command_is_named_as_the_cause_without_its_settings(pool):
    config = ServerConfig("acme", "1", "Gone", StdioTransport("no-such-command", (SECRET,), {"TOKEN": SECRET}))
    with pytest.raises(ServerUnavailable, match="its command was not found") as caught:
        pool.connect(config)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(config)


@pytest.mark.parametrize(("name", "cause"), [("exit", "its process ended"), ("flood", "more than 32,000,000 bytes")])
def test_a_call_that_loses_its_connection_has_an_unknown_outcome_and_is_not_resent(
    pool, make_config, event_log, name, cause
):
    with pytest.raises(OutcomeUnknown, match=cause):
        pool.call_tool(make_config(), name, {})
    pool.call_tool(make_config(), "pid", {})
    assert event_log.read_text().split() == ["start", name, "start", "pid"]


def test_a_connection_is_replaced_after_three_consecutive_timeouts(pool, make_config):
    def get_pid_after_timeouts(count):
        for _ in range(count):
            with pytest.raises(OutcomeUnknown, match="did not answer in time"):
                pool.call_tool(make_config(), "ignore", {}, 0.05)
        return pool.call_tool(make_config(), "pid", {})

    assert get_pid_after_timeouts(0) == get_pid_after_timeouts(2) != get_pid_after_timeouts(3)


def test_disconnecting_fails_a_pending_call(pool, make_config, event_log):
    ensure_connected(pool, make_config())
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(pool.call_tool, make_config(), "ignore", {})
        while "ignore" not in event_log.read_text() and not call.done():
            time.sleep(0.01)
        pool.disconnect(make_config())
        with pytest.raises(OutcomeUnknown, match="it was disconnected"):
            call.result()


def test_a_server_inherits_only_allowlisted_variables(pool, make_config, monkeypatch):
    monkeypatch.setenv("KERNOVA_SECRET_KEY", "planted")
    environment = json.loads(pool.call_tool(make_config(), "environment", {}))
    assert environment["TOKEN"] == SECRET
    assert "PATH" in environment
    assert "KERNOVA_SECRET_KEY" not in environment


def build_text_block(value):
    return {"type": "text", "text": value}


def test_an_error_keeps_its_text_and_structure_but_not_a_secret(pool, make_config, caplog):
    caplog.set_level(logging.INFO)
    error_result = {
        "isError": True,
        "content": [build_text_block(f"Bad key {SECRET}")],
        "structuredContent": {"retry": False},
    }
    for reply, expected in [
        ({"result": error_result}, 'Bad key [redacted]\n{"retry":false}'),
        ({"error": {"code": -32602, "message": SECRET}}, "The MCP server 'Faulty' refused the call: [redacted]."),
    ]:
        with pytest.raises(ToolError) as caught:
            pool.call_tool(make_config(), "reply", reply)
        assert (type(caught.value), str(caught.value)) == (ToolError, expected)
    assert SECRET not in caplog.text


def test_results_become_text_without_duplicating_structured_content(pool, make_config):
    image = {"type": "image", "mimeType": "image/png", "data": "AAAA" * 1000}
    for content, structured, expected in [
        ([build_text_block('{"a": 1}')], {"a": 1}, '{"a": 1}'),
        ([build_text_block("3")], {"result": 3}, "3"),
        ([build_text_block("a"), build_text_block("b")], {"result": ["a", "b"]}, '["a","b"]'),
        ([build_text_block('{"a": 1}')], {"result": [{"a": 1}]}, '[{"a":1}]'),
        ([build_text_block('{"result": [1]}')], {"result": [1]}, '{"result": [1]}'),
        ([build_text_block("[1]"), build_text_block("Page 1 of 9")], {"result": [1]}, "[1]\nPage 1 of 9"),
        ([], {"result": []}, "[]"),
        ([build_text_block("One row")], {"rows": [None]}, 'One row\n{"rows":[null]}'),
        ([], {"a": None}, '{"a":null}'),
        ([image], None, "[Binary image left out: image/png, 3,000 bytes]"),
        ([{"type": "resource", "resource": {"uri": "note://1", "text": "Hi"}}], None, "Hi"),
        ([{"type": "resource_link", "name": "Note", "uri": "note://1"}], None, "[Link: Note note://1]"),
    ]:
        result = {"content": content} | ({"structuredContent": structured} if structured else {})
        assert pool.call_tool(make_config(), "reply", {"result": result}) == expected


@pytest.mark.parametrize(
    ("field_names", "texts", "value", "expected"),
    [
        (["result"], ['{"result":[1]}'], [1], "[1]"),
        (["result"], [], [1], "[1]"),
        (["content"], ["[1]"], [1], "[1]"),
        (["result", "cursor"], ['{"result":[1]}'], [1], '{"result":[1]}'),
        (["result", "cursor"], [], [], '{"result":[]}'),
    ],
)
def test_a_result_has_the_type_that_its_tool_shows(pool, make_config, field_names, texts, value, expected):
    output_schema = {"properties": {name: {"type": "array"} for name in field_names}}
    listing = ToolListing.from_wire([{"name": "reply", "outputSchema": output_schema}], "", time.monotonic() + 60)
    [tool] = pool.build_tools(make_config(), ToolListing.from_json(listing.to_json()))
    result = {"content": list(map(build_text_block, texts)), "structuredContent": {field_names[0]: value}}
    assert tool.run({"result": result}, ToolContext("acme")) == expected
    assert tool.result_schema["type"] == ("array" if expected.startswith("[") else "object")


@pytest.mark.parametrize(("key", "expected"), [("result", [1]), ("rows", {"rows": [1]})])
def test_a_script_gets_the_structured_value_without_the_prose_beside_it(pool, make_config, key, expected):
    entry = {"name": "reply", "outputSchema": {"properties": {key: {"type": "array"}}}}
    [tool] = pool.build_tools(make_config(), ToolListing.from_wire([entry], "", time.monotonic() + 60))
    result = {"content": [build_text_block("One row")], "structuredContent": {key: [1]}}
    assert tool.run({"result": result}, ToolContext("acme", is_script_call=True)) == expected


def test_an_unreadable_answer_leaves_the_outcome_unknown(pool, make_config):
    with pytest.raises(OutcomeUnknown, match="does not follow the protocol"):
        pool.call_tool(make_config(), "reply", {"result": {"resultType": 3}})
