"""The simulator's rule-based replies for the demo."""

import json
import re
from typing import Any

from runtime.simulator import Call, Conversation, Say

_NOTICE = "(Simulated model.)"
_NEW_PRICE_PATTERN = re.compile(r"price\b.*?\bto \$?(\d+(?:\.\d+)?)", re.IGNORECASE)


def build_demo_reply(conversation: Conversation) -> Say | Call:
    prompt = conversation.last_user_text
    if draft := re.search(r"Draft answer:\n(.*?)\n\n[^\n]*$", prompt, re.DOTALL):
        return Say(draft[1])
    goal = prompt.rpartition("Task:\n")[2]
    product_names = re.findall(r"^id \d+ \| ([^|\n]+?)(?: \||$)", conversation.system, re.MULTILINE)
    mentioned_names = [name for name in product_names if name.lower() in goal.lower()]
    if not mentioned_names or "product_search" not in conversation.tools:
        return Say(f"I can only look up, reprice or delete a product that the task names. {_NOTICE}")
    if not conversation.results:
        return Say("", [Call("product_search", {"query": name, "limit": 1}) for name in mentioned_names])
    products = [
        product for result in conversation.results[: len(mentioned_names)] for product in _parse_records(result)
    ]
    return (
        _build_product_reply(goal, products, conversation.results[len(mentioned_names) :])
        if products
        else Say(f"Not found. {_NOTICE}")
    )


def _build_product_reply(goal: str, products: list[dict[str, Any]], later_results: list[str]) -> Say | Call:
    first_product, price_match = products[0], _NEW_PRICE_PATTERN.search(goal)
    if later_results and later_results[-1].startswith("Error"):
        return Say(f"I left the {first_product['name']} as it was: the change did not go through. {_NOTICE}")
    if price_match:
        old_price, new_price = first_product.get("price", 0), float(price_match[1])
        confirmation = f"The {first_product['name']} cost ${old_price:.2f} and now costs ${new_price:.2f}. {_NOTICE}"
        return (
            Say(confirmation)
            if later_results
            else Call("product_update", {"id": first_product["id"], "price": new_price})
        )
    if goal.lower().startswith("delete"):
        confirmation = f"The {first_product['name']} has been deleted. {_NOTICE}"
        return Say(confirmation) if later_results else Call("product_delete", {"id": first_product["id"]})
    if goal.lower().startswith("double-check") and not later_results:
        return Call("product_search", {"query": first_product["name"], "limit": 1})
    facts = (
        f"The {product['name']} costs ${product.get('price', 0):.2f}. {product.get('description', '')}"
        for product in products
    )
    return Say(" ".join([*facts, _NOTICE]))


def _parse_records(result: str) -> list[dict[str, Any]]:
    array_match = re.search(r"^\[.*\]$", result, re.MULTILINE)
    return list(json.loads(array_match[0])) if array_match and not result.startswith("Error") else []
