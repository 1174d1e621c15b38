"""Real `web` and `worker` processes."""

import json
import re
import threading

import httpx2
import pytest
from axes.models import AccessAttempt
from django.core.management import CommandError, call_command

from kernova_site.models import Process
from tenants.models import Tenant
from tests.service.factories import AgentFactory
from tests.waiting import wait_until

PUBLIC_URL = "https://kernova.example:8443"


def test_the_production_setup_passes_the_deployment_check_and_works_behind_a_proxy(kernova, api, tenant):
    check = kernova("check", "--deploy", "--tag=security", "--fail-level=WARNING", KERNOVA_PUBLIC_URL=PUBLIC_URL)
    web = kernova("web", "--port", "0", KERNOVA_PUBLIC_URL=PUBLIC_URL).wait_until_ready()
    assert check.popen.wait(90) == 0, check.output
    AgentFactory(tenant=tenant)
    assert (
        web.create_client(api.token)
        .get("/api/v1/agents?limit=1")
        .json()["next"]
        .startswith(f"{PUBLIC_URL}/api/v1/agents?")
    )
    http_headers = {"X-Forwarded-Proto": "http"}
    assert httpx2.get(f"{web.url}/admin/", headers=http_headers).headers["Location"] == f"{PUBLIC_URL}/admin/"
    assert httpx2.get(f"{web.url}/readyz", headers=http_headers | {"Host": "10.0.0.7"}).status_code == 200

    def log_in(password, origin=PUBLIC_URL):
        page = httpx2.get(f"{web.url}/admin/login/")
        headers = {
            "Cookie": page.headers["Set-Cookie"].partition(";")[0],
            "Origin": origin,
            # The client wrote the first address, and the proxy added the second.
            "X-Forwarded-For": "198.51.100.1, 203.0.113.9",
        }
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.text)[1]
        form = {"username": "ops", "password": password, "csrfmiddlewaretoken": token}
        return httpx2.post(f"{web.url}/admin/login/", data=form, headers=headers)

    assert log_in("wrong", origin="https://elsewhere.example").status_code == 403
    assert log_in("wrong").status_code == 200
    assert AccessAttempt.objects.get().ip_address == "203.0.113.9"


def test_web_finishes_its_requests_on_sigterm(kernova, api, run_in_background):
    web = kernova("web", "--port", "0").wait_until_ready()
    task = web.create_client(api.token).post("/api/v1/tasks", json={"goal": "Nobody runs this."}).json()
    upload_started, resume = threading.Event(), threading.Event()

    def generate_slow_body():
        yield b'{"name": "Late"'
        upload_started.set()
        resume.wait(30)
        yield b"}"

    with web.create_client(api.token).stream("GET", f"/api/v1/tasks/{task['id']}/events") as events:
        lines = events.iter_lines()
        next(lines)
        headers = {"Content-Type": "application/json"}
        uploader = web.create_client(api.token)
        # The same connection carries the upload, so the server has accepted it.
        uploader.get("/healthz")
        upload = run_in_background(
            lambda: uploader.post("/api/v1/agents", content=generate_slow_body(), headers=headers)
        )
        assert upload_started.wait(30)
        web.popen.terminate()
        assert "event: submitted" in list(lines)
    wait_until(lambda: is_refusing_connections(web.url))
    resume.set()
    assert (upload.result().status_code, upload.result().headers["Connection"]) == (201, "close")
    assert web.popen.wait(20) == 0
    assert not Process.objects.exists()


def is_refusing_connections(url):
    try:
        httpx2.get(f"{url}/healthz")
    except httpx2.TransportError:
        return True
    return False


def test_a_worker_sends_heartbeats_logs_json_and_blocks_a_process_with_other_keys(kernova, api, simulator, tmp_path):
    simulator.script("Done.")
    worker = kernova("worker", "--concurrency", "3").wait_until_ready()
    incompatible_worker = kernova("worker", KERNOVA_HOME=str(tmp_path / "elsewhere"))
    first_alive_until = Process.live.get(task_slots=3).alive_until
    task = api.post("/api/v1/tasks", {"goal": "A confidential goal."}).json()
    wait_until(lambda: task["id"] in worker.output, timeout_seconds=90)
    wait_until(lambda: Process.live.filter(task_slots=3, alive_until__gt=first_alive_until))

    [line] = (line for line in map(json.loads, worker.output.splitlines()) if "task_id" in line)
    assert (line["task_id"], line["tenant_id"]) == (task["id"], str(api.key.tenant_id))
    assert line["message"] == "The claim ended: completed."
    assert "confidential" not in worker.output
    assert incompatible_worker.popen.wait(90) == 1
    assert "same KERNOVA_ENCRYPTION_KEYS" in incompatible_worker.output
    assert Process.objects.count() == 1


def test_accounts_can_be_created_concurrently_in_a_new_data_directory(kernova, tmp_path):
    variables = {"KERNOVA_HOME": str(tmp_path / "new"), "DATABASE_URL": "", "REDIS_URL": ""}
    processes = [kernova("create_tenant", "acme", **variables), kernova("create_admin", "ops", **variables)]
    assert all(process.read_json_output()["api_key"].startswith("knv_") for process in processes)


def test_no_account_is_created_with_an_invalid_catalogue(db, settings, tmp_path):
    settings.KERNOVA_MODELS_FILE = tmp_path / "missing.yaml"
    with pytest.raises(CommandError, match=r"missing\.yaml"):
        call_command("create_tenant", "acme", skip_checks=False)
    assert not Tenant.objects.exists()
