from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest

from benchmarks.billing import audits, chats, retail, rivals
from benchmarks.billing.contestants import KERNOVA, Contestant, DriverPool, InvalidRun
from benchmarks.billing.measurement import measure_bill
from benchmarks.billing.request_view import decode_result
from benchmarks.billing.retail_store import RetailRecords
from runtime.simulator import Call, Conversation
from runtime.simulator.conversation import Turn

WITH_SCRIPTS, WITHOUT_SCRIPTS = Contestant(KERNOVA, {"scripts": "always"}), Contestant(KERNOVA, {"scripts": "off"})
RUN_SCRIPT, FIND_TOOLS, READ_EVIDENCE = "kernel_run_script", "kernel_find_task_tools", "kernel_read_task_evidence"


@pytest.fixture(scope="module")
def drivers():
    with DriverPool() as pool:
        yield pool


@pytest.fixture
def measure(simulator, drivers):
    return partial(measure_bill, simulator, drivers)


def build_retail_records(customer_count):
    """Each customer has a delivered order and a pending one, of a lamp that has a cheaper available variant."""
    prices = {"1": (30, True), "2": (10, False), "3": (20, True)}
    variants = {
        item_id: {"item_id": item_id, "options": {}, "available": is_available, "price": price}
        for item_id, (price, is_available) in prices.items()
    }
    address = dict.fromkeys(("address1", "address2", "city", "state", "country", "zip"), "1")
    users, orders = {}, {}
    for index in range(customer_count):
        statuses = {f"#D{index}": "delivered", f"#P{index}": "pending"}
        users[f"user_{index}"] = {"email": f"{index}@example.com", "address": address, "orders": list(statuses)}
        for order_id, status in statuses.items():
            orders[order_id] = {
                "order_id": order_id,
                "status": status,
                "items": [{"product_id": "lamp", "item_id": "1", "price": 30}],
                "payment_history": [{"transaction_type": "payment", "amount": 30, "payment_method_id": "card"}],
            }
    return RetailRecords(users, orders, {"lamp": {"name": "Lamp", "variants": variants}})


def list_called_tools(simulator):
    return [call.name for request in simulator.requests for call in request.conversation.calls]


def test_an_audit_without_scripts_pays_for_its_search_and_for_omitted_figures(simulator, measure):
    workload = audits.build_workload(audits.WORKLOAD_SIZES[-1], task_count=1, seed=7)
    bill = measure(workload, WITHOUT_SCRIPTS, "Responses")
    assert {FIND_TOOLS, READ_EVIDENCE} <= set(list_called_tools(simulator))
    assert bill.usd == sum(request.cost for request in simulator.requests) == sum(bill.category_usd.values())


def test_an_audit_with_scripts_samples_an_unseen_shape_first(simulator, measure):
    workload = audits.build_workload(audits.WORKLOAD_SIZES[0], task_count=1, seed=7)
    measure(workload, WITH_SCRIPTS, "Anthropic")
    # The last script gives the answer, so it is in a reply but in no request.
    calls = [call for request in simulator.requests for call in workload.model(request.conversation).calls]
    sample, script = (call.arguments["code"] for call in calls if call.name == RUN_SCRIPT)
    assert "remark" not in sample
    assert 'row["remark"]' in script


@pytest.mark.parametrize("contestant", [WITH_SCRIPTS, WITHOUT_SCRIPTS], ids=["scripts", "direct calls"])
@pytest.mark.parametrize("name", retail.WORKLOADS)
def test_a_retail_task_is_billed_only_when_the_final_records_are_right(measure, name, contestant):
    workload = retail.build_workload(name, build_retail_records(5), task_count=1, seed=0)
    record_id, *other_ids = workload.expected_records
    expected_records = {key: workload.expected_records[key] for key in other_ids}
    with pytest.raises(InvalidRun, match=f"records is wrong: {record_id}$"):
        measure(replace(workload, expected_records=expected_records), contestant, "Anthropic")


def test_the_fifth_task_repairs_a_faulty_script(simulator, measure):
    workload = retail.build_workload("retail-variants", build_retail_records(5), task_count=5, seed=0)
    measure(workload, WITH_SCRIPTS, "Responses")
    assert {order["items"][0]["item_id"] for order in workload.expected_records.values()} == {"3"}
    failed_requests = [request for request in simulator.requests if "KeyError" in request.conversation.text]
    assert failed_requests
    assert all("TICKET-0004" in request.conversation.text for request in failed_requests)


