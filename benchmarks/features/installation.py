"""A populated installation, its simulator and MCP server, and the clients that call it."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack

from django.conf import settings
from django.contrib.auth.models import User
from django.test import Client

from agents.execution.claim_loop import run_ready_tasks
from agents.models import Agent, McpServer, Task
from agents.models.tasks import ACTIVE_STATUSES
from benchmarks.features import data
from benchmarks.features.fake_services import ANSWER
from benchmarks.speed.harness import ROOT, run_process
from kernova_site.wiring import SERVICES
from routing.models import AgentRouting
from tenants.models import Tenant
from tests.service.factories import create_api_client, make_internal_admin
from webhooks.models import Callback


def require_success(response):
    """Read the whole body and return `response`. Raise `RuntimeError` for an error status."""
    body = response.getvalue()
    if response.status_code >= 400:
        raise RuntimeError(f"The request returned HTTP {response.status_code}: {body[:300]!r}")
    return response


def send_request(client, method, path, body=None):
    return require_success(getattr(client, method)(path, body))


def clear_queue():
    Task.objects.filter(status__in=ACTIVE_STATUSES).update(status="failed")
    return ()


class Installation:
    def __init__(self, stack: ExitStack, sizes):
        self.sizes = sizes
        self._start_fake_services(stack)
        is_new = not Tenant.objects.exists()
        if is_new:
            data.create_tenants(sizes)
            AgentRouting.objects.create(
                agent_id=data.LARGE_TENANT_ID, tenant_id=data.LARGE_TENANT_ID, version=1, policy={"max_rounds": 300}
            )
            make_internal_admin(username="operator")
        # Delete an earlier run's callbacks, whose server no longer exists.
        Callback.objects.filter(enabled=True).delete()
        self.operator = User.objects.get(username="operator")
        self.api, self.small_api = (
            create_api_client(Tenant.objects.get(pk=tenant_id))
            for tenant_id in (data.LARGE_TENANT_ID, data.SMALL_TENANT_ID)
        )
        self.internal, self.admin = create_api_client(user=self.operator), Client()
        self.admin.force_login(self.operator)
        self.server = self._connect_server()
        self.agent_with_all_tools = Agent.objects.get(tenant=data.LARGE_TENANT_ID, name="Agent 0")
        clear_queue()
        # It also loads the libraries that a first task loads.
        sample = self.run_task("rounds", 2)
        if is_new:
            data.populate_database(sample, sizes)

    def _start_fake_services(self, stack):
        def start_module(*arguments):
            child = stack.enter_context(run_process(sys.executable, "-m", *arguments, stdout=subprocess.PIPE, cwd=ROOT))
            return child.stdout

        simulator = start_module("runtime.simulator", "--responder", "benchmarks.features.fake_services:build_reply")
        tools = start_module("benchmarks.features.fake_services", str(self.sizes["tools"]))
        variables = json.loads(simulator.readline())["environ"]
        os.environ.update({name: value for name, value in variables.items() if name.startswith("ANTHROPIC")})
        host = tools.readline().strip()
        settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [host]
        self.transport = {"type": "http", "url": f"http://{host}/mcp"}

    def _connect_server(self):
        McpServer.objects.all().delete()
        fields = {"name": "Shop", "tool_prefix": "shop_", "transport": self.transport}
        server = require_success(self.api.post("/api/v1/mcp-servers", fields)).json()["id"]
        require_success(self.api.post(f"/api/v1/mcp-servers/{server}/connect"))
        return server

    def submit_task(self, script="answer", size=0, *, api=None, **fields):
        goal = f"Check the green orders of AB-77 and their memories. [{script} {size} {uuid.uuid4().hex}]"
        return require_success(
            (api or self.api).post("/api/v1/tasks", {"goal": goal, "synthesize": False, **fields})
        ).json()

    def run_task(self, *script, **fields):
        submitted = self.submit_task(*script, **fields)
        run_ready_tasks(SERVICES)
        task = Task.objects.get(pk=submitted["id"])
        if task.result != ANSWER:
            raise RuntimeError(f"The task ended as {task.status}. {task.error_message}")
        if failed := task.trace.filter(type="tool_call").exclude(data__status="ok").first():
            raise RuntimeError(f"A tool call failed: {failed.data['result']}")
        return task
