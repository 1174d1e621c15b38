"""Tool-heavy work with dependent calls and writes, over tau-bench's retail records."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.billing.model import ScriptedModel
from benchmarks.billing.retail_plans import AddressPlan, CancellationPlan, RetailPlan, VariantPlan
from benchmarks.billing.retail_store import WRITE_TOOLS, Record, RetailRecords, RetailStore, build_tool_definitions
from benchmarks.billing.workload import Workload
from benchmarks.peers.job import parse_result

_INSTRUCTIONS = """\
You work through the support tickets of an online shop. Staff have already verified the customer and confirmed the \
request, so act without asking again. Act only for the customers that a ticket names, and never invent an id, a \
price or a policy: look it up.

Records. A customer has an id, an email address, a default address, payment methods (gift card, PayPal or credit \
card) and orders. A product has variants, which differ in options such as colour or size. Each variant has its own \
item id, price and stock. An order is pending, processed, delivered or cancelled. Times are US Eastern, and amounts \
are in USD.

Cancellations. Only a pending order can be cancelled, so check its status first. The reason is either that it is no \
longer needed or that it was ordered by mistake. The refund goes to the original payment method: at once for a gift \
card, and otherwise in five to seven working days.

Changes. Only a pending order can be changed. Its delivery address may change any number of times. Its items may \
change once, after which the order can be neither changed nor cancelled, so collect every replacement before the \
call. An item can be replaced only by an available variant of the same product. The difference in price is charged \
or refunded to a payment method of the same customer.

Returns. Only items of a delivered order can be returned, once for each order. The refund goes to the original \
payment method or to one of the customer's gift cards. The customer gets an email with instructions.

If a ticket asks for something that these rules forbid, do the rest, and say what you left undone. Finish with one \
line that lists the orders that you changed."""

_ADDRESS_FIELDS = ("address1", "address2", "city", "state", "country", "zip")

# For each workload, the customers in one task, and the function that builds its plan from their emails and an address.
WORKLOADS: dict[str, tuple[int, Callable[[list[str], Record], RetailPlan]]] = {
    "retail-address": (1, lambda emails, address: AddressPlan(emails[0], address)),
    "retail-variants": (1, lambda emails, _: VariantPlan(emails[0])),
    "retail-cancel": (5, lambda emails, _: CancellationPlan(emails)),
}


def build_workload(name: str, records: RetailRecords, task_count: int, seed: int) -> Workload:
    """Draw distinct customers who have a pending order. Direct calls on a separate store give the expected outcome."""
    customer_count, build_plan = WORKLOADS[name]
    rng, users = random.Random(f"{seed} {name}"), list(records.users.values())
    candidates = [
        user["email"]
        for user in users
        if any(records.orders[order_id]["status"] == "pending" for order_id in user["orders"])
    ]
    if task_count * customer_count > len(candidates):
        raise ValueError(f"{name} has customers for {len(candidates) // customer_count} tasks, not {task_count}.")
    emails, plans = rng.sample(candidates, task_count * customer_count), []
    for start in range(0, len(emails), customer_count):
        address = rng.choice(users)["address"]
        plans.append(build_plan(emails[start : start + customer_count], {key: address[key] for key in _ADDRESS_FIELDS}))
    store = RetailStore(records)
    expected_answers = [[plan.execute_calls(partial(_call_store, store))] for plan in plans]
    return Workload(
        name=name,
        kind="retail",
        instructions=_INSTRUCTIONS,
        tools=build_tool_definitions(),
        conversations=[[f"TICKET-{index:04}: {plan.goal}"] for index, plan in enumerate(plans)],
        create_backend=partial(RetailStore, records),
        model=ScriptedModel(plans),
        expected_answers=expected_answers,
        expected_records=store.get_changed_records(),
        write_tools=WRITE_TOOLS,
    )


def _call_store(store: RetailStore, batch: list[tuple[str, dict[str, Any]]]) -> list[Any]:
    return [parse_result(store.call_tool(0, tool, arguments)) for tool, arguments in batch]
