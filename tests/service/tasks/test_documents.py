"""A task's `files`: submitting, downloading, storing and inheriting them."""

import base64
import gzip
import itertools
import json
import threading
import time
from contextlib import ExitStack

import pytest
from django.db.models import F

from agents.lifecycle import documents
from agents.models import Step, StoredFile, Task, TraceEvent, TranscriptMessage
from common.api import large_bodies
from kernova_site.operations.erasure import erase_tenant
from kernova_site.operations.retention import prune_expired_rows
from routing.policies import save_policy
from runtime.documents import sources
from runtime.documents.loading import MAX_BYTES
from runtime.simulator import Call, Fail
from tenants.concurrency import acquire_upload_bytes
from tests.pdfs import build_contract, build_data_url, build_pdf, build_scan, encrypt_pdf, merge_pdfs
from tests.runtime.tools.conftest import site  # noqa: F401
from tests.service.engine import run_task, run_tasks
from tests.service.factories import ACTOR, AgentFactory
from tests.service.tasks.test_history_storage import age_tasks, count_stored_copies, send_turn

PDF = build_contract(8)
PDF_BASE64 = base64.b64encode(PDF).decode()
CONTRACT = {"name": "contract.pdf", "data": build_data_url(PDF)}
NOTES = {"name": "notes.md", "data": "data:text/markdown,Ship%20on%20Friday."}


def post_files(api, *files, **options):
    return api.post("/api/v1/tasks", {"goal": "Summarise it.", "files": list(files)}, **options)


def resume_tasks():
    Task.objects.update(run_after=F("created_at"))
    run_tasks()


@pytest.fixture
def file_host(site, settings):  # noqa: F811
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [f"127.0.0.1:{site.server_port}"]
    site.build_file = lambda path: {"name": "download", "url": site.build_url(path, "127.0.0.1")}
    return site


def test_the_model_gets_the_files_and_the_task_lists_them(api, admin_client, simulator):
    task = run_task(api, files=[CONTRACT, NOTES])

    [turn] = simulator.requests[0].conversation.turns
    assert (task["status"], len(turn.pdf_pages), "Ship on Friday." in turn.text) == ("completed", 8, True)
    assert task["files"] == [
        {"name": "contract.pdf", "type": "application/pdf", "size": len(PDF), "pages": 8},
        {"name": "notes.md", "type": "text/markdown", "size": 15, "pages": None},
    ]
    assert api.get("/api/v1/tasks").json()["results"][0]["files"] == task["files"]
    page = admin_client.get(f"/admin/agents/task/{task['id']}/change/", follow=True).text
    assert all(text in page for text in ("contract.pdf", "8 pages", "text/markdown"))


def test_a_pdf_with_an_owner_password_reaches_a_provider_that_rejects_encryption(api, simulator):
    task = run_task(api, files=[{"name": "a.pdf", "data": build_data_url(encrypt_pdf(PDF, ""))}])

    assert (task["status"], len(simulator.requests[0].conversation.turns[0].pdf_pages)) == ("completed", 8)


def test_base64_may_have_line_breaks(api):
    assert post_files(api, CONTRACT | {"data": f"data:;base64,{base64.encodebytes(PDF).decode()}"}).status_code == 202


