"""Stateful customer service tools over tau-bench's retail records."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter

Record = dict[str, Any]

UserId = Annotated[str, Field(description="The customer's id, such as 'jane_roe_1234'.")]
OrderId = Annotated[str, Field(description="The order's id with its leading '#', such as '#W1234567'.")]
ItemIds = Annotated[list[str], Field(description="Ids of items in the order. Repeat an id for each unit.")]
NewItemIds = Annotated[list[str], Field(description="For each of item_ids, another variant of the same product.")]
PaymentMethodId = Annotated[str, Field(description="The customer's payment method, such as 'paypal_1234567'.")]
StreetLine = Annotated[str, Field(description="One line of the street address, such as '12 Elm Street' or 'Suite 3'.")]


@dataclass(frozen=True)
class RetailRecords:
    """Each table maps an id to its record."""

    users: dict[str, Record]
    orders: dict[str, Record]
    products: dict[str, Record]

    @classmethod
    def load(cls, directory: Path) -> Self:
        paths = (directory / f"retail-{table}.json" for table in ("users", "orders", "products"))
        return cls(*(json.loads(path.read_bytes()) for path in paths))


class RetailError(Exception):
    """A call that the store rejects. The model reads the message."""


_TOOLS: dict[str, Callable[..., Any]] = {}
WRITE_TOOLS: list[str] = []


def _register_read[Method: Callable[..., Any]](method: Method) -> Method:
    _TOOLS[method.__name__] = method
    return method


def _register_write[Method: Callable[..., Any]](method: Method) -> Method:
    WRITE_TOOLS.append(method.__name__)
    return _register_read(method)


class RetailStore:
    """A tool's docstring is its description. Writes change copies, so `records` can be shared between runs."""

    def __init__(self, records: RetailRecords) -> None:
        self._records = records
        self._changed_records: dict[str, Record] = {}

    def call_tool(self, conversation_index: int, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = _TOOLS[name](self, **arguments)
        except RetailError as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result)

    def get_changed_records(self) -> dict[str, Record]:
        return self._changed_records

    @_register_read
    def find_user_id_by_email(self, email: str) -> str:
        """Find the customer who has this email address. The result is the customer's id as plain text."""
        return self._find_user_id(lambda user: user["email"] == email)

    @_register_read
    def find_user_id_by_name_zip(self, first_name: str, last_name: str, zip: str) -> str:
        """Find a customer by name and zip code, when no email address is known. The result is the customer's id."""
        name = {"first_name": first_name, "last_name": last_name}
        return self._find_user_id(lambda user: user["name"] == name and user["address"]["zip"] == zip)

    @_register_read
    def get_user_details(self, user_id: UserId) -> Record:
        """Get a customer's profile, with their payment methods and the orders that they have placed."""
        return self._get_record(self._records.users, user_id)

    @_register_read
    def get_order_details(self, order_id: OrderId) -> Record:
        """Get an order: its state, delivery address, contents, shipments and payments."""
        return self._get_record(self._records.orders, order_id)

    @_register_read
    def get_product_details(self, product_id: str) -> Record:
        """Get a product with the options, cost and stock of each variant. A product's id is not an item's id."""
        return self._get_record(self._records.products, product_id)

    @_register_read
    def list_all_product_types(self) -> Record:
        """List the name and id of every product in the catalogue."""
        return {product["name"]: product_id for product_id, product in self._records.products.items()}

    @_register_write
    def cancel_pending_order(
        self, order_id: OrderId, reason: Literal["no longer needed", "ordered by mistake"]
    ) -> Record:
        """Cancel a pending order, and refund each payment to the method that it came from."""
        order = self._get_order_with_status(order_id, "pending")
        refunds = [payment | {"transaction_type": "refund"} for payment in order["payment_history"]]
        history = order["payment_history"] + refunds
        return self._save_record(order_id, order, status="cancelled", cancel_reason=reason, payment_history=history)

    @_register_write
    def modify_pending_order_address(
        self,
        order_id: OrderId,
        address1: StreetLine,
        address2: StreetLine,
        city: str,
        state: str,
        country: str,
        zip: str,
    ) -> Record:
        """Change the delivery address of a pending order. The customer's own address stays as it is."""
        address = dict(address1=address1, address2=address2, city=city, country=country, state=state, zip=zip)  # noqa: C408
        return self._save_record(order_id, self._get_order_with_status(order_id, "pending"), address=address)

    @_register_write
    def modify_user_address(
        self, user_id: UserId, address1: StreetLine, address2: StreetLine, city: str, state: str, country: str, zip: str
    ) -> Record:
        """Change a customer's default address. Orders that were already placed keep their address."""
        address = dict(address1=address1, address2=address2, city=city, country=country, state=state, zip=zip)  # noqa: C408
        return self._save_record(user_id, self.get_user_details(user_id), address=address)

    @_register_write
    def modify_pending_order_items(
        self, order_id: OrderId, item_ids: ItemIds, new_item_ids: NewItemIds, payment_method_id: PaymentMethodId
    ) -> Record:
        """Replace items of a pending order with other variants, and charge or refund the difference in cost.

        This works once for each order, so pass every item in one call.
        """
        order = self._get_order_with_status(order_id, "pending")
        items, difference = deepcopy(order["items"]), 0.0
        for item_id, new_item_id in zip(item_ids, new_item_ids, strict=True):
            item = _find_item(items, item_id)
            variant = self.get_product_details(item["product_id"])["variants"].get(new_item_id)
            if not (variant and variant["available"]):
                raise RetailError(f"item {new_item_id} is not an available variant of product {item['product_id']}")
            difference += variant["price"] - item["price"]
            item.update(item_id=new_item_id, price=variant["price"], options=variant["options"])
        transaction = {
            "transaction_type": "payment" if difference > 0 else "refund",
            "amount": round(abs(difference), 2),
            "payment_method_id": payment_method_id,
        }
        history = [*order["payment_history"], transaction]
        return self._save_record(
            order_id, order, status="pending (item modified)", items=items, payment_history=history
        )

    @_register_write
    def return_delivered_order_items(
        self, order_id: OrderId, item_ids: ItemIds, payment_method_id: PaymentMethodId
    ) -> Record:
        """Request the return of items of a delivered order. The refund follows when they arrive."""
        order = self._get_order_with_status(order_id, "delivered")
        items = [_find_item(order["items"], item_id)["item_id"] for item_id in item_ids]
        return self._save_record(
            order_id, order, status="return requested", return_items=items, return_payment_method_id=payment_method_id
        )

    def _find_user_id(self, matches: Callable[[Record], bool]) -> str:
        for user_id in self._records.users:
            if matches(self.get_user_details(user_id)):
                return user_id
        raise RetailError("user not found")

    def _get_record(self, table: dict[str, Record], record_id: str) -> Record:
        if record_id not in table:
            raise RetailError(f"{record_id} not found")
        return self._changed_records.get(record_id, table[record_id])

    def _get_order_with_status(self, order_id: str, expected_status: str) -> Record:
        order = self.get_order_details(order_id)
        if order["status"] != expected_status:
            raise RetailError(f"order {order_id} is {order['status']}, not {expected_status}")
        return order

    def _save_record(self, record_id: str, record: Record, **changes: Any) -> Record:
        self._changed_records[record_id] = record | changes
        return self._changed_records[record_id]


def _find_item(items: list[Record], item_id: str) -> Record:
    for item in items:
        if item["item_id"] == item_id:
            return item
    raise RetailError(f"item {item_id} is not in the order")


def build_tool_definitions() -> list[dict[str, Any]]:
    """Return each tool's name, description and parameters. None declares a result type."""
    definitions = []
    for name, method in _TOOLS.items():
        _, *parameters = inspect.signature(method).parameters.values()
        properties = {parameter.name: TypeAdapter(parameter.annotation).json_schema() for parameter in parameters}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        definitions.append({"name": name, "description": " ".join(method.__doc__.split()), "parameters": schema})
    return definitions
