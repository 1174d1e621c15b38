"""Idle connections, request bodies and shutdown, on the real server."""

import resource
import select
import sys
import threading
from contextlib import ExitStack
from ipaddress import ip_network

import httpx2
import pytest

from agents.api import tasks as task_views
from common.open_files import raise_open_file_limit
from kernova_site import idle_connections, request_body
from kernova_site.asgi_handler import ThreadPoolHandler
from tests.service.web.sockets import format_request, is_closed_by_server, open_socket, read_json_response, read_until
from tests.waiting import wait_until

INCOMPLETE_REQUESTS = [
    b"",
    b"GET /healthz HTTP/1.1\r\nHost: loc",
    format_request("/api/v1/tasks", method="POST", headers="Content-Length: 10\r\n") + b"{",
]
JSON_HEADERS = {"Content-Type": "application/json"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="resource.prlimit exists only on Linux.")


@pytest.mark.parametrize("open_file_limit", [None, pytest.param(512, marks=linux_only)])
def test_requests_are_served_with_1200_idle_connections_open(kernova, api, open_file_limit):
    raise_open_file_limit()
    web = kernova("web", "--port", "0", KERNOVA_WEB_THREADS="4").wait_until_ready()
    if open_file_limit:
        resource.prlimit(web.popen.pid, resource.RLIMIT_NOFILE, (open_file_limit, open_file_limit))

    with ExitStack() as stack:
        for _ in range(12):
            for index in range(100):
                open_socket(stack, web.url, INCOMPLETE_REQUESTS[index % 3])
            with web.create_client(api.token) as client:
                assert client.get("/api/v1/tasks").status_code == 200

    assert "ERROR" not in web.output


@linux_only
def test_the_server_raises_its_soft_limit_on_open_files(kernova):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1_024, limits[1]))
    try:
        web = kernova("web", "--port", "0")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    soft_limit, _ = resource.prlimit(web.wait_until_ready().popen.pid, resource.RLIMIT_NOFILE)

    assert soft_limit == min(limits[1], 65_536)


def test_the_idle_timeout_closes_incomplete_requests_but_not_a_long_poll(web_server, api, monkeypatch):
    monkeypatch.setattr(idle_connections, "IDLE_TIMEOUT_SECONDS", 0.5)
    path = f"/api/v1/tasks/{api.post('/api/v1/tasks', {'goal': 'Go.'}).json()['id']}"

    with ExitStack() as stack:
        long_poll = open_socket(stack, web_server.url, format_request(f"{path}?wait=1.5", api.token))
        idle_clients = [open_socket(stack, web_server.url, request) for request in INCOMPLETE_REQUESTS]

        assert all(map(is_closed_by_server, idle_clients))
        assert read_json_response(long_poll)[0] == 200
        long_poll.sendall(b"GET /heal")
        assert is_closed_by_server(long_poll)


def test_oversized_headers_are_rejected(web_server):
    with ExitStack() as stack:
        client = open_socket(stack, web_server.url, b"GET /healthz HTTP/1.1\r\nX-Padding: " + b"a" * 70_000)
        assert read_until(client, b"\r\n").startswith(b"HTTP/1.1 400")


def test_an_oversized_content_length_is_rejected_before_the_body_is_sent(web_server):
    request = format_request("/api/v1/tasks", method="POST", headers=f"Content-Length: {10**10}\r\n")
    with ExitStack() as stack:
        status, body = read_json_response(open_socket(stack, web_server.url, request))
    assert (status, body["error"]["code"]) == (413, "too_large")


@pytest.mark.parametrize(
    ("method", "path", "token"),
    [
        ("POST", "/api/v1/tasks", ""),
        ("POST", "/api/v1/tasks", "unknown"),
        ("PUT", "/api/v1/tasks", "valid"),
        ("POST", "/api/v1/agents", "valid"),
        ("POST", "/admin/login/", ""),
    ],
)
def test_only_an_authenticated_submission_may_send_50_mib(web_server, api, method, path, token):
    token = api.token if token == "valid" else token
    request = format_request(path, token, method=method, headers=f"Content-Length: {50 * 1024**2}\r\n")
    with ExitStack() as stack:
        assert read_json_response(open_socket(stack, web_server.url, request))[0] == 413


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_authenticated_submission_has_a_higher_body_limit(web_client, monkeypatch, is_chunked):
    monkeypatch.setattr(request_body, "MAX_BODY_BYTES", 999)
    body = b'{"goal": "Go."}'.ljust(1_000)
    content = iter([body]) if is_chunked else body
    assert web_client.post("/api/v1/tasks", content=content, headers=JSON_HEADERS).status_code == 202


