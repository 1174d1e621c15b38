"""Dump a small installation of a release, with live tasks and a row in every table.

Run it with the interpreter of that release's virtual environment, once for each database:

    python create_fixture.py version_1.sqlite.sql
    DATABASE_URL=postgres://... python create_fixture.py version_1.postgresql.sql

It drives the `kernova` command and the HTTP API, so every stored value is written by the release itself.
"""

import base64
import hashlib
import hmac
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx2

from runtime.simulator import NO_USAGE, Call, Disconnect, Fail, Say, Simulator

ENCRYPTION_KEY = base64.urlsafe_b64encode(b"a key for the upgrade test alone").decode()
IMAGE_URL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
# Sent with the Idempotency-Key "order-1".
IDEMPOTENT_REQUEST = {
    "goal": "Café: name a colour.",
    "priority": "high",
    "max_cost_cents": 50,
    "timeout_seconds": 600,
    "synthesize": False,
    "images": [IMAGE_URL],
    "context": {"plan": "pro", "seats": 3},
}
RECORDS = {
    "brands": {"name": "Acme", "voice": "Plain."},
    "products": {"name": "Blue mug", "sku": "M-1", "price": "12.50", "attributes": {"ml": 350}},
    "segments": {"name": "Campers", "criteria": {"age": [18, 40]}},
    "playbooks": {"name": "Returns", "content": "Sixty days."},
    "strategies": {"name": "Spring", "content": "Lead with mugs.", "status": "published"},
    "memories": {"name": "Supplier", "description": "Mugs come from Porto."},
}


