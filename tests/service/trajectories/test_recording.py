import json
from unittest import mock

import pytest
from django.urls import reverse

from agents.lifecycle.approvals import decide_approval
from agents.lifecycle.trajectory import EVENT_BATCH_SIZE, MAX_VALUE_CHARACTERS
from agents.models import Agent, Approval, OutboxEvent, Product, Task, TraceEvent
from agents.models.approvals import ApprovalStatus
from runtime.simulator import Call, Fail, Raw
from tenants.redaction import build_tenant_redactor
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, ProductFactory, create_api_client
from tests.service.subagents.team import build_spawn_call, read_trajectory

STORED_SECRET = "plum-orchard-7731"
PATTERN_SECRET = "ghp_" + "a1B2" * 9


def filter_event_data(events, event_type):
    return [event["data"] for event in events if event["type"] == event_type]


def test_a_trajectory_records_every_event_in_order(api, tenant, team, use_providers):
    use_providers("openai", "anthropic")
    delete = Call("product_delete", {"id": ProductFactory(tenant=tenant).pk})
    team.script_task("root", Fail("billing"), delete, build_spawn_call("child"))
    task = run_task(api, "root", synthesize=False)
    decide_approval(ACTOR, Approval.objects.get(), ApprovalStatus.APPROVED)
    run_tasks()
    events = read_trajectory(api, task["id"])
    assert [event["type"] for event in events if event["type"] != "model_skipped"] == [
        "submitted", "agent_selected", "started", "model_request", "model_request", "approval_requested",
        "approval_decided", "tool_call", "model_request", "child_spawned", "child_finished", "tool_call",
        "model_request", "finished",
    ]  # fmt: skip
    failed, answered, *_ = filter_event_data(events, "model_request")
    assert (failed["reason"], "error" in failed, "request" in answered) == ("unavailable", False, False)
    assert failed["provider"] != answered["provider"]
    assert isinstance(answered["input_tokens"], int)
    (listed,) = (row for row in api.get("/api/v1/trajectories").json()["results"] if row["parent"] is None)
    assert (listed["id"], listed["goal"], listed["event_count"]) == (task["id"], "root", len(events))
    assert listed["duration_ms"] == events[-1]["data"]["duration_ms"] > 0


@pytest.mark.parametrize("enabled_by", ["agent", "setting"])
def test_debug_adds_request_bodies(api, team, settings, enabled_by):
    settings.KERNOVA_DEBUG_TRAJECTORIES = enabled_by == "setting"
    Agent.objects.update(config={"debug": enabled_by == "agent"})
    (call,) = filter_event_data(read_trajectory(api, run_task(api, "Count the teapots")["id"]), "model_request")
    assert "Count the teapots" in json.dumps(call["request"]["messages"])
    assert "product_get" in [tool["name"] for tool in call["request"]["tools"]]


def test_a_long_trajectory_is_exported_whole_in_batches(api, django_assert_num_queries):
    task = api.post("/api/v1/tasks", {"goal": "a\u2028b"}).json()["id"]
    TraceEvent.objects.bulk_create(
        TraceEvent(task_id=task, type="note", data={"n": n}) for n in range(2 * EVENT_BATCH_SIZE)
    )
    response = api.get(f"/api/v1/tasks/{task}/trajectory")
    with django_assert_num_queries(3):
        lines = response.getvalue().decode().splitlines()
    assert [data["n"] for data in filter_event_data(map(json.loads, lines), "note")] == list(
        range(2 * EVENT_BATCH_SIZE)
    )


@pytest.mark.parametrize("path_suffix", ["trajectory", "events"])
def test_only_the_tenants_submit_keys_read_a_trajectory(api, other_api, tenant, path_suffix):
    url = f"/api/v1/tasks/{api.post('/api/v1/tasks', {'goal': 'a'}).json()['id']}/{path_suffix}"
    assert (other_api.get(url).status_code, create_api_client(tenant, scopes=["manage"]).get(url).status_code) == (
        404,
        403,
    )
    assert other_api.get("/api/v1/trajectories").json()["results"] == []


