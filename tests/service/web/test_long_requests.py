"""Long polls, event streams and exports, on the real server."""

import logging
import threading
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from django.db import OperationalError, connection

from agents.api import tasks as task_views
from agents.lifecycle import streams, waiting
from agents.lifecycle.task_state import read_task_states
from agents.lifecycle.trajectory import EVENT_BATCH_SIZE, read_event_batch
from agents.models import Task, TraceEvent
from common.log_context import get_log_ids
from common.open_files import raise_open_file_limit
from tenants.concurrency import acquire_stream_slot
from tests.service.web.sockets import format_request, open_socket, read_json_response, read_until
from tests.waiting import wait_until

END_OF_STREAM = b"\r\n0\r\n\r\n"


def submit_task(api):
    return api.post("/api/v1/tasks", {"goal": "Go."}).json()["id"]


def open_stream(stack, url, api, task_id):
    return open_socket(stack, url, format_request(f"/api/v1/tasks/{task_id}/events", api.token))


def has_free_stream_slot(tenant):
    with acquire_stream_slot(tenant.pk) as is_acquired:
        return is_acquired


def test_open_streams_and_long_polls_hold_no_thread_and_no_database_connection(kernova, api):
    raise_open_file_limit()
    web = kernova("web", "--port", "0", KERNOVA_DB_POOL_SIZE="2").wait_until_ready()
    process, task_id = psutil.Process(web.popen.pid), submit_task(api)
    path = f"/api/v1/tasks/{task_id}"

    with ExitStack() as stack, web.create_client(api.token) as client:
        client.get(path)
        initial_thread_count = process.num_threads()
        long_polls, event_streams = [], []
        for _ in range(200):
            long_polls.append(open_socket(stack, web.url, format_request(f"{path}?wait=300", api.token)))
            event_streams.append(open_stream(stack, web.url, api, task_id))
            read_until(event_streams[-1], b"event: submitted")

        assert process.num_threads() < initial_thread_count + 20
        # On PostgreSQL, the pool of two connections would be exhausted instead.
        assert sum(file.path.endswith(".sqlite3") for file in process.open_files()) < 20
        assert client.get(path).json()["status"] == "queued"

        api.post(f"{path}/cancel")
        assert {read_json_response(long_poll)[1]["status"] for long_poll in long_polls} == {"cancelled"}
        assert all(b"event: finished" in read_until(stream, END_OF_STREAM) for stream in event_streams)


def test_one_query_reads_the_state_of_every_task(api, django_assert_num_queries):
    task_ids = [submit_task(api) for _ in range(5)]
    api.post(f"/api/v1/tasks/{task_ids[0]}/cancel")
    tasks = list(Task.objects.order_by("created_at"))

    with django_assert_num_queries(1):
        states = read_task_states({task.pk for task in tasks})

    assert [states[task.pk].is_final for task in tasks] == [True, False, False, False, False]
    assert [states[task.pk].last_event_id for task in tasks] == [task.trace.latest("id").pk for task in tasks]


def test_idle_streams_share_their_polls(web_server, api, monkeypatch):
    poll_sizes = []
    monkeypatch.setattr(waiting, "_POLL_BACKOFF_FACTOR", 1)
    monkeypatch.setattr(waiting, "read_task_states", lambda ids: poll_sizes.append(len(ids)) or read_task_states(ids))

    with ExitStack() as stack:
        for _ in range(20):
            open_stream(stack, web_server.url, api, submit_task(api))
        wait_until(lambda: 20 in poll_sizes)


def test_a_status_change_in_this_process_is_delivered_without_waiting_for_a_poll(web_server, api, monkeypatch):
    monkeypatch.setattr(waiting, "_MIN_POLL_INTERVAL_SECONDS", 300)
    task_id = submit_task(api)

    with ExitStack() as stack:
        stream = open_stream(stack, web_server.url, api, task_id)
        read_until(stream, b": waiting")
        api.post(f"/api/v1/tasks/{task_id}/cancel")
        assert b"event: finished" in read_until(stream, b"\n\n")


def test_a_long_poll_continues_after_a_failed_state_query(web_client, api, monkeypatch):
    task_id = submit_task(api)

    def fail_once(_):
        monkeypatch.setattr(waiting, "read_task_states", read_task_states)
        Task.objects.update(status="cancelled")
        raise OperationalError

    monkeypatch.setattr(waiting, "read_task_states", fail_once)
    assert web_client.get(f"/api/v1/tasks/{task_id}?wait=300").json()["status"] == "cancelled"


@pytest.mark.parametrize("suffix", ["/events", "?wait=300"])
def test_a_disconnect_frees_the_stream_slot(web_server, api, tenant, settings, suffix):
    settings.KERNOVA_WEB_STREAMS = 2
    with ExitStack() as stack:
        open_socket(stack, web_server.url, format_request(f"/api/v1/tasks/{submit_task(api)}{suffix}", api.token))
        wait_until(lambda: waiting._poller._subscriptions)
        assert not has_free_stream_slot(tenant)
    wait_until(lambda: has_free_stream_slot(tenant))


