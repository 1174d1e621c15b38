"""Flattens Shopify and WooCommerce exports, whose variant rows depend on a parent row, to one row per product."""

import re
from unicodedata import normalize

from agents.models.records import Product
from agents.records.importing.cells import TableRow
from agents.records.importing.columns import Column, convert_header_to_key
from agents.records.importing.errors import RowErrorCollector, build_limit_error, quote_value
from agents.records.importing.options import MAX_CELLS, MAX_EXPANDED_CHARACTERS
from agents.records.importing.table import Table
from common.errors import ApiError

# Headers are in the form that `convert_header_to_key` returns.
_SHOPIFY_HANDLES = ("handle", "url_handle")
_SHOPIFY_OPTION_VALUES = ("option1_value", "option2_value", "option3_value")
# Beside a handle, any one of these identifies a Shopify export.
_SHOPIFY_MARKERS = ("option1_value", "variant_sku", "variant_price", "body_(html)", "url_handle")
# Shopify writes these only in a handle's first row.
_SHOPIFY_PRODUCT_HEADERS = (
    *("title", "body_(html)", "description", "vendor", "product_category", "type", "tags", "status", "gift_card"),
    *("published", "published_on_online_store", "option1_name", "option2_name", "option3_name"),
)
_SHOPIFY_VARIANT_HEADERS = (*_SHOPIFY_OPTION_VALUES, "variant_sku", "sku", "variant_price", "price")
_SHOPIFY_IMAGE_HEADERS = ("image_src", "product_image_url")
# The option value of a product that has no options.
_SHOPIFY_NO_OPTION = "default title"

_WOOCOMMERCE_MARKERS = {"type", "regular_price"}
_WOOCOMMERCE_ATTRIBUTE_VALUE = re.compile(r"attribute_\d+_value\(s\)")
_MAX_CATEGORY_CHARACTERS = Product._meta.get_field("category").max_length or 0


def _fold_text(text: str) -> str:
    """Normalise the letter case, accents and full-width forms of a header, handle or parent key."""
    return normalize("NFKC", text).casefold()


class _ColumnLayout:
    """The index of each of a table's headers and fields."""

    def __init__(self, table: Table) -> None:
        self.headers = {
            convert_header_to_key(_fold_text(column.header)): index for index, column in table.columns.items()
        }
        self.fields = {column.key: index for index, column in table.columns.items() if column.is_field}

    def find_indexes(self, *headers: str) -> list[int]:
        return [self.headers[header] for header in headers if header in self.headers]

    def get_cell(self, row: TableRow, header: str) -> str:
        return row.cells[self.headers[header]] if header in self.headers else ""


def flatten_shop_export(table: Table, mapped_headers: set[str]) -> list[str]:
    """Rewrite `table` in place if it is a shop's export, and return notes on what was done."""
    layout = _ColumnLayout(table)
    is_shopify = layout.find_indexes(*_SHOPIFY_HANDLES) and layout.find_indexes(*_SHOPIFY_MARKERS)
    if not (is_shopify or layout.headers.keys() >= _WOOCOMMERCE_MARKERS):
        return []
    width = max(table.columns) + 1
    if width * len(table.rows) > MAX_CELLS:
        raise build_limit_error("cells, empty ones included", MAX_CELLS)
    for row in table.rows:
        row.cells.extend([""] * (width - len(row.cells)))
    if not is_shopify:
        return _flatten_woocommerce(table, layout)
    notes = _flatten_shopify(table, layout)
    if "type" in layout.headers and "type" not in mapped_headers:
        _use_type_as_category(table, layout)
    return notes


def _inherit_cells(row: TableRow, parent: TableRow, indexes: list[int]) -> None:
    for index in indexes:
        row.cells[index] = row.cells[index] or parent.cells[index]


def _check_expanded_size(table: Table) -> None:
    """Enforce `MAX_EXPANDED_CHARACTERS`. Inherited cells share a string in memory, but each is stored separately."""
    if sum(len(cell) for row in table.rows for cell in row.cells) > MAX_EXPANDED_CHARACTERS:
        raise build_limit_error("characters once each variant has its product's text", MAX_EXPANDED_CHARACTERS)


