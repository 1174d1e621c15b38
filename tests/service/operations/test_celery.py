"""Celery's own commands and the embedded beat, as real processes. Each test has a Redis server of its own."""

import json
import shutil
import signal
import threading
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from celery import Celery
from django.utils import timezone
from redis import Redis

from agents.models import JobTurn, Task
from benchmarks.drill.servers import Redis as RedisServer
from kernova_site.celery import app
from kernova_site.models import Process
from runtime.simulator import Call, Say
from tests.service.engine import claim_next_task
from tests.service.webhooks.conftest import callback, receiver, start_receiver  # noqa: F401
from tests.waiting import wait_until

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="Requires redis-server.")

JOB_KEYS = {"finish_erasures", "tally_tasks", "prune", "discover_models"}


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def start_celery(kernova, redis_server):
    """`start_celery("worker")` runs `celery -A kernova_site worker`, which has to find the settings by itself."""
    program = ("-m", "celery", "-A", "kernova_site")
    return partial(kernova, program=program, REDIS_URL=redis_server.url, DJANGO_SETTINGS_MODULE=None)


@pytest.fixture
def broker_client(redis_server):
    """A Celery application with the broker settings of version 0.2, and none of Kernova's tasks or queues."""
    with Celery(broker=redis_server.url, set_as_current=False, fixups=[]) as client:
        client.conf.broker_transport_options = {"global_keyprefix": "kernova:"}
        yield client


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def submit_task(api, goal="Go."):
    return api.post("/api/v1/tasks", {"goal": goal, "synthesize": False}).json()["id"]


def get_execution_count(broker_client, task_name):
    """Return how often the only worker has executed `task_name`, or None if it does not reply."""
    for stats in (broker_client.control.inspect(limit=1).stats() or {}).values():
        return stats["total"].get(task_name, 0)
    return None


def wait_for_consumer(broker_client):
    wait_until(lambda: broker_client.control.ping(limit=1), timeout_seconds=90)


def get_job_keys():
    return set(JobTurn.objects.values_list("name", flat=True))


def test_a_stock_worker_finishes_a_task_and_inspect_active_names_it(start_celery, broker_client, api, simulator, gate):
    simulator.script(Say("Done.", gate=gate))
    worker = start_celery("worker")
    task_id = submit_task(api, "A confidential goal.")
    wait_until(lambda: simulator.requests, timeout_seconds=90)
    wait_for_consumer(broker_client)

    inspection = start_celery("inspect", "active", "--json", "--timeout=3")

    [[active]] = inspection.read_json_output().values()
    assert (active["name"], active["args"]) == ("kernova.run_task", [task_id])
    assert Process.live.get().task_slots == 32
    gate.set()
    wait_until(lambda: Task.objects.get().result == "Done.")
    assert "confidential" not in inspection.output + worker.output


def test_a_stock_worker_hands_over_on_a_warm_shutdown(start_celery, api, simulator, gate):
    simulator.script(Say("", [Call("product_search", {})], gate=gate))
    submit_task(api)
    worker = start_celery("worker")
    wait_until(lambda: simulator.requests, timeout_seconds=90)

    worker.popen.terminate()
    wait_until(lambda: "Warm shutdown" in worker.output)
    lease_expiry = Task.objects.get().lease_expires_at
    wait_until(lambda: timezone.now() > lease_expiry + timedelta(seconds=1))
    assert Task.objects.get().lease_expires_at > lease_expiry + timedelta(seconds=1)
    gate.set()

    assert worker.popen.wait(60) == 0
    assert (Task.objects.get().status, Task.objects.get().lost_leases, len(simulator.requests)) == ("queued", 0, 1)
    assert not Process.objects.exists()


def test_a_stock_worker_exits_on_an_invalid_configuration(start_celery, tmp_path):
    workers = {
        "migrate": start_celery("worker", DATABASE_URL=f"sqlite:///{tmp_path}/empty.sqlite3"),
        "missing.yaml": start_celery("worker", KERNOVA_MODELS_FILE=str(tmp_path / "missing.yaml")),
        "--pool=threads": start_celery("worker", "--pool=solo"),
    }
    for expected_text, worker in workers.items():
        assert worker.popen.wait(90) == 1
        assert expected_text in worker.output
        assert "Traceback" not in worker.output
    assert not Process.objects.exists()


def test_stock_beats_leave_no_backlog_survive_a_redis_restart_and_run_a_daily_job_once(
    start_celery, redis_server, broker_client
):
    with Redis.from_url(redis_server.url) as redis:
        start_celery("beat")
        wait_until(
            lambda: redis.info("commandstats").get("cmdstat_publish", {}).get("calls", 0) >= 6, timeout_seconds=90
        )
        assert not list(redis.scan_iter(_type="list"))
    redis_server.crash()
    redis_server.start()
    start_celery("worker")
    wait_for_consumer(broker_client)

    wait_until(lambda: "finish_erasures" in get_job_keys())

    # A beat sends every entry when it starts.
    start_celery("beat")
    wait_until(lambda: get_job_keys() >= JOB_KEYS, timeout_seconds=90)
    tomorrow = timezone.now() + timedelta(hours=23)
    due_at = wait_until(lambda: JobTurn.objects.filter(name="prune", due_at__gt=tomorrow).first()).due_at
    execution_count = wait_until(lambda: get_execution_count(broker_client, "kernova.prune"))
    start_celery("beat")
    wait_until(lambda: (get_execution_count(broker_client, "kernova.prune") or 0) > execution_count, timeout_seconds=90)
    wait_until(lambda: list((broker_client.control.inspect(limit=1).active() or {}).values()) == [[]])

    assert JobTurn.objects.get(name="prune").due_at == due_at