def test_past_its_limit_a_tenant_gets_immediate_responses_while_another_still_waits(
    web_server, web_client, api, other_api, tenant, settings, monkeypatch
):
    settings.KERNOVA_WEB_STREAMS = 4
    monkeypatch.setattr(streams, "HEARTBEAT_SECONDS", 0.01)
    path = f"/api/v1/tasks/{submit_task(api)}"

    with acquire_stream_slot(tenant.pk), acquire_stream_slot(tenant.pk), ExitStack() as stack:
        text = web_client.get(f"{path}/events").text
        assert (text.startswith("retry: "), text.count("\nevent: ")) == (True, 2)
        assert web_client.get(f"{path}?wait=300").json()["status"] == "queued"
        read_until(open_stream(stack, web_server.url, other_api, submit_task(other_api)), b": waiting\n\n")


def test_one_tenants_slow_reads_do_not_delay_another_tenants_stream(web_server, api, other_api, monkeypatch):
    gate, slow_task_id = threading.Event(), submit_task(api)

    def read_batch(task_id, last_event_id):
        if str(task_id) == slow_task_id:
            gate.wait(90)
        return read_event_batch(task_id, last_event_id)

    monkeypatch.setattr(streams, "read_event_batch", read_batch)

    with ExitStack() as stack:
        stack.callback(gate.set)
        for _ in range(8):
            read_until(open_stream(stack, web_server.url, api, slow_task_id), b"retry: ")
        read_until(open_stream(stack, web_server.url, other_api, submit_task(other_api)), b"event: submitted")


def test_the_stream_limit_covers_all_tenants(tenant, other_tenant, settings):
    settings.KERNOVA_WEB_STREAMS = 1
    with acquire_stream_slot(other_tenant.pk):
        assert not has_free_stream_slot(tenant)
    assert has_free_stream_slot(tenant)


def test_a_long_poll_has_the_headers_and_body_of_an_immediate_response(web_client):
    deferred = web_client.post("/api/v1/tasks?wait=0.01", json={"goal": "Go."})
    immediate = web_client.post("/api/v1/tasks", json={"goal": "Go."})

    assert deferred.status_code == immediate.status_code == 202
    assert dict(deferred.headers) | {"date": ""} == dict(immediate.headers) | {"date": ""}
    assert deferred.content == web_client.get(f"/api/v1/tasks/{deferred.json()['id']}").content


def test_a_task_deleted_during_a_long_poll_is_not_found(web_server, api):
    request = format_request(f"/api/v1/tasks/{submit_task(api)}?wait=300", api.token)
    with ExitStack() as stack:
        long_poll = open_socket(stack, web_server.url, request)
        wait_until(lambda: waiting._poller._subscriptions)
        Task.objects.all().delete()
        assert read_json_response(long_poll)[0] == 404


def test_an_error_after_the_view_is_a_json_500_logged_with_the_requests_ids(web_client, tenant, monkeypatch):
    logged_ids = []
    monkeypatch.setattr(task_views, "_render_task", lambda _: 1 / 0)
    logger = logging.getLogger("kernova_site.asgi_handler")
    monkeypatch.setattr(logger, "filters", [lambda _: logged_ids.append(get_log_ids())])

    response = web_client.post("/api/v1/tasks?wait=0.01", json={"goal": "Go."})

    assert (response.status_code, response.json()["error"]["code"]) == (500, "server_error")
    assert [ids["tenant_id"] for ids in logged_ids] == [str(tenant.pk)]


def test_a_live_stream_sends_a_backlog_of_several_batches_in_order(web_server, api):
    task_id = submit_task(api)
    TraceEvent.objects.bulk_create(
        TraceEvent(task_id=task_id, type="note", data={}) for _ in range(2 * EVENT_BATCH_SIZE)
    )

    with ExitStack() as stack:
        lines = read_until(open_stream(stack, web_server.url, api, task_id), b": waiting").decode().splitlines()

    event_ids = TraceEvent.objects.order_by("id").values_list("id", flat=True)
    assert [line for line in lines if line.startswith("id: ")] == [f"id: {event_id}" for event_id in event_ids]


def test_a_head_request_for_a_live_stream_does_not_block_its_connection(web_client, api):
    assert web_client.head(f"/api/v1/tasks/{submit_task(api)}/events").status_code == 200
    assert web_client.get("/healthz").status_code == 200


def test_an_export_is_sent_batch_by_batch_and_a_failure_truncates_it_visibly(web_client, api, monkeypatch):
    first_line_received, open_connections = threading.Event(), []

    def generate_batches(task_id):
        yield list(TraceEvent.objects.filter(task=task_id))
        open_connections.append(connection.connection)
        first_line_received.wait(90)
        raise OperationalError

    monkeypatch.setattr(streams, "iterate_event_batches", generate_batches)

    with web_client.stream("GET", f"/api/v1/tasks/{submit_task(api)}/trajectory") as response:
        lines = response.iter_lines()
        assert '"submitted"' in next(lines)
        first_line_received.set()
        with pytest.raises(httpx2.RemoteProtocolError):
            list(lines)

    assert open_connections == [None]
