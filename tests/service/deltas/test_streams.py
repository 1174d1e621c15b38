"""`?deltas=true`, with the worker in this process."""

import pytest
from django.db import transaction
from django.utils import timezone

from agents.deltas.bus import get_bus, get_publisher
from agents.deltas.encoder import DeltaEncoder, StreamCursor
from agents.deltas.protocol import TextChunk, build_stream_key
from agents.lifecycle import transitions
from agents.models import Task, TraceEvent
from agents.models.tasks import TaskStatus
from kernova_site.operations.erasure import erase_tenant
from runtime.security.redaction import MASK, Redactor
from runtime.simulator import Call, Say
from tests.service.deltas.clients import DeltaClient
from tests.service.engine import run_task, run_tasks
from tests.service.subagents.team import build_spawn_call, read_trajectory

LONG_TEXT = "Größe \U0001f97e\u2028\n\ndata: " * 1_000 + "end"


@pytest.fixture
def task(api):
    return Task.objects.get(pk=api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False}).json()["id"])


@pytest.fixture
def listener(task):
    with get_publisher().open_buffer(build_stream_key(task.tenant_id, task.pk), Redactor()) as buffer:
        yield buffer


@transaction.atomic
def finish_task(task, result, status=TaskStatus.COMPLETED):
    transitions.finish_task(transitions.lock_lineage(task), status, result=result)


def test_a_reconnect_resumes_the_text_without_a_reset(web_client, task, listener):
    client = DeltaClient(task.pk)
    listener.write_text("One \U0001f97e")
    with client.connect(web_client):
        client.read_until_text("One \U0001f97e")
    listener.write_text(" two")
    with client.connect(web_client):
        client.read_until_text("One \U0001f97e two")
        finish_task(task, "One \U0001f97e two three")
        assert client.read_until_finished() == "One \U0001f97e two three"
    assert client.event_types == ["submitted", "agent_selected", *["text_delta"] * 3, "finished"]


def test_a_reset_reaches_connected_clients_and_those_that_missed_it(web_client, task, listener):
    connected, disconnected = DeltaClient(task.pk), DeltaClient(task.pk)
    listener.write_text("Draft")
    with connected.connect(web_client):
        with disconnected.connect(web_client):
            disconnected.read_until_text("Draft")
        connected.read_until_text("Draft")
        listener.reset_text()
        connected.read_until_text("")
        listener.write_text("Final answer")
        with disconnected.connect(web_client):
            disconnected.read_until_text("Final answer")


@pytest.mark.parametrize(
    ("status", "result"),
    [("completed", "Other"), ("completed", f"Draft{LONG_TEXT}"), ("failed", "Dra"), ("failed", ""), ("cancelled", "")],
    ids=["other", "longer", "shorter", "failed", "cancelled"],
)
def test_the_text_ends_as_the_result_whatever_was_streamed(web_client, task, listener, status, result):
    listener.write_text("Draft")
    with DeltaClient(task.pk).connect(web_client) as client:
        client.read_until_text("Draft")
        finish_task(task, result, status)
        assert client.read_until_finished() == result


def test_a_final_task_is_replayed_from_any_event(api, task):
    finish_task(task, LONG_TEXT)
    event_ids = [
        line[4:] for line in api.get(DeltaClient(task.pk).url).getvalue().decode().split("\n") if line[:3] == "id:"
    ]
    assert len(event_ids) > 5
    for event_id in ["", *event_ids[:-1]]:
        client = DeltaClient(task.pk)
        client.last_event_id, client.text = event_id, LONG_TEXT[: int(f"{event_id}-0".split("-")[1])]
        client.replay(api)
        assert (client.text, client.event_types[-1]) == (LONG_TEXT, "finished")
        assert "text_reset" not in client.event_types
    assert client.replay(api) == 204


def test_the_result_is_sent_after_retention_has_deleted_the_trajectory(api, task):
    finish_task(task, "Kept.")
    TraceEvent.objects.all().delete()
    client = DeltaClient(task.pk)
    assert (client.replay(api), client.text, client.replay(api)) == (200, "Kept.", 204)


