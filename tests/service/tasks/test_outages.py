"""Database and broker outages during running tasks. PostgreSQL sessions are actually terminated."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import psycopg
import pytest
from django.db import OperationalError, connection
from django.utils import timezone
from psycopg_pool import ConnectionPool

from agents.execution import runner
from agents.execution.leases import renew_leases
from agents.execution.recovery import LeaseExpiryDetector, run_recovery
from agents.models import Approval, Product, Task, TraceEvent
from analytics.models import LlmCall, SpendCounter
from common.database import release_connection
from common.outages import check_connection_pool, is_transient_error
from kernova_site.celery import app
from runtime.simulator import Call, Say
from runtime.simulator.steps import calls
from runtime.tools.base import Effect, Tool
from tests.service.engine import claim_next_task, run_task
from tests.service.tools.conftest import *  # noqa: F403
from tests.waiting import wait_until

requires_postgresql = pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has no sessions to end.")


def open_session():
    parameters = {name: value for name, value in connection.get_connection_params().items() if name != "cursor_factory"}
    return psycopg.connect(**parameters)


def terminate_sessions(*pids):
    with open_session() as session:
        for pid in pids:
            session.execute("SELECT pg_terminate_backend(%s, 5000)", [pid])


def terminate_own_session():
    terminate_sessions(connection.connection.info.backend_pid)


@contextmanager
def inject_disconnect(*sql_fragments, disconnect=terminate_own_session, after_commit=False):
    """Call `disconnect` once at the first statement that contains all `sql_fragments`: before it or, with
    `after_commit`, after its commit.
    """
    triggered = []

    def intercept_statement(execute, sql, params, many, context):
        if triggered or not all(word in f"{sql} {params}" for word in sql_fragments):
            return execute(sql, params, many, context)
        triggered.append(True)
        if not after_commit:
            disconnect()
            return execute(sql, params, many, context)
        result = execute(sql, params, many, context)
        connection.on_commit(lose_acknowledgement)
        return result

    def lose_acknowledgement():
        disconnect()
        Task.objects.exists()

    with connection.execute_wrapper(intercept_statement):
        yield
    assert triggered


@pytest.fixture
def widen_column(transactional_db):
    def set_width(width):
        with open_session() as session:
            session.execute(f"ALTER TABLE agents_task ALTER status TYPE varchar({width})")

    original_width = Task._meta.get_field("status").max_length
    yield lambda: set_width(original_width + 10)
    set_width(original_width)


@requires_postgresql
def test_a_migration_that_widens_a_column_under_a_running_task_costs_nothing(api, simulator, widen_column):
    simulator.script(Call("product_create", {"name": "Pot"}), "Done.", Call("product_create", {"name": "Kettle"}))
    run_task(api, synthesize=False)

    def migrate_and_answer(_):
        widen_column()
        return Call("product_create", {"name": "Mug"}) if len(simulator.requests) == 4 else "Done too."

    simulator.responder = migrate_and_answer
    task = run_task(api, synthesize=False)

    assert (task["result"], Product.objects.count(), len(simulator.requests)) == ("Done too.", 3, 5)
    assert sum(Task.objects.values_list("cost_usd", flat=True)) == simulator.bill


@requires_postgresql
@pytest.mark.parametrize(
    "sql_fragments",
    [
        ("INSERT INTO llm_calls",),
        ("UPDATE llm_calls",),
        ("agents_step", '"kind":"replied"'),
        ('INSERT INTO "agents_product"',),
        ("agents_step", '"kind":"resolved"'),
        ("INSERT INTO agents_outboxevent",),
    ],
    ids=["reserving", "settling", "journalling the reply", "inside a tool", "journalling its result", "finishing"],
)
def test_a_lost_connection_repeats_no_call_or_write_and_keeps_the_lease(
    transactional_db, api, simulator, sql_fragments
):
    simulator.script(Call("product_create", {"name": "Kettle"}), "Done.")

    with inject_disconnect(*sql_fragments):
        task = run_task(api, synthesize=False)

    assert (task["result"], Product.objects.count(), len(simulator.requests)) == ("Done.", 1, 2)
    assert "created" in simulator.requests[-1].conversation.results[0]
    assert Task.objects.get().cost_usd == simulator.bill
    assert list(LlmCall.objects.values_list("status", flat=True)) == ["succeeded"] * 2


@requires_postgresql
@pytest.mark.parametrize("sql_fragments", [("INSERT INTO llm_calls",), ("agents_step", '"kind":"replied"')])
def test_a_call_with_an_unacknowledged_commit_is_sent_and_charged_once(transactional_db, api, simulator, sql_fragments):
    with inject_disconnect(*sql_fragments, after_commit=True):
        task = run_task(api)

    assert (task["status"], len(simulator.requests), Task.objects.get().model_calls) == ("completed", 1, 1)
    assert Task.objects.get().cost_usd == SpendCounter.objects.get().day_usd == simulator.bill
    assert SpendCounter.objects.get().reserved_usd == 0


@requires_postgresql
def test_a_terminated_pooled_connection_is_never_checked_out(transactional_db):
    Task.objects.count()
    pid = connection.connection.info.backend_pid
    release_connection()
    terminate_sessions(pid)

    for _ in range(connection.pool.max_size + 1):
        assert Task.objects.count() == 0
        release_connection()


@requires_postgresql
@pytest.mark.parametrize("committed", [False, True])
def test_an_external_writes_result_survives_a_lost_connection(
    transactional_db, server, notes, api, simulator, committed
):
    simulator.script(Call("notes_add", {"text": "once"}), "Done.")

    with inject_disconnect("agents_step", '"kind":"resolved"', after_commit=committed):
        task = run_task(api, synthesize=False)

    assert (task["result"], notes.notes, Approval.objects.count()) == ("Done.", ["once"], 0)
    assert TraceEvent.objects.filter(type="tool_call").count() == 1


@requires_postgresql
def test_a_worker_that_stalled_inside_a_transaction_resumes_its_task(transactional_db, api, simulator):
    def stall():
        connection.connection.execute("SET idle_in_transaction_session_timeout = 1")
        time.sleep(0.3)

    with inject_disconnect("INSERT INTO llm_calls", disconnect=stall):
        task = run_task(api)

    assert (task["status"], len(simulator.requests)) == ("completed", 1)


@requires_postgresql
def test_a_request_that_loses_its_connection_answers_503_and_stores_nothing(transactional_db, api):
    with inject_disconnect('INSERT INTO "agents_task"'):
        response = api.post("/api/v1/tasks", {"goal": "Go."})

    assert (response.status_code, response.json()["error"]["code"], Task.objects.count()) == (503, "unavailable", 0)


@requires_postgresql
def test_the_pool_check_closes_all_dead_connections(transactional_db):
    pool = connection.pool
    checked_out = [pool.getconn() for _ in range(8)]
    pids = [pooled_connection.info.backend_pid for pooled_connection in checked_out]
    for pooled_connection in checked_out:
        pool.putconn(pooled_connection)
    terminate_sessions(*pids)

    check_connection_pool()

    assert all(pooled_connection.closed for pooled_connection in checked_out)


def test_a_write_is_not_sent_after_the_lease_is_lost(transactional_db, server, notes, api, simulator):
    simulator.script(Call("notes_add", {"text": "late"}))

    def revoke_lease(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if '"kind":"intended"' in f"{sql} {params}":
            connection.on_commit(lambda: Task.objects.update(lease_token=-1))
        return result

    with connection.execute_wrapper(revoke_lease):
        run_task(api)

    assert (Task.objects.get().lease_token, notes.notes) == (-1, [])


def test_leases_that_expired_during_an_outage_get_a_grace_period(run_in_background, api, simulator):
    gate, detector = threading.Event(), LeaseExpiryDetector(60)
    simulator.script(Say("Done.", gate=gate))
    task = run_in_background(run_task, api)
    wait_until(lambda: simulator.requests)
    Task.objects.update(lease_expires_at=timezone.now() - timedelta(minutes=5))

    run_recovery(detector)
    renew_leases()
    gate.set()

    assert (task.result()["result"], len(simulator.requests)) == ("Done.", 1)


def test_a_task_whose_lease_stays_unrenewed_is_requeued(api):
    api.post("/api/v1/tasks", {"goal": "Go."})
    claim_next_task()
    Task.objects.update(lease_expires_at=timezone.now())
    detector = LeaseExpiryDetector(0.05)

    wait_until(lambda: run_recovery(detector) or Task.objects.get().status == "queued")


def test_with_an_unresponsive_broker_work_is_shared_and_sigterm_hands_it_over(kernova, api, simulator):
    gate = threading.Event()
    simulator.responder = lambda conversation: (
        "Done." if conversation.results else Say("", [Call("product_search", {})], gate=gate)
    )
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_broker, ThreadPoolExecutor() as threads:
        url = f"redis://127.0.0.1:{unresponsive_broker.getsockname()[1]}/0"
        first = kernova("serve", "--port", "0", "--concurrency", "2", REDIS_URL=url).wait_until_ready()
        client = first.create_client(api.token)
        list(threads.map(lambda _: client.post("/api/v1/tasks", json={"goal": "Go.", "synthesize": False}), range(3)))
        wait_until(lambda: len(simulator.requests) == 2, timeout_seconds=90)
        kernova("worker", REDIS_URL=url)
        wait_until(lambda: len(simulator.requests) == 3, timeout_seconds=90)

        first.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping once 2" in first.output)
        expiry = Task.objects.latest("lease_expires_at").lease_expires_at
        wait_until(lambda: timezone.now() > expiry + timedelta(seconds=1))
        gate.set()

        assert first.popen.wait(60) == 0
        wait_until(lambda: Task.objects.filter(result="Done.").count() == 3, timeout_seconds=90)
    assert len(simulator.requests) == LlmCall.objects.filter(status="succeeded").count() == 6


def test_a_submission_does_not_wait_for_the_broker(transactional_db, api, monkeypatch):
    senders = []
    monkeypatch.setattr(app, "send_task", lambda *_, **__: senders.append(threading.current_thread()))

    api.post("/api/v1/tasks", {"goal": "Go."})

    assert threading.current_thread() not in wait_until(lambda: senders)


@requires_postgresql
def test_an_external_tool_that_reads_the_database_releases_its_connection(
    transactional_db, api, simulator, monkeypatch
):
    tool = Tool("check", "Checks.", {}, lambda arguments, context: context.still_wanted(), Effect.READ)
    monkeypatch.setattr(runner, "list_registered_tools", lambda _: [tool])
    simulator.script(calls(*(Call("check", {"n": number}) for number in range(4))), "Done.")

    run_task(api, synthesize=False)
    release_connection()

    assert all("true" in result for result in simulator.requests[-1].conversation.results)
    wait_until(lambda: (stats := connection.pool.get_stats())["pool_available"] == stats["pool_size"])


@requires_postgresql
def test_a_database_that_answers_on_no_connection_is_an_outage(transactional_db, monkeypatch):
    def fail_check(_):
        raise psycopg.OperationalError

    release_connection()
    monkeypatch.setattr(ConnectionPool, "check_connection", fail_check)
    monkeypatch.setattr("common.postgresql._PING_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(connection.pool, "timeout", 0.5)
    with pytest.raises(OperationalError) as failure:
        Task.objects.count()
    monkeypatch.undo()

    assert is_transient_error(failure.value)
    assert Task.objects.count() == 0