BAD_FILES = {
    "is encrypted": {"data": build_data_url(encrypt_pdf(build_pdf("Hi"), "secret"))},
    "is not a valid PDF": {"data": build_data_url(PDF[:300])},
    "is empty": {"data": "data:application/pdf;base64,"},
    "unsupported type application/zip": {"data": build_data_url(b"PK", "application/zip")},
    "is not a data URL": {"data": PDF_BASE64},
    "not valid base64": {"data": "data:application/pdf;base64,JVBERi0é!"},
    "is also the name of an earlier file": NOTES,
    "needs exactly one of data and url": {},
    "exactly one of": {"data": "data:,a", "url": "file.pdf"},
    "should be an http:// or https:// URL": {"url": "file.pdf"},
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_rejected_by_name_and_nothing_is_stored(api, cause):
    file = {"name": "report"} | BAD_FILES[cause]

    response = post_files(api, NOTES, file)

    [message] = response.json()["error"]["fields"]["files[1]"]
    assert (response.status_code, f"'{file['name']}'" in message, cause in message) == (400, True, True)
    assert not (Task.objects.exists())
    assert not (StoredFile.objects.exists())


def test_the_request_body_limit_allows_the_largest_file(api):
    largest = build_scan().replace(b"\n", b"\n%" + b" " * (MAX_BYTES - len(build_scan()) - 2) + b"\n", 1)

    accepted = post_files(api, {"name": "a.pdf", "data": build_data_url(largest)})
    too_large = post_files(api, {"name": "a.pdf", "data": build_data_url(largest + b" ")})
    too_large_together = post_files(api, NOTES, {"name": "a.pdf", "data": build_data_url(largest)})

    assert accepted.json()["files"][0]["size"] == MAX_BYTES
    assert too_large.json()["error"]["message"] == "files[0]: 'a.pdf' is larger than 33,554,432 bytes."
    assert "'a.pdf' takes the files over their total limit" in too_large_together.json()["error"]["message"]


def test_images_keep_their_lower_limit(api):
    response = api.post("/api/v1/tasks", {"goal": "Go.", "images": ["data:image/png;base64," + "A" * 2**23] * 3})

    assert "in total" in response.json()["error"]["fields"]["images"][0]


def test_a_url_is_downloaded_once_and_a_resumed_task_sends_the_same_bytes(api, agent, simulator, file_host):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5", "use_tier_fallbacks": False}})
    file_host.pages = {"/a": (302, {"Location": "/b"}, b""), "/b": (200, {}, PDF)}
    simulator.script(Fail("overloaded"))

    first, second = (post_files(api, file_host.build_file("/a"), headers={"Idempotency-Key": "k"}) for _ in range(2))
    run_tasks()
    resume_tasks()

    assert (first.json()["id"], len(file_host.requests)) == (second.json()["id"], 2)
    assert simulator.requests[0].raw == simulator.requests[1].raw
    assert PDF_BASE64.encode() in simulator.requests[1].raw
    assert post_files(api, CONTRACT, headers={"Idempotency-Key": "k"}).status_code == 409


def generate_slow_body():
    while True:
        time.sleep(0.05)
        yield b"a"


@pytest.mark.parametrize(
    ("cause", "build_page"),
    [
        ("HTTP 404", lambda: (404, {}, b"")),
        ("more than 5 redirects", lambda: (302, {"Location": "/a?key=hush"}, b"")),
        ("is larger than", lambda: (200, {}, itertools.repeat(b"a" * 2**20))),
        ("is larger than", lambda: (200, {"Content-Encoding": "gzip"}, itertools.repeat(gzip.compress(b"a" * 2**22)))),
        ("did not answer in time", lambda: (200, {}, generate_slow_body())),
    ],
)
def test_a_download_is_bounded(api, file_host, monkeypatch, cause, build_page):
    monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 0.3 if "time" in cause else 60)
    file_host.pages = {"/a?key=hush": build_page()}

    response = post_files(api, file_host.build_file("/a?key=hush"))

    assert (response.status_code, cause in response.text, "hush" in response.text) == (400, True, False)


def test_a_download_and_its_redirects_pass_the_ssrf_guard(api, file_host):
    # The same server, under a name that is not allowed.
    blocked_url = file_host.build_url("/", "localhost")
    file_host.pages["/a"] = (302, {"Location": blocked_url}, b"")

    for file in (file_host.build_file("/a"), {"name": "a", "url": blocked_url}):
        assert "localhost is not a public address" in post_files(api, file).json()["error"]["message"]
    assert [path for _, path in file_host.requests] == ["/a"]


def test_loading_holds_no_large_body_slot(api, tenant, file_host):
    slot_states = []

    def generate_body():
        slot_states.append(large_bodies._tenant_locks[tenant.pk].locked())
        yield b"Hello."

    file_host.pages["/a"] = (200, {}, generate_body())
    large_file = {"name": "large", "data": build_data_url(b"word " * 2**18, "text/plain")}

    assert (post_files(api, large_file, file_host.build_file("/a")).status_code, slot_states) == (202, [False])


@pytest.mark.parametrize("resource", ["loads", "bytes"])
def test_a_busy_tenant_delays_only_its_own_files(api, other_api, tenant, monkeypatch, resource):
    with ExitStack() as stack:
        if resource == "loads":
            monkeypatch.setattr(documents, "TIMEOUT_SECONDS", 0.01)
            monkeypatch.setitem(documents._tenant_semaphores, tenant.pk, threading.Semaphore(0))
        else:
            assert stack.enter_context(acquire_upload_bytes(tenant.pk, 256 * 2**20))

        responses = post_files(api, NOTES), post_files(api), post_files(other_api, NOTES)

    assert [response.status_code for response in responses] == [429, 202, 202]