def _flatten_shopify(table: Table, layout: _ColumnLayout) -> list[str]:
    handle_index, name_index = layout.find_indexes(*_SHOPIFY_HANDLES)[0], layout.fields.get("name")
    variant_indexes = layout.find_indexes(*_SHOPIFY_VARIANT_HEADERS, "title")
    image_indexes = layout.find_indexes(*_SHOPIFY_IMAGE_HEADERS)
    variants = [
        row
        for row in table.rows
        if any(row.cells[index] for index in variant_indexes) or not any(row.cells[index] for index in image_indexes)
    ]
    image_row_count, table.rows = len(table.rows) - len(variants), variants
    if name_index is not None:
        first_rows = {_fold_text(row.cells[handle_index]): row for row in reversed(variants) if row.cells[name_index]}
        inherited_indexes, row_errors = (
            [name_index, *layout.find_indexes(*_SHOPIFY_PRODUCT_HEADERS)],
            RowErrorCollector(),
        )
        for row in variants:
            with row_errors.capture_errors(row.line):
                if row.cells[name_index]:
                    continue
                handle = row.cells[handle_index]
                if not (handle and (first_row := first_rows.get(_fold_text(handle)))):
                    raise ApiError(f"No row of the handle {quote_value(handle)} has a title. Add one to its first row.")
                _inherit_cells(row, first_row, inherited_indexes)
        row_errors.raise_if_any()
        _check_expanded_size(table)
        option_indexes = layout.find_indexes(*_SHOPIFY_OPTION_VALUES)
        for row in variants:
            options = [row.cells[index] for index in option_indexes if row.cells[index].lower() != _SHOPIFY_NO_OPTION]
            _append_options(row, name_index, options)
    notes = ["Read as a Shopify export, with one product for each variant."]
    return [*notes, f"Rows that only add an image are left out: {image_row_count:,}."] if image_row_count else notes


def _append_options(row: TableRow, name_index: int, options: list[str]) -> None:
    if suffix := " / ".join(filter(None, options)):
        row.cells[name_index] = f"{row.cells[name_index]} - {suffix}"


def _use_type_as_category(table: Table, layout: _ColumnLayout) -> None:
    """Default the category to Shopify's Type, the merchant's own category, since Product Category is optional."""
    type_index = layout.headers["type"]
    if (category_index := layout.fields.get("category")) is None:
        table.columns[type_index] = Column(table.columns[type_index].header, "category", is_field=True)
        return
    for row in table.rows:
        row.cells[category_index] = row.cells[category_index] or row.cells[type_index]


def _flatten_woocommerce(table: Table, layout: _ColumnLayout) -> list[str]:
    notes = []
    if (description_index := layout.fields.get("description")) is not None:
        for row in table.rows:
            row.cells[description_index] = _unescape_line_breaks(row.cells[description_index])
    if truncated_lines := _truncate_categories(table, layout):
        limit = f"{_MAX_CATEGORY_CHARACTERS} characters"
        notes.append(f"Categories that do not fit in {limit} are left out, from line {truncated_lines[0]}.")
    # The Parent column holds the parent's SKU or, if it has none, "id:" and its ID.
    parents = {_fold_text(layout.get_cell(row, "sku")): row for row in table.rows}
    parents |= {f"id:{layout.get_cell(row, 'id').removesuffix('.0')}": row for row in table.rows}
    inherited_indexes = [layout.fields[name] for name in ("category", "description") if name in layout.fields]
    option_indexes = layout.find_indexes(*filter(_WOOCOMMERCE_ATTRIBUTE_VALUE.fullmatch, layout.headers))
    name_index = layout.fields.get("name")
    for row in table.rows:
        if (parent_key := layout.get_cell(row, "parent")) and (parent := parents.get(_fold_text(parent_key))):
            _inherit_cells(row, parent, inherited_indexes)
            if name_index is not None and row.cells[name_index] == parent.cells[name_index]:
                _append_options(row, name_index, [row.cells[index] for index in option_indexes])
    _check_expanded_size(table)
    return notes


def _unescape_line_breaks(text: str) -> str:
    r"""WooCommerce writes a line break as `\n`, and a literal `\n` as `\\n`."""
    return re.sub(r"\\(\\?)n", lambda match: r"\n" if match[1] else "\n", text)


def _truncate_categories(table: Table, layout: _ColumnLayout) -> list[int]:
    """Drop the trailing categories that exceed the field's `max_length`, and return the affected line numbers."""
    if (index := layout.fields.get("category")) is None:
        return []
    lines = []
    for row in table.rows:
        categories = row.cells[index]
        if (
            len(categories) > _MAX_CATEGORY_CHARACTERS
            and (end := categories.rfind(", ", 0, _MAX_CATEGORY_CHARACTERS + 2)) > 0
        ):
            row.cells[index] = categories[:end]
            lines.append(row.line)
    return lines