def run_command(*arguments):
    return subprocess.run(["kernova", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "The condition was still false after 120 seconds."
        time.sleep(0.1)


class ApiClient:
    def __init__(self, url, token):
        self.http = httpx2.Client(base_url=f"{url}/api/v1", headers={"Authorization": f"Bearer {token}"}, timeout=90)

    def send(self, method, path, body=None, **headers):
        return self.http.request(method, path, json=body, headers=headers).raise_for_status().json()

    def submit_task(self, goal, wait=60, **fields):
        return self.send("POST", f"tasks?wait={wait}", {"goal": goal, "synthesize": False, **fields})["id"]

    def get_task(self, task_id):
        return self.send("GET", f"tasks/{task_id}")


def create_configuration(url, api, staff_api, tenant_id):
    for collection, fields in RECORDS.items():
        api.send("POST", collection, fields)
    allowed = ["product.get", "product.delete", "memory.create", "agent.spawn"]
    clerk = api.send("POST", "agents", {"name": "clerk", "is_default": True, "tool_policy": {"allow": allowed}})
    api.send("POST", "agents", {"name": "helper", "tool_policy": {"allow": ["product.delete"]}})
    policy = {"loop": {"model": "claude-sonnet-5", "timeout_seconds": 90}, "efficiency": {"result_tokens": 2000}}
    staff_api.send("PUT", f"internal/tenants/{tenant_id}/model-routing/{clerk['id']}", policy)
    api.send("POST", "secrets", {"name": "crm", "value": "value-of-the-crm-secret"})
    server = {"name": "Time", "transport": {"type": "stdio", "command": "mcp-server-time", "env": {"TZ": "UTC"}}}
    path = f"internal/tenants/{tenant_id}/mcp-servers"
    staff_api.send("POST", f"{path}/{staff_api.send('POST', path, server)['id']}/connect")
    api.send("POST", "callbacks", {"url": f"{url}/callback"})
    return api.send("POST", "webhooks", {"name": "github", "secret": "value-of-the-hook-secret"})


def create_finished_tasks(url, api, simulator, hook):
    api.send("POST", "tasks?wait=60", IDEMPOTENT_REQUEST, **{"Idempotency-Key": "order-1"})
    simulator.script(Disconnect(), Say("Red.", usage=NO_USAGE))
    api.submit_task("Name another colour.")

    simulator.script(Call("memory_create", {"name": "Favourite", "description": "Likes the blue mug."}), "Noted.")
    api.submit_task("I like this mug.", conversation_id="chat", images=[IMAGE_URL])
    gate = threading.Event()
    simulator.script(Call("product_get", {"id": 1}), Say("It costs 12.50.", gate=gate))
    task_id = api.submit_task("What does it cost?", wait=0, conversation_id="chat")
    wait_until(lambda: not simulator.unused_steps)
    # The rollups have a table for tasks whose calls span two days.
    move_call = f"LlmCall.objects.filter(task='{task_id}', status='succeeded').update(created_at=now() - timedelta(1))"
    run_command("shell", "-c", f"from datetime import timedelta; from django.utils.timezone import now; {move_call}")
    gate.set()

    wait_until(lambda: api.get_task(task_id)["finished_at"])
    body = b'{"action": "opened"}'
    signature = hmac.new(b"value-of-the-hook-secret", body, hashlib.sha256).hexdigest()
    headers = {"X-GitHub-Event": "issues", "X-GitHub-Delivery": "1", "X-Hub-Signature-256": f"sha256={signature}"}
    httpx2.post(url + hook["path"], content=body, headers=headers | {"Content-Type": "application/json"})
    wait_until(lambda: all(task["finished_at"] for task in api.send("GET", "tasks")["results"]))


def create_live_tasks(api, simulator):
    mug_id, cup_id = (api.send("POST", "products", {"name": name})["id"] for name in ("Old mug", "Old cup"))
    simulator.script(Call("product_delete", {"id": mug_id}))
    api.submit_task("Wait for an approval.")

    simulator.script(Call("agent_spawn", {"agent": "helper", "goal": "Delete the old cup.", "fork": True}))
    simulator.script(Call("product_delete", {"id": cup_id}))
    api.submit_task("Wait for a child.", wait=0)
    wait_until(lambda: len(api.send("GET", "approvals?status=pending")["results"]) == 2)

    simulator.script(Say("Never received.", gate=threading.Event()))
    api.submit_task("Lose the worker.", wait=0)
    wait_until(lambda: not simulator.unused_steps)

    simulator.script(Call("product_get", {"id": 1}))
    simulator.responder = lambda _: Fail("rate_limit", retry_after=600)
    task_id = api.submit_task("Wait for a provider.", wait=0)
    wait_until(lambda: api.get_task(task_id)["retry_at"])


def log_in(url, username, password):
    with httpx2.Client(base_url=url) as browser:
        browser.get("/admin/login/")
        form = {"username": username, "password": password, "csrfmiddlewaretoken": browser.cookies["csrftoken"]}
        browser.post("/admin/login/", data=form)


def dump_database(data_directory):
    if database_url := os.environ.get("DATABASE_URL"):
        command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", database_url]
        dump = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        # Without comments, psql's own commands and the session's settings, any connection can run it.
        return re.sub(r"(?m)^(--.*|\\(un)?restrict .*|SET .*|SELECT pg_catalog\.set_config.*|)\n", "", dump)
    with closing(sqlite3.connect(Path(data_directory) / "kernova.sqlite3")) as database:
        return "\n".join(database.iterdump()) + "\n"


def main():
    with tempfile.TemporaryDirectory() as data_directory, Simulator() as simulator:
        os.environ.update(
            simulator.environ("anthropic"),
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            KERNOVA_HOME=data_directory,
            KERNOVA_ENV_FILE=os.devnull,
            KERNOVA_ENCRYPTION_KEYS=ENCRYPTION_KEY,
            KERNOVA_ALLOW_PRIVATE_HOSTS="127.0.0.1",
        )
        run_command("migrate")
        admin, tenant = json.loads(run_command("create_admin", "ops")), json.loads(run_command("create_tenant", "acme"))
        run_command("discover_models")
        server = subprocess.Popen(["kernova", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True)
        try:
            url = server.stdout.readline().split()[-1]
            api, staff_api = ApiClient(url, tenant["api_key"]), ApiClient(url, admin["api_key"])
            log_in(url, "ops", admin["password"])
            log_in(url, "nobody", "incorrect")
            hook = create_configuration(url, api, staff_api, tenant["tenant_id"])
            create_finished_tasks(url, api, simulator, hook)
            create_live_tasks(api, simulator)
            # The rollups and the cache diagnosis are periodic.
            time.sleep(15)
        finally:
            server.kill()
            server.wait()
        # A running worker empties the outbox at once.
        event = "tenant=Tenant.objects.get(), type='budget.threshold', data={'period': 'day'}"
        run_command("shell", "-c", f"OutboxEvent.objects.create({event})")
        Path(sys.argv[1]).write_text(dump_database(data_directory))


if __name__ == "__main__":
    main()