def test_a_chunked_body_is_rejected_when_it_exceeds_the_limit(web_server, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_BODY_BYTES", 999)
    request = format_request("/api/v1/tasks", method="POST", headers="Transfer-Encoding: chunked\r\n")
    with ExitStack() as stack:
        status, body = read_json_response(open_socket(stack, web_server.url, request + b"3e8\r\n" + b"a" * 1_000))
    assert (status, body["error"]["code"]) == (413, "too_large")


@pytest.mark.parametrize(("path", "mebibytes"), [("agents", 21), ("agents", 50), ("tasks", 65)])
def test_a_client_that_sends_a_whole_oversized_body_gets_the_json_error(web_client, path, mebibytes):
    response = web_client.post(f"/api/v1/{path}", content=b" " * mebibytes * 1024**2, headers=JSON_HEADERS)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_spooled_bodies_share_one_limit_that_small_bodies_bypass(web_server, web_client, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_SPOOLED_BYTES", 300_000)
    request = format_request("/api/v1/tasks", method="POST", headers="Content-Length: 400000\r\n")

    def post_task(body_size):
        body = b'{"goal": "Go."}'.ljust(body_size)
        return web_client.post("/api/v1/tasks", content=body, headers=JSON_HEADERS).status_code

    with ExitStack() as stack:
        open_socket(stack, web_server.url, request + b" " * 300_000)
        wait_until(lambda: request_body._spooled_bytes.total() == 300_000)
        assert (post_task(200_000), post_task(1_000)) == (503, 202)
    wait_until(lambda: post_task(200_000) == 202)
    assert post_task(200_000) == 202


def test_one_client_address_cannot_fill_the_spool(web_server, web_client, settings, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_CLIENT_SPOOLED_BYTES", 300_000)
    settings.KERNOVA_TRUSTED_PROXIES = [ip_network("127.0.0.1")]
    headers = "Content-Length: 400000\r\nX-Forwarded-For: 192.0.2.1\r\n"

    def post_task(client_address):
        body, headers = b'{"goal": "Go."}'.ljust(200_000), JSON_HEADERS | {"X-Forwarded-For": client_address}
        return web_client.post("/api/v1/tasks", content=body, headers=headers).status_code

    with ExitStack() as stack:
        open_socket(
            stack, web_server.url, format_request("/api/v1/tasks", method="POST", headers=headers) + b" " * 300_000
        )
        wait_until(lambda: request_body._spooled_bytes.total() == 300_000)
        assert (post_task("192.0.2.1"), post_task("192.0.2.2")) == (503, 202)
    wait_until(lambda: not request_body._spooled_bytes)


def test_repeated_leading_slashes_are_collapsed(web_server, web_client):
    assert web_client.get(f"{web_server.url}//api/v1/tasks").status_code == 200


def test_a_long_poll_logs_no_error(web_client, caplog):
    assert web_client.post("/api/v1/tasks?wait=1", json={"goal": "Go."}).status_code == 202
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_web_threads_limits_the_concurrent_views(web_server, api, settings, monkeypatch):
    gate, view_threads = threading.Event(), []

    def block_view(tasks, _):
        view_threads.append(threading.get_ident())
        gate.wait(60)
        return tasks

    monkeypatch.setattr(task_views, "filter_tasks", block_view)
    settings.KERNOVA_WEB_THREADS = 4
    monkeypatch.setattr(idle_connections, "application", ThreadPoolHandler())

    with ExitStack() as stack:
        stack.callback(gate.set)
        clients = [open_socket(stack, web_server.url, format_request("/api/v1/tasks", api.token)) for _ in range(12)]
        wait_until(lambda: len(view_threads) >= 4)
        gate.set()
        assert [read_json_response(client)[0] for client in clients] == [200] * 12

    assert len(set(view_threads)) == 4


def test_static_files_are_served_without_warnings(kernova):
    web = kernova("web", "--port", "0").wait_until_ready()
    with httpx2.Client(base_url=f"{web.url}/static/drf_spectacular_sidecar/swagger-ui-dist") as client:
        script = client.get("swagger-ui-bundle.js")
        head = client.head("swagger-ui-bundle.js")
        cached = client.get("swagger-ui-bundle.js", headers={"If-None-Match": script.headers["ETag"]})

    assert len(script.content) == int(head.headers["Content-Length"]) > 1_000_000
    assert cached.status_code == 304
    assert len(web.output.splitlines()) == 1


def test_concurrent_first_requests_of_a_process_succeed(kernova, api):
    web = kernova("web", "--port", "0").wait_until_ready()
    path = f"/api/v1/tasks/{api.post('/api/v1/tasks', {'goal': 'Go.'}).json()['id']}"
    paths = [path, f"{path}/events?deltas=true", "/api/v1/agents", "/api/v1/usage", "/api/v1/tasks", "/healthz"] * 4

    with ExitStack() as stack:
        clients = [open_socket(stack, web.url, format_request(path, api.token)) for path in paths]
        statuses = [read_until(client, b"\r\n").split()[1] for client in clients]

    assert statuses == [b"200"] * len(paths), web.output


def test_shutdown_answers_long_polls_and_requests_on_open_connections(kernova, api):
    web = kernova("web", "--port", "0").wait_until_ready()
    path = f"/api/v1/tasks/{api.post('/api/v1/tasks', {'goal': 'Go.'}).json()['id']}"

    with ExitStack() as stack:
        long_poll = open_socket(stack, web.url, format_request(f"{path}?wait=300", api.token))
        keep_alive = open_socket(stack, web.url, format_request(path, api.token))
        read_json_response(keep_alive)
        assert not select.select([long_poll], [], [], 0.2)[0]
        web.popen.terminate()

        assert read_json_response(long_poll)[1]["status"] == "queued"
        keep_alive.sendall(format_request("/healthz"))
        assert b"connection: close" in read_until(keep_alive, b'"ok"').lower()
        with pytest.raises(ConnectionRefusedError):
            open_socket(stack, web.url)

    assert web.popen.wait(20) == 0
