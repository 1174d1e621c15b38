"""A conversation's turns and files are stored once, and every task still reads its whole history."""

import base64
import io
import random
from datetime import timedelta

import pytest
from django.apps import apps
from django.db.models import F
from PIL import Image

from agents.lifecycle.submission import Submission, submit_task
from agents.models import Step, StoredFile, Task, Transcript, TranscriptMessage
from kernova_site.operations.retention import prune_expired_rows
from routing.policies import save_policy
from runtime.simulator import Call, Fail
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, AgentFactory


def create_image_url(seed=1):
    file = io.BytesIO()
    Image.frombytes("L", (400, 400), random.Random(seed).randbytes(400 * 400)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def count_stored_copies(text):
    """Count the occurrences of `text` in every column of every table."""
    return sum(str(list(model._base_manager.values_list())).count(text) for model in apps.get_models())


def send_turn(client, goal="Go on.", **fields):
    return run_task(client, goal, conversation_id="chat", synthesize=False, **fields)


def age_tasks(days):
    Task.objects.update(finished_at=F("finished_at") - timedelta(days=days))


def test_image_is_stored_once_however_often_it_is_sent_or_inherited(api, simulator):
    url = create_image_url()
    encoded = url.partition(",")[2]

    for images in ([url], [], [url], [], []):
        send_turn(api, images=images)

    assert count_stored_copies(encoded) == 1
    assert simulator.requests[-1].raw.count(encoded.encode()) == 2


def test_tenants_share_no_file(api, other_api, simulator):
    for client in (api, other_api):
        send_turn(client, images=[create_image_url()])

    assert [file.tasks.get().tenant_id == file.tenant_id for file in StoredFile.objects.all()] == [True, True]


def test_later_turns_add_no_copy_of_an_earlier_one(api, simulator):
    simulator.script("The first answer.")
    send_turn(api, "The first goal.")
    send_turn(api)
    copies = [count_stored_copies(text) for text in ("The first goal.", "The first answer.")]

    for _ in range(10):
        send_turn(api)

    assert [count_stored_copies(text) for text in ("The first goal.", "The first answer.")] == copies
    assert "The first answer." in simulator.requests[-1].conversation.text
    assert (Transcript.objects.count(), TranscriptMessage.objects.count()) == (1, 22)


def test_attachment_is_stored_once_and_read_after_a_resume(tenant, simulator):
    attachment = "A line of the event.\n" * 5_000 + "The last line."
    simulator.script(Fail("overloaded"), Fail("overloaded"), Call("kernel_read_task_evidence", {"id": "e1"}))
    submit_task(tenant, Submission("Go.", attachment=attachment, synthesize=False), source="webhook")
    run_tasks()
    Task.objects.update(run_after=F("created_at"))

    run_tasks()

    assert count_stored_copies(repr(attachment)[1:-1]) == 1
    assert "A line of the event." in simulator.requests[-1].conversation.results[0]


@pytest.mark.parametrize("context_tokens", [48_000, 6_000], ids=["whole", "compacted"])
def test_resumed_turn_sends_the_same_request(api, agent, simulator, context_tokens):
    loop = {"model": "claude-sonnet-5", "use_tier_fallbacks": False}
    save_policy(ACTOR, agent, {"loop": loop, "efficiency": {"context_tokens": context_tokens}})
    send_turn(api, images=[create_image_url()])

    for number in range(6):
        simulator.script(Fail("overloaded"))
        send_turn(api, f"Turn {number}. " + "word " * 600)
        Task.objects.update(run_after=F("created_at"))
        run_tasks()

        assert simulator.requests[-1].raw == simulator.requests[-2].raw
    assert set(Task.objects.values_list("status", flat=True)) == {"completed"}
    assert (Transcript.objects.count() > 1) == (context_tokens == 6_000)


def test_forks_read_the_conversation_without_copying_or_extending_it(api, tenant, simulator):
    AgentFactory(tenant=tenant, name="helper")
    send_turn(api, "My order is 1234.", images=[create_image_url()])
    send_turn(api)
    copies = count_stored_copies("My order is 1234.")

    for _ in range(3):
        simulator.script(Call("agent_spawn", {"agent": "helper", "goal": "Check it.", "fork": True}), "Checked.")
        send_turn(api)
        assert "My order is 1234." in simulator.requests[-2].conversation.text

    assert (count_stored_copies("My order is 1234."), Transcript.objects.count()) == (copies, 1)


def test_retention_keeps_what_a_recent_turn_inherits_and_then_deletes_it(api, simulator):
    url = create_image_url()
    send_turn(api, "My order is 1234.", images=[url])
    send_turn(api)
    age_tasks(20)
    send_turn(api)
    age_tasks(20)
    prune_expired_rows()

    send_turn(api)
    assert "My order is 1234." in simulator.requests[-1].conversation.text
    assert url.partition(",")[2].encode() in simulator.requests[-1].raw

    age_tasks(40)
    prune_expired_rows()
    assert not any(model.objects.exists() for model in (Step, StoredFile, Transcript, TranscriptMessage))
    assert send_turn(api)["status"] == "completed"
