"""How the scripted model does each retail task, with and without scripts."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.billing.dialects import Script
from benchmarks.billing.request_view import RequestView, decode_result
from benchmarks.billing.retail_store import Record
from runtime.simulator import Call, Say

# Makes a batch of independent calls, each a tool and its arguments, and returns their parsed results.
CallBatch = Callable[[list[tuple[str, dict[str, Any]]]], list[Any]]

_LOOKUP_TOOLS = ("find_user_id_by_email", "get_user_details", "get_order_details")


class _MissingResults(Exception):
    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls


def _read_results(view: RequestView, batch: list[tuple[str, dict[str, Any]]]) -> list[Any]:
    """A `CallBatch` that reads the results from the request. Raise `_MissingResults` for calls not yet made."""
    calls = [view.build_call(tool, arguments) for tool, arguments in batch]
    if missing_calls := [call for call in calls if not view.list_results(call)]:
        raise _MissingResults(missing_calls)
    return [decode_result(view.list_results(call)[0]) for call in calls]


class RetailPlan:
    """Every task starts from email addresses, and finds the customers' pending orders."""

    goal: str
    script: Script
    answer_prefix: str
    required_fields = {"get_user_details": ("orders",), "get_order_details": ("status",)}
    misnamed_field = ("orders", "order_ids")

    def __init__(self, emails: list[str]) -> None:
        self._emails = emails

    def execute_calls(self, call_batch: CallBatch) -> str:
        """Do the task with direct calls, and return the answer."""
        user_ids = call_batch([("find_user_id_by_email", {"email": email}) for email in self._emails])
        users = call_batch([("get_user_details", {"user_id": user_id}) for user_id in user_ids])
        order_ids = [order_id for user in users for order_id in user["orders"]]
        orders = call_batch([("get_order_details", {"order_id": order_id}) for order_id in order_ids])
        writes = self._plan_writes(call_batch, user_ids, [order for order in orders if order["status"] == "pending"])
        call_batch(writes)
        return self.answer_prefix + ", ".join(
            arguments["order_id"] for _, arguments in writes if "order_id" in arguments
        )

    def build_direct_reply(self, view: RequestView) -> Say:
        try:
            return Say(self.execute_calls(partial(_read_results, view)))
        except _MissingResults as missing:
            return Say(calls=missing.calls)

    def build_sample_script(self, unseen_tools: list[str]) -> Script:
        """Sample only the first of `unseen_tools`: the arguments of the next are fields of its result."""
        python = f'await get_user_details(user_id=await find_user_id_by_email(email="{self._emails[0]}"))'
        javascript = f'await get_user_details({{user_id: await find_user_id_by_email({{email: "{self._emails[0]}"}})}})'
        if unseen_tools[0] != "get_user_details":
            python = f'await get_order_details(order_id=({python})["orders"][0])'
            javascript = f"await get_order_details({{order_id: ({javascript}).orders[0]}})"
        if unseen_tools[0] == "get_product_details":
            python = f'await get_product_details(product_id=({python})["items"][0]["product_id"])'
            javascript = f"await get_product_details({{product_id: ({javascript}).items[0].product_id}})"
        return Script(self.script.tools, python, javascript)

    def _plan_writes(
        self, call_batch: CallBatch, user_ids: list[str], pending_orders: list[Record]
    ) -> list[tuple[str, dict[str, Any]]]:
        raise NotImplementedError


class CancellationPlan(RetailPlan):
    answer_prefix = "Cancelled: "

    def __init__(self, emails: list[str]) -> None:
        super().__init__(emails)
        self.goal = (
            f"These customers confirmed that they no longer need their pending orders: {', '.join(emails)}. "
            "Cancel those orders and list them."
        )
        python = f"""\
done = []
for email in {json.dumps(emails)}:
    user = await get_user_details(user_id=await find_user_id_by_email(email=email))
    for order_id in user["orders"]:
        if (await get_order_details(order_id=order_id))["status"] == "pending":
            await cancel_pending_order(order_id=order_id, reason="no longer needed")
            done.append(order_id)
"{self.answer_prefix}" + ", ".join(done)"""
        javascript = f"""\
const done = [];
for (const email of {json.dumps(emails)}) {{
  const user = await get_user_details({{user_id: await find_user_id_by_email({{email}})}});
  for (const order_id of user.orders)
    if ((await get_order_details({{order_id}})).status === "pending") {{
      await cancel_pending_order({{order_id, reason: "no longer needed"}});
      done.push(order_id);
    }}
}}
"{self.answer_prefix}" + done.join(", ")"""
        self.script = Script((*_LOOKUP_TOOLS, "cancel_pending_order"), python, javascript)

    def _plan_writes(self, call_batch, user_ids, pending_orders):
        return [
            ("cancel_pending_order", {"order_id": order["order_id"], "reason": "no longer needed"})
            for order in pending_orders
        ]