def test_without_deltas_the_stream_has_only_the_trajectory_and_its_ids(api, simulator):
    task_id = run_task(api)["id"]
    lines = api.get(f"/api/v1/tasks/{task_id}/events?deltas=false").getvalue().decode().splitlines()
    expected = [f"id: {event['id']}" for event in read_trajectory(api, task_id)]
    assert [line for line in lines if line.startswith("id: ")] == expected


@pytest.mark.parametrize("last_event_id", ["x", "1-2", "1-2-xyz", "9" * 30, f"1-{'9' * 30}-00000000"])
def test_a_bad_last_event_id_is_refused(api, task, last_event_id):
    response = api.get(DeltaClient(task.pk).url, headers={"Last-Event-ID": last_event_id})
    assert list(response.json()["error"]["fields"]) == ["Last-Event-ID"]


def test_another_tenant_cannot_read_the_deltas(other_api, task):
    assert other_api.get(DeltaClient(task.pk).url).status_code == 404


def test_each_rounds_text_precedes_its_tool_call(web_client, task, simulator):
    rounds = [Say(f"Round {number}.", [Call("product_search", {"query": str(number)})]) for number in (1, 2)]
    simulator.script(*rounds, "Nothing.")
    with DeltaClient(task.pk).connect(web_client) as client:
        run_tasks()
        client.read_until(lambda: client.event_types.count("tool_call") == 1)
        assert client.text == "Round 1."
        client.read_until(lambda: client.event_types.count("tool_call") == 2)
        assert client.text == "Round 2."
        assert client.read_until_finished() == "Nothing."


@pytest.mark.parametrize("ignores_stream", [False, True])
def test_a_round_that_repeats_the_previous_text_starts_with_a_reset(web_client, task, simulator, ignores_stream):
    calls = (Call("product_search", {"query": query}) for query in ("boots", "shoes"))
    simulator.script(*(Say("Looking.", [call], ignores_stream=ignores_stream) for call in calls), "Looking. No match.")
    with DeltaClient(task.pk).connect(web_client) as client:
        client.read_until(lambda: "submitted" in client.event_types)
        run_tasks()
        client.read_until_finished()
    text = "".join(data["text"] if name == "text_delta" else "|" for name, data in client.events if "text_" in name)
    assert text == "Looking.|Looking.|Looking. No match."


def test_a_reply_is_not_sent_again_as_a_draft_or_as_the_result():
    """An unstreamed reply's draft starts after its event, and the redactor may hold back its last characters."""
    data = {"text": "Checking orders", "tool_calls": ["order.list"]}
    event = TraceEvent(pk=1, type="model_request", at=timezone.now(), data=data)
    encoder, started_at = DeltaEncoder(StreamCursor()), event.at.timestamp() + 1
    assert "Checking orders" in "".join(encoder.encode_events([event]))
    assert not list(encoder.encode_draft(TextChunk(started_at, 0, "Checking order")))
    encoder.result = data["text"]
    assert not list(encoder.encode_result())


def test_a_secret_is_masked_while_it_is_streamed(web_client, api, task, simulator, run_in_background):
    assert api.post("/api/v1/secrets", {"name": "SHOP", "value": "walnut-7391-door"}).status_code == 201
    simulator.script(Say("It is walnut-7391-door, as you asked.", chunk_characters=1, chunk_delay=0.04))
    with DeltaClient(task.pk).connect(web_client) as client:
        run_in_background(run_tasks)
        assert client.read_until_finished() == f"It is {MASK}, as you asked."
    assert client.event_types.count("text_delta") > 1
    assert "text_reset" not in client.event_types


def test_a_sub_agents_text_is_only_in_its_own_stream(web_client, task, team):
    team.script_task("Go.", [build_spawn_call("child")], "Parent's answer.")
    team.script_task("child", Say("Child's answer.", chunk_delay=0.05))
    with DeltaClient(task.pk).connect(web_client) as client:
        run_tasks()
        assert client.read_until_finished() == "Parent's answer."
    assert "text_reset" not in client.event_types


def test_erasing_a_tenant_deletes_its_deltas(web_client, tenant, task, listener):
    key = build_stream_key(tenant.pk, task.pk)
    listener.write_text("Private")
    with DeltaClient(task.pk).connect(web_client) as client:
        client.read_until_text("Private")
    assert get_bus().read_chunks({key: "0"})[key]
    erase_tenant(tenant)
    assert not get_bus().read_chunks({key: "0"}).get(key)