def test_canary_secrets_are_never_displayed_but_tools_write_the_real_values(
    api, admin_client, team, simulator, settings, caplog
):
    settings.KERNOVA_DEBUG_TRAJECTORIES = True
    api.post("/api/v1/secrets", {"name": "crm", "value": STORED_SECRET})
    Agent.objects.update(approval={"require": ["product.create"]})
    platform_key = simulator.environ("anthropic")["ANTHROPIC_API_KEY"]
    goal = f"Use {STORED_SECRET}, {PATTERN_SECRET} and {platform_key}"
    team.script_task(
        goal,
        build_spawn_call(f"Fetch with {STORED_SECRET} {PATTERN_SECRET}"),
        lambda conversation: build_create_call(conversation.results[0]),
        f"Stored {STORED_SECRET}.",
    )
    team.script_task(f"Fetch with {STORED_SECRET} {PATTERN_SECRET}", f"It is {STORED_SECRET}.")

    def build_create_call(child_result):
        return Call("product_create", {"name": "Key", "description": f"{child_result} {PATTERN_SECRET}"})

    def collect_readable_text():
        replies = [api.get("/api/v1/tasks"), api.get("/api/v1/trajectories")]
        replies.append(admin_client.get(reverse("admin:agents_task_changelist")))
        for task in Task.objects.all():
            replies += [
                api.get(f"/api/v1/tasks/{task.pk}{path_suffix}") for path_suffix in ("", "/children", "/trajectory")
            ]
            replies += [
                admin_client.get(reverse(f"admin:agents_task_{page}", args=[task.pk])) for page in ("change", "export")
            ]
        assert {reply.status_code for reply in replies} == {200}
        return str([*(reply.getvalue() for reply in replies), *TraceEvent.objects.values("data"), caplog.text])

    assert run_task(api, goal, synthesize=False)["status"] == "waiting_approval"
    readable_text = collect_readable_text()
    decide_approval(ACTOR, Approval.objects.get(), ApprovalStatus.APPROVED)
    run_tasks()
    readable_text += collect_readable_text()
    assert [secret for secret in (STORED_SECRET, PATTERN_SECRET, platform_key) if secret in readable_text] == []
    written = Product.objects.get().description
    assert (f"It is {STORED_SECRET}." in written, PATTERN_SECRET in written, "[redacted]" in written) == (
        True,
        True,
        False,
    )


def test_the_installations_own_secrets_are_masked_for_every_tenant(tenant, settings):
    settings.SECRET_KEY, settings.KERNOVA_METRICS_TOKEN = "signing-walnut", "scraping-walnut"
    settings.REDIS_URL = "redis://:broker%20walnut@redis.invalid/0"
    with mock.patch.dict(settings.DATABASES["default"], PASSWORD="database-walnut"):
        redactor = build_tenant_redactor(tenant.pk)
    secrets = ["signing-walnut", "scraping-walnut", "broker walnut", "database-walnut"]
    secrets += settings.KERNOVA_ENCRYPTION_KEYS
    assert redactor.redact_known_secrets(secrets) == ["[redacted]"] * len(secrets)


def test_a_provider_error_that_quotes_a_secret_is_masked_in_the_tasks_error(api, simulator):
    api.post("/api/v1/secrets", {"name": "crm", "value": STORED_SECRET})
    provider_error = {"type": "invalid_request_error", "message": f"Cannot read {STORED_SECRET} or {PATTERN_SECRET}"}
    simulator.responder = lambda _: Raw(400, {"type": "error", "error": provider_error})
    task = run_task(api)
    assert "Cannot read [redacted] or [redacted]" in task["error"]["message"]
    readable_text = str([task, read_trajectory(api, task["id"]), *OutboxEvent.objects.values("data")])
    assert (STORED_SECRET in readable_text, PATTERN_SECRET in readable_text) == (False, False)


def test_a_conversation_continues_from_the_unredacted_answer(api, team):
    api.post("/api/v1/secrets", {"name": "crm", "value": STORED_SECRET})
    team.script_task("first", f"It is {STORED_SECRET}.")
    assert run_task(api, "first", conversation_id="chat")["result"] == "It is [redacted]."
    run_task(api, "second", conversation_id="chat")
    assert f"It is {STORED_SECRET}." in team.conversations["second"].text


def test_a_secret_is_redacted_before_its_value_is_truncated(api):
    api.post("/api/v1/secrets", {"name": "crm", "value": STORED_SECRET})
    task = api.post("/api/v1/tasks", {"goal": "x" * (MAX_VALUE_CHARACTERS - 9) + STORED_SECRET + " and more"}).json()
    assert read_trajectory(api, task["id"])[0]["data"]["goal"].endswith("x[redacte…")