class AddressPlan(RetailPlan):
    answer_prefix = "Address changed, and orders redirected: "

    def __init__(self, email: str, address: dict[str, str]) -> None:
        super().__init__([email])
        self._address = address
        self.goal = (
            f"The customer {email} has moved to {', '.join(address.values())}. "
            "Change their default address and that of their pending orders, and list those orders."
        )
        python = f"""\
address = {json.dumps(address)}
user_id = await find_user_id_by_email(email="{email}")
done = []
for order_id in (await get_user_details(user_id=user_id))["orders"]:
    if (await get_order_details(order_id=order_id))["status"] == "pending":
        await modify_pending_order_address(order_id=order_id, **address)
        done.append(order_id)
await modify_user_address(user_id=user_id, **address)
"{self.answer_prefix}" + ", ".join(done)"""
        javascript = f"""\
const address = {json.dumps(address)};
const user_id = await find_user_id_by_email({{email: "{email}"}});
const done = [];
for (const order_id of (await get_user_details({{user_id}})).orders)
  if ((await get_order_details({{order_id}})).status === "pending") {{
    await modify_pending_order_address({{order_id, ...address}});
    done.push(order_id);
  }}
await modify_user_address({{user_id, ...address}});
"{self.answer_prefix}" + done.join(", ")"""
        self.script = Script(
            (*_LOOKUP_TOOLS, "modify_pending_order_address", "modify_user_address"), python, javascript
        )

    def _plan_writes(self, call_batch, user_ids, pending_orders):
        return [
            *(
                ("modify_pending_order_address", {"order_id": order["order_id"], **self._address})
                for order in pending_orders
            ),
            ("modify_user_address", {"user_id": user_ids[0], **self._address}),
        ]


class VariantPlan(RetailPlan):
    answer_prefix = "Orders changed: "
    required_fields = RetailPlan.required_fields | {
        "get_order_details": (
            "status",
            "items",
            "product_id",
            "item_id",
            "price",
            "payment_history",
            "payment_method_id",
        ),
        "get_product_details": ("variants", "available", "price", "item_id"),
    }

    def __init__(self, email: str) -> None:
        super().__init__([email])
        self.goal = (
            f"The customer {email} wants each item of their pending orders replaced by the cheapest available variant "
            "of its product, if that costs less. Refund each order's original payment method, "
            "and list the changed orders."
        )
        python = f"""\
user = await get_user_details(user_id=await find_user_id_by_email(email="{email}"))
done = []
for order_id in user["orders"]:
    order = await get_order_details(order_id=order_id)
    if order["status"] != "pending":
        continue
    old, new = [], []
    for item in order["items"]:
        product = await get_product_details(product_id=item["product_id"])
        cheaper = [v for v in product["variants"].values() if v["available"] and v["price"] < item["price"]]
        if cheaper:
            old.append(item["item_id"])
            new.append(min(cheaper, key=lambda v: v["price"])["item_id"])
    if old:
        method = order["payment_history"][0]["payment_method_id"]
        await modify_pending_order_items(order_id=order_id, item_ids=old, new_item_ids=new, payment_method_id=method)
        done.append(order_id)
"{self.answer_prefix}" + ", ".join(done)"""
        javascript = f"""\
const user = await get_user_details({{user_id: await find_user_id_by_email({{email: "{email}"}})}});
const done = [];
for (const order_id of user.orders) {{
  const order = await get_order_details({{order_id}});
  if (order.status !== "pending") continue;
  const item_ids = [], new_item_ids = [];
  for (const item of order.items) {{
    const product = await get_product_details({{product_id: item.product_id}});
    const cheaper = Object.values(product.variants).filter(v => v.available && v.price < item.price);
    if (cheaper.length) {{
      item_ids.push(item.item_id);
      new_item_ids.push(cheaper.sort((a, b) => a.price - b.price)[0].item_id);
    }}
  }}
  if (item_ids.length) {{
    const {{payment_method_id}} = order.payment_history[0];
    await modify_pending_order_items({{order_id, item_ids, new_item_ids, payment_method_id}});
    done.push(order_id);
  }}
}}
"{self.answer_prefix}" + done.join(", ")"""
        self.script = Script((*_LOOKUP_TOOLS, "get_product_details", "modify_pending_order_items"), python, javascript)

    def _plan_writes(self, call_batch, user_ids, pending_orders):
        product_ids = list(dict.fromkeys(item["product_id"] for order in pending_orders for item in order["items"]))
        results = call_batch([("get_product_details", {"product_id": product_id}) for product_id in product_ids])
        products, writes = dict(zip(product_ids, results, strict=True)), []
        for order in pending_orders:
            replacements = [
                (item["item_id"], variant["item_id"])
                for item in order["items"]
                if (variant := _find_cheaper_variant(products[item["product_id"]], item["price"]))
            ]
            arguments = {
                "order_id": order["order_id"],
                "item_ids": [item_id for item_id, _ in replacements],
                "new_item_ids": [new_item_id for _, new_item_id in replacements],
                "payment_method_id": order["payment_history"][0]["payment_method_id"],
            }
            if replacements:
                writes.append(("modify_pending_order_items", arguments))
        return writes


def _find_cheaper_variant(product: Record, price: float) -> Record | None:
    variants = (
        variant for variant in product["variants"].values() if variant["available"] and variant["price"] < price
    )
    return min(variants, key=lambda variant: variant["price"], default=None)
