from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from agents.execution import runner
from agents.models import Product
from runtime.simulator import Call
from runtime.tools import executor
from runtime.tools.base import Effect, Tool
from tests.service.engine import run_task


@pytest.fixture
def single_tool_thread(transactional_db, monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(executor, "run_in_background", thread.submit)
        yield
        thread.submit(lambda: connection.close()).result()


@pytest.mark.parametrize(
    "begin",
    [lambda: transaction.set_autocommit(False), lambda: transaction.atomic().__enter__()],
    ids=["manual", "atomic"],
)
def test_a_transaction_left_open_fails_its_own_call_and_no_other(
    single_tool_thread, api, tenant, simulator, monkeypatch, begin
):
    def write(arguments, _):
        if arguments["name"] == "Forgotten":
            begin()
        # Not `save`, whose savepoint SQLite commits when autocommit is off.
        Product.objects.filter(name=arguments["name"]).update(description="Written.")
        return "Saved."

    for name in ("Forgotten", "Kept"):
        Product.objects.create(tenant=tenant, name=name)
    tools = [Tool(name, "Writes.", {}, write, Effect.WRITE) for name in ("careless", "careful")]
    monkeypatch.setattr(runner, "list_registered_tools", lambda _: tools)
    simulator.script(Call("careless", {"name": "Forgotten"}), Call("careful", {"name": "Kept"}), "Done.")

    assert run_task(api, synthesize=False)["status"] == "completed"

    failed_result, committed_result = simulator.requests[-1].conversation.results
    assert "TransactionManagementError" in failed_result
    assert "Saved." in committed_result
    assert list(Product.objects.filter(description="Written.").values_list("name", flat=True)) == ["Kept"]
