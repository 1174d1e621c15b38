"""Extracts the table from a file: its header, its column mapping and its data rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

from agents.models.records import Record
from agents.records.importing.cells import TableRow
from agents.records.importing.columns import Column, ColumnResolver
from agents.records.importing.errors import RowErrorCollector, build_limit_error, build_line_error, quote_value
from agents.records.importing.options import (
    HEADER_SEARCH_ROWS,
    MAX_BYTES,
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_ROWS,
    ImportOptions,
)
from agents.records.importing.text_file import read_csv_rows
from agents.records.importing.workbook import read_workbook_rows
from common.errors import ApiError

_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?( ?\(.*\))?:?|(sum|summe|gesamt|totaal|totale|average):?", re.I)
_WORD_CHARACTER = re.compile(r"[^\W_]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!)")


@dataclass
class Table:
    columns: dict[int, Column]
    rows: list[TableRow] = field(default_factory=list)
    skipped_rows: list[TableRow] = field(default_factory=list)


def _count_known_columns(model: type[Record], resolver: ColumnResolver, cells: list[str]) -> int:
    """Return the number of fields that `cells` map to as a header, or 0 if none is a key field."""
    columns = resolver.resolve([cell[:200] for cell in cells[: MAX_COLUMNS + 1]])
    fields = {column.key for column in columns.values() if column.is_field}
    return len(fields) if fields.intersection(model.key_fields) else 0


def _find_header(
    model: type[Record], resolver: ColumnResolver, content: bytes, options: ImportOptions
) -> tuple[TableRow, list[TableRow], Iterator[TableRow]]:
    """Return the most likely header, the leading rows that were searched for it, and the remaining rows."""
    count_known_columns = partial(_count_known_columns, model, resolver)
    rows = (row for row in _read_file_rows(content, options, count_known_columns) if row.line not in options.skip_lines)
    leading_rows = list(islice(rows, HEADER_SEARCH_ROWS))
    if not leading_rows:
        raise ApiError("The file is empty.")
    return (
        max(leading_rows, key=lambda row: (count_known_columns(row.cells), sum(map(bool, row.cells)))),
        leading_rows,
        rows,
    )


def read_columns(model: type[Record], content: bytes, options: ImportOptions) -> list[Column]:
    """Return the columns of the most likely header, even if `read_table` would reject them."""
    resolver = ColumnResolver(model, options.columns)
    header, _, _ = _find_header(model, resolver, content, options)
    return list(resolver.resolve(header.cells[:MAX_COLUMNS]).values())


def read_table(model: type[Record], content: bytes, options: ImportOptions) -> Table:
    resolver = ColumnResolver(model, options.columns)
    header, leading_rows, rows = _find_header(model, resolver, content, options)
    if missing := resolver.find_missing_headers(header.cells):
        raise build_line_error(
            header.line, f"No column is headed {quote_value(missing[0])} in {_format_row(header)}. Correct columns."
        )
    if not _count_known_columns(model, resolver, header.cells):
        expected = " or ".join(map(quote_value, reversed(model.key_fields)))
        hint = "Add or rename the header, or set the column mapping (columns)."
        raise build_line_error(header.line, f"No column is headed {expected} in {_format_row(header)}. {hint}")
    header_index = leading_rows.index(header)
    table = Table(_resolve_columns(resolver, header), skipped_rows=leading_rows[:header_index])
    _add_rows(table, header, list(_enforce_size_limits(chain(leading_rows[header_index + 1 :], rows))), options)
    if not table.rows:
        raise build_line_error(header.line, "The header has no rows below it.")
    return table


def _read_file_rows(
    content: bytes, options: ImportOptions, count_known_columns: Callable[[list[str]], int]
) -> Iterator[TableRow]:
    if len(content) > MAX_BYTES:
        raise build_limit_error("bytes", MAX_BYTES)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ApiError("This is an old .xls workbook, or one with a password. Save it as .xlsx, with no password.")
    if content.startswith(b"PK\x03\x04"):
        return read_workbook_rows(content, options)
    return read_csv_rows(content, options.encoding, count_known_columns)


def _enforce_size_limits(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    cell_count = 0
    for row_count, row in enumerate(rows, 1):
        if row_count > MAX_ROWS:
            raise build_limit_error("rows", MAX_ROWS)
        if (cell_count := cell_count + len(row.cells)) > MAX_CELLS:
            raise build_limit_error("cells, empty ones included", MAX_CELLS)
        yield row


def _resolve_columns(resolver: ColumnResolver, header: TableRow) -> dict[int, Column]:
    if any(header.cells[MAX_COLUMNS:]):
        raise build_limit_error("columns", MAX_COLUMNS)
    columns = resolver.resolve(header.cells)
    columns_by_target: dict[tuple[str, bool], Column] = {}
    for column in columns.values():
        if (
            column.key
            and (first_column := columns_by_target.setdefault((column.key, column.is_field), column)) is not column
        ):
            headers = f"{quote_value(first_column.header)} and {quote_value(column.header)}"
            hint = "Rename or remove one, or set the column mapping (columns)."
            raise build_line_error(header.line, f"The columns {headers} are both read as {column.key}. {hint}")
    return columns


def _add_rows(table: Table, header: TableRow, rows: list[TableRow], options: ImportOptions) -> None:
    row_errors, previous = RowErrorCollector(), header
    # Some programs end every row but the header with a delimiter.
    width = max(len(header.cells), min((len(row.cells) for row in rows), default=0))
    for row in rows:
        with row_errors.capture_errors(row.line):
            non_data_kind = "" if options.doubtful_rows == "import" else _classify_non_data_row(row, previous, header)
            if not non_data_kind:
                _check_cells(row, table.columns, width)
                table.rows.append(row)
            elif options.doubtful_rows == "skip":
                table.skipped_rows.append(row)
            else:
                raise ApiError(
                    f"{_format_row(row)} looks like {non_data_kind}. Remove it, or set doubtful_rows to skip or import."
                )
        previous = row
    row_errors.raise_if_any()


def _classify_non_data_row(row: TableRow, previous: TableRow, header: TableRow) -> str:
    """Return a description of `row` if it looks like something other than data, else an empty string."""
    non_empty_cells = [cell for cell in row.cells if cell]
    heading_count = len(header.cells) - header.cells.count("")
    if _TOTAL.fullmatch(non_empty_cells[0]):
        return "a totals row"
    if all(cell.lower() == heading.lower() for cell, heading in zip(row.cells, header.cells, strict=False)):
        return "a second header"
    if not any(map(_WORD_CHARACTER.search, non_empty_cells)):
        return "a dividing line"
    if len(non_empty_cells) == 1 and (heading_count > 2 or (heading_count == 2 and row.line > previous.line + 1)):
        return "a heading or a note"
    return ""


def _check_cells(row: TableRow, columns: dict[int, Column], width: int) -> None:
    quoting_hint = "put quotes around a value that holds the delimiter"
    for index, cell in enumerate(row.cells):
        if cell and index not in columns:
            raise ApiError(
                f"{quote_value(cell)} is in column {index + 1}, which has no header. Add one, or {quoting_hint}."
            )
        if _SPREADSHEET_ERROR.fullmatch(cell) and columns[index].key:
            raise ApiError(
                f"{quote_value(cell)} under {quote_value(columns[index].header)} is a formula's error. Correct it."
            )
    if len(row.cells) > width:
        raise ApiError(f"{_format_row(row)} has more cells than the header. Remove them, or {quoting_hint}.")


def _format_row(row: TableRow) -> str:
    return quote_value(" | ".join(filter(None, row.cells)))


def describe_skipped_rows(table: Table) -> Iterator[str]:
    for row in table.skipped_rows[:10]:
        yield f"Line {row.line} is left out: {_format_row(row)}."
    if unlisted_rows := table.skipped_rows[10:]:
        yield f"{len(unlisted_rows):,} more lines are left out."