def test_images_count_towards_the_memory_of_submissions_with_files(api, tenant):
    body = {"goal": "Go.", "files": [NOTES]}
    images = ["data:image/png;base64," + "A" * 2_000]
    with acquire_upload_bytes(tenant.pk, 256 * 2**20 - 1_000):
        responses = api.post("/api/v1/tasks", body), api.post("/api/v1/tasks", body | {"images": images})

    assert [response.status_code for response in responses] == [202, 429]


def test_a_pdf_is_stored_once_and_never_traced(api, tenant, simulator, settings):
    settings.KERNOVA_DEBUG_TRAJECTORIES = True
    AgentFactory(tenant=tenant, name="helper")
    for files in ([CONTRACT], [], [CONTRACT], []):
        send_turn(api, files=files)
    simulator.script(Call("agent_spawn", {"agent": "helper", "goal": "Check it.", "fork": True}), "Checked.")
    send_turn(api)

    fork_request = simulator.requests[-2]
    assert fork_request.conversation.last_user_text.endswith("Check it.")
    assert fork_request.raw.count(PDF_BASE64.encode()) == 2
    assert (count_stored_copies(PDF_BASE64[:200]), StoredFile.objects.count()) == (1, 2)
    assert "(omitted)" in json.dumps(list(TraceEvent.objects.values_list("data")))
    assert simulator.requests[1].usage.cache_read > 20_000


def test_a_resumed_turn_sends_the_same_request_after_it_displaced_a_file(api, agent, simulator):
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5", "use_tier_fallbacks": False}})
    send_turn(api, files=[NOTES])
    send_turn(api)
    simulator.script(Fail("overloaded"))
    send_turn(api, files=[{"name": f"{number}.txt", "data": f"data:,{number}"} for number in range(20)])

    resume_tasks()

    assert simulator.requests[-1].raw == simulator.requests[-2].raw
    assert "Friday" not in simulator.requests[-1].conversation.text


def test_each_turn_warns_of_the_scanned_pages_that_a_text_only_model_did_not_read(api, simulator, use_providers):
    use_providers("xai")
    files = [{"name": "signed.pdf", "data": build_data_url(merge_pdfs(PDF, build_scan(2)))}]

    turns = send_turn(api, files=files), send_turn(api)

    message = "The model got only the text of 'signed.pdf', so it did not read the pages that are images: 9, 10."
    for turn in turns:
        assert (turn["status"], turn["warnings"]) == ("completed", [{"code": "pages_not_read", "message": message}])


def test_an_unreadable_scan_fails_only_its_own_turn(api, simulator, use_providers):
    use_providers("xai")

    failed = send_turn(api, files=[{"name": "scan.pdf", "data": build_data_url(build_scan())}])

    assert "'scan.pdf' is a scan" in failed["error"]["message"]
    assert send_turn(api)["status"] == "completed"
    assert "file1 is no longer available" in simulator.requests[-1].conversation.text


def test_a_retry_reads_a_scan_once_a_model_can(api, simulator, use_providers):
    use_providers("xai")
    failed = run_task(api, files=[{"name": "scan.pdf", "data": build_data_url(build_scan())}])
    use_providers("anthropic")

    retry = api.post(f"/api/v1/tasks/{failed['id']}/retry").json()
    run_tasks()

    assert (failed["status"], retry["files"]) == ("failed", failed["files"])
    assert len(simulator.requests[0].conversation.turns[0].pdf_pages) == 1


def test_retention_keeps_a_file_that_a_recent_turn_inherits_and_then_deletes_it(api, simulator):
    for files in ([CONTRACT], []):
        send_turn(api, files=files)
        age_tasks(20)
    prune_expired_rows()

    send_turn(api)
    assert PDF_BASE64.encode() in simulator.requests[-1].raw

    age_tasks(40)
    prune_expired_rows()
    assert not any(model.objects.exists() for model in (Step, StoredFile, TranscriptMessage))


def test_erasure_removes_the_files_and_their_names(api, tenant, simulator):
    send_turn(api, files=[CONTRACT])
    send_turn(api)

    erase_tenant(tenant)

    assert [count_stored_copies(text) for text in ("contract.pdf", "the fee is", PDF_BASE64[:200])] == [0, 0, 0]