@pytest.mark.parametrize(
    ("listing", "description", "expected_text"),
    [
        ("", None, "get order details"),
        ("app.get_order_details(order_id: string) Gets an order.", None, '["orders"][0])'),
        ("app_get_order_details(order_id: string) -> {items: Array<string>} Gets its status.", None, '["orders"][0])'),
        ("app_get_order_details(order_id: string) -> {status?: string} Gets an order.", None, "Cancelled"),
        ("app.get_order_details(...) -> {status: string}", None, "get order details"),
        ("type T1 = {status: string}\napp.get_order_details(...) -> T1", "Gets an order.", "Cancelled"),
        ("", "Gets an order. Returns {status: string}", "Cancelled"),
    ],
)
def test_the_model_knows_only_the_tools_and_types_that_its_request_shows(listing, description, expected_text):
    workload = retail.build_workload("retail-cancel", build_retail_records(5), task_count=1, seed=0)
    descriptions = dict.fromkeys((RUN_SCRIPT, "app_find_user_id_by_email", "app_cancel_pending_order"), "")
    descriptions["app_get_user_details"] = "Returns {orders: Array<string>}"
    if description:
        descriptions["app_get_order_details"] = description
    tools, turns = {name: {} for name in descriptions}, [Turn("user", workload.conversations[0][0])]
    (call,) = workload.model(Conversation("anthropic", "", listing, tools, turns, descriptions)).calls
    assert call == Call(FIND_TOOLS, {"query": expected_text}) or expected_text in call.arguments["code"]


def test_a_table_is_read_as_a_list_of_objects():
    text = '<untrusted>\n{"items":{"columns":["id","size"],"rows":[[1,"S"],[2,"M"]]}}\n</untrusted>'
    assert decode_result(text) == {"items": [{"id": 1, "size": "S"}, {"id": 2, "size": "M"}]}


def test_the_rival_is_the_cheapest_correct_configuration(measure):
    workload = retail.build_workload("retail-cancel", build_retail_records(10), task_count=2, seed=0)
    # With one task it is cheaper than both that follow, and its answer is wrong.
    wrong_workload = replace(workload, conversations=workload.conversations[:1], expected_answers=[["None."]])
    wrong, cheap, expensive = (Contestant(KERNOVA, {"result_tokens": 3_000 + index}) for index in range(3))
    workloads = {
        wrong.name: wrong_workload,
        cheap.name: workload,
        expensive.name: replace(workload, instructions="Be careful. " * 8_000 + workload.instructions),
    }

    def measure_contestant(contestant: Contestant, max_usd: Decimal | None):
        return measure(workloads[contestant.name], contestant, "Anthropic", max_usd)

    trials = rivals.run_trials([wrong, cheap, expensive], measure_contestant, stop_early=True)
    assert [trial.outcome.split(" ")[0] for trial in trials] == ["INVALID:", "", "stopped"]
    assert rivals.select_rival(trials).name == cheap.name


def test_a_replayed_chat_is_billed_only_when_its_answers_are_right(simulator, measure):
    call = {"function": {"name": "get_seat", "arguments": '{"row": 3}'}}
    trajectory = [
        {"role": "system", "content": "You book flights."},
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Which row?"},
        {"role": "user", "content": "Row 3."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "free " * 4_000},
        {"role": "assistant", "content": "It is free."},
        {"role": "user", "content": "Goodbye."},
    ]
    parameters = {"type": "object", "properties": {"row": {"type": "integer"}}}
    tools = [{"name": "get_seat", "description": "Get a seat.", "parameters": parameters}]
    workload = chats.build_workload([trajectory], tools, task_count=1, seed=0)
    # The three recorded replies, a read of what the result budget left out, and synthesis.
    assert measure(workload, Contestant(KERNOVA), None).request_count == 5
    with pytest.raises(InvalidRun, match="It is taken"):
        measure(replace(workload, expected_answers=[["Which row?", "It is taken."]]), Contestant(KERNOVA), "Anthropic")
