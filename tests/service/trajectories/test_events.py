import re
import threading
from contextlib import ExitStack

import pytest

from runtime.simulator import Say
from tests.service.engine import run_task
from tests.service.subagents.team import build_spawn_call, read_trajectory
from tests.waiting import wait_until


def parse_event_ids(text):
    return [int(number) for number in re.findall(r"^id: (\d+)$", text, re.MULTILINE)]


def request_events(api, task, last_event_id=""):
    return api.get(
        f"/api/v1/tasks/{task}/events", headers={"Last-Event-ID": str(last_event_id), "Accept": "text/event-stream"}
    )


def test_a_stream_resumes_after_the_last_event_id_and_returns_204_at_the_end(api, team):
    task = run_task(api, "two\n\nid: 1\ndata: lines")["id"]
    ids = [event["id"] for event in read_trajectory(api, task)]
    assert parse_event_ids(request_events(api, task).getvalue().decode()) == ids
    assert parse_event_ids(request_events(api, task, ids[1]).getvalue().decode()) == ids[2:]
    assert request_events(api, task, ids[-1]).status_code == 204


@pytest.mark.parametrize("last_event_id", ["x", "-1", "9" * 30, "²"])
def test_a_bad_last_event_id_is_refused(api, last_event_id):
    task = api.post("/api/v1/tasks", {"goal": "a"}).json()["id"]
    assert list(request_events(api, task, last_event_id).json()["error"]["fields"]) == ["Last-Event-ID"]


def test_a_real_server_stays_responsive_with_more_streams_than_threads(kernova, api, team):
    gate = threading.Event()
    team.script_task("root", [build_spawn_call("a"), build_spawn_call("b", "writer")])
    team.script_task("a", Say("Found.", gate=gate))
    server = kernova("serve", "--port", "0", KERNOVA_WEB_THREADS="4").wait_until_ready()
    with server.create_client(api.token) as client, ExitStack() as stack:
        task = client.post("/api/v1/tasks", json={"goal": "root", "synthesize": False}).json()["id"]
        url = f"/api/v1/tasks/{task}"
        first, *_ = [stack.enter_context(client.stream("GET", f"{url}/events")) for _ in range(8)]
        lines = first.iter_lines()
        assert "event: child_finished" in lines
        wait_until(lambda: client.get(url).json()["status"] == "waiting_children")
        gate.set()
        assert [line for line in lines if line.startswith("event: ")][-1] == "event: finished"
        assert "Found." in client.get(f"{url}/trajectory").text.splitlines()[-1]