def test_periodic_tasks_run_while_every_slot_is_busy(kernova, redis_server, api, simulator, gate):
    simulator.responder = lambda _: Say("Done.", gate=gate)
    for _ in range(3):
        submit_task(api)
    kernova("worker", "--concurrency=2", REDIS_URL=redis_server.url)
    wait_until(lambda: len(simulator.requests) == 2 and get_job_keys() >= JOB_KEYS, timeout_seconds=90)

    JobTurn.objects.filter(name="finish_erasures").delete()

    wait_until(lambda: "finish_erasures" in get_job_keys())
    assert sorted(Task.objects.values_list("status", flat=True)) == ["queued", "running", "running"]


@pytest.mark.parametrize("command", ["celery", "kernova"])
@pytest.mark.usefixtures("callback")
def test_a_worker_that_starts_without_redis_works_and_connects_later(
    command,
    kernova,
    start_celery,
    redis_server,
    broker_client,
    api,
    simulator,
    receiver,  # noqa: F811
):
    submit_task(api)
    # Its lease is never renewed, as if its worker had died.
    claim_next_task()
    Task.objects.update(lease_expires_at=timezone.now())
    redis_server.crash()
    start = start_celery if command == "celery" else partial(kernova, REDIS_URL=redis_server.url)

    worker = start("worker", KERNOVA_ALLOW_PRIVATE_HOSTS=receiver.host)

    wait_until(lambda: receiver.received, timeout_seconds=90)
    assert Task.objects.get().status == "completed"
    if command == "kernova":
        wait_until(lambda: get_job_keys() >= JOB_KEYS)
    redis_server.start()
    broker_client.send_task("kernova.work")
    wait_until(lambda: get_execution_count(broker_client, "kernova.work"), timeout_seconds=90)

    redis_server.crash()
    submit_task(api)
    wait_until(lambda: Task.objects.filter(status="completed").count() == 2)
    worker.popen.terminate()
    assert worker.popen.wait(60) == 0


def test_a_worker_stops_while_it_retries_a_heartbeat(start_celery, redis_server, broker_client):
    worker, redis = start_celery("worker"), Redis.from_url(redis_server.url)
    wait_until(broker_client.control.ping, timeout_seconds=90)
    redis.client_pause(60_000, all=False)
    wait_until(lambda: any(client["cmd"] == "publish" and "b" in client["flags"] for client in redis.client_list()))
    redis_server.crash()

    worker.popen.terminate()

    assert worker.popen.wait(30) == 0


@pytest.mark.parametrize("queue_name", ["celery", "kernova.periodic"])
def test_a_delivered_message_awaits_no_acknowledgement(redis_server, queue_name):
    """Otherwise a worker that loses Redis just after a delivery can crash while it tries to restore the message."""
    connection, messages = app.connection_for_read(redis_server.url), []
    (queue,) = (queue for queue in app.amqp.queues.values() if queue_name in (queue.name, queue.alias))
    consumer = app.amqp.TaskConsumer(connection, on_message=messages.append)
    consumer.consume()

    def deliver_message():
        connection.Producer().publish({}, exchange=queue.exchange, routing_key=queue.routing_key or queue.name)
        with suppress(TimeoutError):
            connection.drain_events(timeout=1)
        return messages

    with connection:
        wait_until(deliver_message)
        with pytest.raises(KeyError):
            consumer.channel.qos.get(messages[0].delivery_tag)


def test_a_submission_sends_a_message_without_arguments_to_the_default_queue(kernova, redis_server, api):
    """Workers of version 0.2 consume the same queue during a rolling upgrade."""
    web = kernova("web", "--port", "0", REDIS_URL=redis_server.url).wait_until_ready()

    web.create_client(api.token).post("/api/v1/tasks", json={"goal": "Go."})

    with Redis.from_url(redis_server.url) as redis:
        headers = json.loads(wait_until(lambda: redis.lpop("kernova:celery")))["headers"]
    assert (headers["task"], headers["argsrepr"], headers["kwargsrepr"]) == ("kernova.work", "()", "{}")


def test_a_second_signal_ends_a_worker_that_waits_for_a_task(kernova, redis_server, api, simulator, gate):
    simulator.script(Say("Done.", gate=gate))
    submit_task(api)
    worker = kernova("worker", REDIS_URL=redis_server.url)
    wait_until(lambda: simulator.requests, timeout_seconds=90)

    worker.popen.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping once 1" in worker.output)
    worker.popen.send_signal(signal.SIGINT)

    assert worker.popen.wait(30) == -signal.SIGINT
