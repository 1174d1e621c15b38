"""Converts a table's rows to field values, with the API's validation."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rest_framework.exceptions import ValidationError

from agents.models.records import Record
from agents.records.importing.cells import DateCell, TableRow
from agents.records.importing.columns import EXTRAS_FIELDS
from agents.records.importing.errors import RowErrorCollector, quote_value
from agents.records.importing.options import ImportOptions
from agents.records.importing.prices import detect_decimal_mark, parse_price, resolve_currency
from agents.records.importing.table import Table
from agents.records.serializers import SERIALIZERS
from common.errors import ApiError
from common.json_values import parse_json

_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?e\+\d+", re.I)
# The escapes that exports use to preserve leading zeros in a spreadsheet: ="007" and '007.
_ESCAPED_SKU = re.compile(r"=\"([^\"]*)\"|'(\d+)")
# An empty cell leaves these fields unchanged. For any other field it clears the stored value.
_FIELDS_UNCHANGED_IF_EMPTY = ("sku", "currency", "archived")
_VALIDATION_CACHE_SIZE = 10_000


@dataclass(frozen=True, slots=True)
class ImportEntry:
    line: int
    fields: dict[str, Any]
    # The columns that map to no field, including empty cells.
    extras: dict[str, str]
    # The price has a bare $, which is compatible with any dollar currency of the stored product.
    has_dollar_sign: bool


class EntryReader:
    def __init__(self, model: type[Record], table: Table, options: ImportOptions) -> None:
        self._table = table
        self._object_field = EXTRAS_FIELDS[model]
        self._fields = SERIALIZERS[model]().fields
        # Cached, because categories, prices and currencies repeat across rows.
        self._validate_cached = lru_cache(_VALIDATION_CACHE_SIZE)(self._validate_field)
        self._currency = options.currency.upper()
        self._decimal_mark, self._header_symbol = options.decimal, ""
        for column_index, column in table.columns.items():
            if column.is_field and column.key == "price":
                self._header_symbol = column.symbol
                self._decimal_mark = self._decimal_mark or detect_decimal_mark(
                    _get_cell(row, column_index) for row in table.rows
                )

    def build_notes(self) -> list[str]:
        return [f"Prices are read with a decimal {self._decimal_mark}."] if self._decimal_mark else []

    def read_entries(self) -> list[ImportEntry]:
        row_errors, entries = RowErrorCollector(), []
        for row in self._table.rows:
            with row_errors.capture_errors(row.line):
                entries.append(self._read_entry(row))
        row_errors.raise_if_any()
        return entries

    def _read_entry(self, row: TableRow) -> ImportEntry:
        cells: dict[str, str] = {}
        extras: dict[str, str] = {}
        for column_index, column in self._table.columns.items():
            if column.key:
                (cells if column.is_field else extras)[column.key] = _get_cell(row, column_index)
        if "sku" in cells:
            cells["sku"] = _parse_sku(cells["sku"])
        data: dict[str, Any] = {
            name: str(text) for name, text in cells.items() if text or name not in _FIELDS_UNCHANGED_IF_EMPTY
        }
        currency = self._read_money(cells, data)
        if "archived" in data:
            data["archived"] = _parse_archived_flag(data["archived"])
        fields, error_messages = {}, []
        for name, value in data.items():
            try:
                fields[name] = self._validate_cached(name, value)
            except ValidationError as error:
                error_messages.append(
                    f"{name} {quote_value(cells.get(name) or value)}: {' '.join(map(str, error.detail))}"
                )
        if error_messages:
            raise ApiError(" ".join(error_messages))
        return ImportEntry(row.line, fields, extras, currency == "$")

    def _validate_field(self, name: str, value: Any) -> Any:
        return self._fields[name].run_validation(_parse_json_cell(name, value) if name == self._object_field else value)

    def _read_money(self, cells: dict[str, str], data: dict[str, Any]) -> str:
        symbols, default = [data.pop("currency", "")], ""
        if cells.get("price"):
            data["price"], symbol = parse_price(cells["price"], self._decimal_mark)
            symbols, default = [*symbols, symbol, self._header_symbol], self._currency
        elif "price" in cells:
            data["price"] = None
        if (currency := resolve_currency(symbols, default)) not in ("", "$"):
            data["currency"] = currency
        return currency


def _get_cell(row: TableRow, column_index: int) -> str:
    return row.cells[column_index] if column_index < len(row.cells) else ""


def _parse_sku(sku: str) -> str:
    if isinstance(sku, DateCell) or _SCIENTIFIC_NOTATION.fullmatch(sku):
        cause = f"A spreadsheet has turned the SKU into {quote_value(sku)}."
        raise ApiError(f"{cause} Format the column as text, and enter the SKU again.")
    return escaped[1] or escaped[2] or "" if (escaped := _ESCAPED_SKU.fullmatch(sku)) else sku


def _parse_archived_flag(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise ApiError(f"archived {quote_value(text)}: Write yes or no.")
    return text.lower() in ("true", "yes", "1")


def _parse_json_cell(name: str, text: str) -> Any:
    try:
        return parse_json(text or "{}")
    except ValueError as error:
        raise ApiError(f"{name} {quote_value(text)}: Write a JSON object ({error}), or rename the column.") from None
