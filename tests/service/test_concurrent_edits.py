import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from agents.models import Agent, Product
from tests.service.factories import create_api_client

pytestmark = pytest.mark.django_db(transaction=True)
WRITER_COUNT = 6


def send_concurrently(tenant, send_request):
    clients = [create_api_client(tenant) for _ in range(WRITER_COUNT)]
    barrier = threading.Barrier(WRITER_COUNT)

    def run_writer(index):
        barrier.wait()
        try:
            return send_request(clients[index], index)
        finally:
            connection.close()

    with ThreadPoolExecutor(WRITER_COUNT) as pool:
        return list(pool.map(run_writer, range(WRITER_COUNT)))


@pytest.mark.parametrize(("path", "body"), [("agents", {}), ("secrets", {"value": "x"})])
def test_only_one_concurrent_writer_creates_a_unique_name(tenant, path, body):
    lowest_status, *other_statuses = sorted(
        send_concurrently(tenant, lambda api, _: api.post(f"/api/v1/{path}", {"name": "a", **body}).status_code)
    )
    assert lowest_status == 201
    assert set(other_statuses) <= {400, 409}


def test_concurrently_created_default_agents_leave_exactly_one_default(tenant):
    statuses = send_concurrently(
        tenant, lambda api, n: api.post("/api/v1/agents", {"name": f"{n}", "is_default": True}).status_code
    )
    assert set(statuses) == {201}
    assert Agent.objects.filter(is_default=True).count() == 1


def test_search_reads_each_concurrent_writers_own_write(tenant):
    def write_then_search(api, index):
        api.post("/api/v1/products", {"name": f"{index}", "description": f"marker{'x' * (index + 1)}"})
        return api.get("/api/v1/products", {"query": f"marker{'x' * (index + 1)}"}).json()["results"][0]["name"]

    assert send_concurrently(tenant, write_then_search) == [f"{index}" for index in range(WRITER_COUNT)]
    assert Product.objects.values("revision").distinct().count() == WRITER_COUNT
