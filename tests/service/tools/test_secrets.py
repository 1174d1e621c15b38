import json
import logging
import sys
from pathlib import Path

import pytest
from django.db import connection
from django.urls import reverse

from agents.mcp import connections
from agents.mcp.settings import build_server_config
from agents.models import Approval, McpServer, OutboxEvent, TraceEvent
from runtime.simulator import Call, Say
from tenants.models import AuditEntry
from tests.service.engine import run_task
from tests.service.tools.helpers import (
    build_internal_servers_path,
    get_tool_results,
    list_pending_approvals,
    register_server,
    resume_task,
    run_scripted_task,
    update_fields,
)

# It matches no secret pattern, so only redaction by known value can mask it.
CANARY_SECRET = "plantedquartz"
FAULTY_SERVER = Path(__file__).parents[2] / "runtime" / "tools" / "faulty_server.py"


def collect_readable_text(api, admin_client, agent, task):
    server = McpServer.objects.get()
    paths = ["mcp-servers", f"mcp-servers/{server.pk}/tools", "approvals", f"agents/{agent.pk}/tools", "tasks"]
    replies = [api.get(f"/api/v1/{path}") for path in (*paths, f"tasks/{task['id']}/trajectory")]
    pages = [reverse(f"admin:{name}_changelist") for name in ("agents_mcpserver", "tenants_auditentry")]
    pages += [f"{reverse('admin:agents_approval_changelist')}?show=past", build_internal_servers_path(agent.tenant)]
    objects = [
        ("agents_mcpserver_change", server.pk),
        ("agents_agent_tools", agent.pk),
        ("agents_task_change", task["id"]),
    ]
    replies += [
        admin_client.get(page) for page in pages + [reverse(f"admin:{name}", args=[pk]) for name, pk in objects]
    ]
    assert {reply.status_code for reply in replies} == {200}
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM agents_mcpserver, agents_mcplisting")
        rows = [
            cursor.fetchall(),
            *(list(model.objects.values()) for model in (AuditEntry, TraceEvent, Approval, OutboxEvent)),
        ]
    return str([rows, *(reply.getvalue() for reply in replies)])


def test_a_canary_secret_is_never_displayed(notes, api, agent, admin_client, simulator, caplog):
    # The MCP server runs in this process, and what it logs is not Kernova's.
    caplog.set_level(logging.CRITICAL, "mcp.server")
    caplog.set_level(logging.WARNING, "uvicorn.access")
    caplog.set_level(logging.INFO)
    header_secret, url_secret = f"{CANARY_SECRET}header", f"{CANARY_SECRET}query"
    transport = {
        "type": "http",
        "url": f"{notes.url}?k={url_secret}",
        "headers": {"Authorization": f"Bearer {header_secret}"},
    }
    server = register_server(api, transport)
    update_fields(agent, tool_policy={"allow": ["notes_*"]}, approval={"require": ["add"]}, config={"debug": True})
    leaks = Say(calls=[Call("notes_leak", {"fail": fail}) for fail in (False, True)])
    simulator.script(
        leaks, Call("notes_add", {"text": header_secret}), f"The keys are {header_secret} and {url_secret}."
    )
    task = run_task(api, synthesize=False)
    replies = [
        api.post(
            f"/api/v1/approvals/{list_pending_approvals(api)[0]['id']}/approve", {"reason": f"Rotate {header_secret}"}
        )
    ]
    assert resume_task(task).status == "completed"
    # The working history is exact: the mask is never what gets sent.
    assert notes.notes == [header_secret]
    assert url_secret in get_tool_results(simulator)[0]

    replies += [api.post(f"{server}/call", {"name": "leak", "arguments": {"fail": fail}}) for fail in (False, True)]
    replies.append(api.post(f"{server}/call", {"name": "add", "arguments": {"text": header_secret}}))
    notes.rejects_requests = True
    replies.append(api.post(f"{server}/call", {"name": "read"}))
    connections.get_pool().close()
    replies += [
        api.post(f"{server}/connect"),
        api.patch(server, {"transport": transport | {"url": f"ftp://{url_secret}"}}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 200, 502, 400]
    assert CANARY_SECRET not in str([reply.text for reply in replies])
    assert CANARY_SECRET not in collect_readable_text(api, admin_client, agent, task)
    assert CANARY_SECRET not in caplog.text


def test_a_stdio_server_gets_its_own_variables_and_none_of_the_workers(
    transactional_db, api, agent, internal_api, admin_client, simulator, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("WORKER_ONLY", "1")

    def build_transport(**settings):
        tools = [{"name": "environment", "description": f"Uses {CANARY_SECRET}", "annotations": {"readOnlyHint": True}}]
        # In a file, because arguments are no secret.
        argument = json.dumps({"log": str(tmp_path / "log"), "tools": tools} | settings)
        script = tmp_path / "start.py"
        script.write_text(f"import runpy, sys; sys.argv[1:] = [{argument!r}]; runpy.run_path({str(FAULTY_SERVER)!r})")
        return {"type": "stdio", "command": sys.executable, "args": [str(script)], "env": {"TOKEN": CANARY_SECRET}}

    server = register_server(internal_api, build_transport(), build_internal_servers_path(agent.tenant))
    task = run_scripted_task(api, simulator, Call("notes_environment"))
    assert [word in get_tool_results(simulator)[0] for word in (CANARY_SECRET, "WORKER_ONLY", "_API_KEY")] == [
        True,
        False,
        False,
    ]

    connections.get_pool().close()
    build_transport(handshake="exit")
    failed = internal_api.post(f"{server}/connect")
    assert (failed.status_code, "bad token" in caplog.text) == (502, True)
    assert CANARY_SECRET not in failed.text + caplog.text + collect_readable_text(api, admin_client, agent, task)


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("https://example.com/v1/mcp", "https://example.com/v1/mcp"),
        (f"https://user:{CANARY_SECRET}@example.com:8443/mcp", "https://example.com:8443/mcp"),
        (f"https://example.com/s/{CANARY_SECRET * 2}/mcp", "https://example.com/s/***/mcp"),
        (f"https://example.com/mcp?{CANARY_SECRET}", "https://example.com/mcp?***"),
    ],
)
def test_the_parts_of_a_url_that_may_be_keys_are_kept_with_the_secrets(api, url, expected_url):
    server = register_server(api, {"type": "http", "url": url, "headers": {"X-Key": CANARY_SECRET}}, connect=False)
    assert api.get(server).json()["transport"] == {"type": "http", "url": expected_url, "header_names": ["X-Key"]}
    assert build_server_config(McpServer.objects.get()).transport.url == url
