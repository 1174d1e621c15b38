"""No task holds a pooled connection while it waits, and lease renewal needs none."""

import threading
from contextlib import ExitStack

import pytest
from django.db import connection

from agents.execution.leases import hold_lease
from agents.models import Task
from agents.records import search
from kernova_site.wiring import renew_leases_outside_pool
from runtime.simulator import Call, Say
from tests.service.engine import claim_next_task, run_tasks
from tests.service.factories import ProductFactory
from tests.waiting import wait_until

pytestmark = pytest.mark.skipif(connection.vendor != "postgresql", reason="Only PostgreSQL has a pool.")

TASK_COUNT = 32


def count_connections_in_use():
    """Return the number of checked-out connections, excluding this thread's."""
    connection.ensure_connection()
    stats = connection.pool.get_stats()
    return stats["pool_size"] - stats["pool_available"] - 1


def start_searching_tasks(run_in_background, api, tenant, simulator):
    ProductFactory(tenant=tenant, name="Trail Kettle")
    simulator.responder = lambda conversation: (
        "Done." if conversation.results else Call("product_search", {"query": "kettle"})
    )
    for _ in range(TASK_COUNT):
        api.post("/api/v1/tasks", {"goal": "Find the kettle.", "synthesize": False})
    connection.ensure_connection()
    return [run_in_background(run_tasks) for _ in range(TASK_COUNT)]


def assert_waiting_tasks_hold_no_connection(workers, gate, expected_in_use=0):
    try:
        wait_until(lambda: Task.objects.filter(model_calls__gte=1).count() == TASK_COUNT)
        wait_until(lambda: count_connections_in_use() == expected_in_use)
    finally:
        gate.set()
    for worker in workers:
        worker.result()
    assert Task.objects.filter(status="completed").count() == TASK_COUNT


def test_tasks_wait_for_a_shared_embedding_without_a_connection(
    run_in_background, api, tenant, simulator, use_providers, edit_catalogue
):
    use_providers("openai")
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))
    gate = threading.Event()
    simulator.script_embeddings(Say(gate=gate))

    workers = start_searching_tasks(run_in_background, api, tenant, simulator)

    assert_waiting_tasks_hold_no_connection(workers, gate)


def test_tasks_wait_for_a_search_index_without_a_connection(run_in_background, api, tenant, simulator, monkeypatch):
    gate, build_index = threading.Event(), search.TermIndex
    monkeypatch.setattr(search, "TermIndex", lambda texts: gate.wait() and build_index(texts))

    workers = start_searching_tasks(run_in_background, api, tenant, simulator)

    # The task that builds the index has just read the records' revision.
    assert_waiting_tasks_hold_no_connection(workers, gate, expected_in_use=1)


def test_searches_that_outnumber_the_pool_wait_for_the_index_without_a_connection(
    run_in_background, tenant, monkeypatch
):
    gate, build_index, started_searches = threading.Event(), search.TermIndex, []
    monkeypatch.setattr(search, "TermIndex", lambda texts: gate.wait() and build_index(texts))
    product = ProductFactory(tenant=tenant, name="Trail Kettle")

    def search_after_a_query():
        started_searches.append(Task.objects.count())
        return search.search_records(type(product), tenant.pk, "kettle")

    futures = [run_in_background(search_after_a_query) for _ in range(TASK_COUNT)]
    try:
        wait_until(lambda: len(started_searches) == TASK_COUNT)
        wait_until(lambda: count_connections_in_use() <= 1)
    finally:
        gate.set()
    assert [future.result() for future in futures] == [[product]] * TASK_COUNT


def test_leases_are_renewed_while_the_pool_is_empty(run_in_background, api):
    api.post("/api/v1/tasks", {"goal": "Go."})
    task = claim_next_task()

    with hold_lease(task), ExitStack() as checked_out:
        for _ in range(connection.pool.max_size - 1):
            checked_out.enter_context(connection.pool.connection())
        run_in_background(renew_leases_outside_pool).result(timeout=20)

    assert Task.objects.get().lease_expires_at > task.lease_expires_at
