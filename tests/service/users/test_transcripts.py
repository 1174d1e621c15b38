"""A conversation's transcript."""

from datetime import timedelta

from django.db.models import F

from agents.models import Task
from kernova_site.operations.retention import prune_expired_rows
from tests.service.engine import run_task
from tests.service.factories import create_api_client

PATH = "/api/v1/conversations/support%2F7/transcript"
SECRET = "correct-horse-battery"


def test_turns_are_paged_in_order_and_redacted_and_outlast_the_journal(api, simulator):
    api.post("/api/v1/secrets", {"name": "password", "value": SECRET})
    simulator.script(*(f"Answer {index} {SECRET}" for index in range(5)), "Elsewhere.")
    tasks = [run_task(api, f"Question {index} {SECRET}", conversation_id="support/7", user="al") for index in range(5)]
    run_task(api, conversation_id="support")
    Task.objects.update(finished_at=F("finished_at") - timedelta(400))
    prune_expired_rows()

    turns, url = [], f"{PATH}?limit=2"
    while url:
        page = api.get(url).json()
        turns, url = turns + page["results"], page["next"]

    names = ("id", "goal", "result", "user")
    assert [[turn[name] for name in names] for turn in turns] == [[task[name] for name in names] for task in tasks]
    assert SECRET not in str(turns)


def test_a_transcript_follows_the_keys_access_and_the_given_user(api, other_api, tenant):
    api.post("/api/v1/tasks", {"goal": "Go.", "conversation_id": "support/7", "user": "alice"})
    restricted = create_api_client(tenant, tool_policy={"deny": ["brand.*"]})
    clients = [api, other_api, restricted, create_api_client(tenant, scopes=["manage"])]

    assert [client.get(PATH).status_code for client in clients] == [200, 404, 404, 403]
    assert [api.get(f"{PATH}?user={user}").status_code for user in ("alice", "bob")] == [200, 404]
