"""Reads the rows of an xlsx workbook, with each cell as text."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from functools import lru_cache
from itertools import repeat
from typing import Any
from xml.etree import ElementTree

lazy from openpyxl import load_workbook

from agents.records.importing.cells import DateCell, NumberCell, TableRow
from agents.records.importing.errors import build_limit_error, build_line_error, quote_value
from agents.records.importing.options import HEADER_SEARCH_ROWS, MAX_CELLS, MAX_ROWS, MAX_UNZIPPED_BYTES, ImportOptions
from agents.records.importing.prices import extract_currency_symbol
from common.errors import ApiError
from runtime.text.strings import clean_text

# openpyxl's streaming reader reports neither formulas nor merged cells, so they are matched in the XML.
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_ROW_END = re.compile(rb"</(?:\w+:)?row>")
_VALUE = re.compile(rb"[^>]</(?:\w+:)?[vt]>")
_RELATIONSHIP_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"


def read_workbook_rows(content: bytes, options: ImportOptions) -> Iterator[TableRow]:
    try:
        yield from _parse_rows(content, options)
    except ApiError:
        raise
    except Exception as error:  # A damaged workbook makes openpyxl raise nearly anything.
        raise ApiError("This is not an xlsx workbook, or it is damaged. Save it again as .xlsx or CSV.") from error


def _open_workbook(content: bytes, *, data_only: bool) -> Any:
    book = load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        # Some programs declare smaller dimensions than the sheet has, which would truncate it.
        sheet.reset_dimensions()
    return book


def _parse_rows(content: bytes, options: ImportOptions) -> Iterator[TableRow]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNZIPPED_BYTES:
            raise build_limit_error("bytes when unzipped", MAX_UNZIPPED_BYTES)
        # A program that cannot calculate saves 0 for each formula, and asks the spreadsheet to do it.
        uncalculated = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")) is not None
        sheet = _choose_sheet(_open_workbook(content, data_only=True), options.sheet)
        xml = _read_sheet_xml(archive, sheet.title)
    if sum(1 for row in _ROW_END.split(xml) if _VALUE.search(row)) > MAX_ROWS + HEADER_SEARCH_ROWS:
        raise build_limit_error("rows", MAX_ROWS)
    formulas = _open_workbook(content, data_only=False)[sheet.title].values if _FORMULA.search(xml) else repeat(())
    merged = _MergedCells(xml)
    for (line, cells), formula_row in zip(_enumerate_rows(sheet), formulas, strict=False):
        texts = [_format_cell(cell) for cell in cells]
        for column, (cell, formula) in enumerate(zip(cells, formula_row, strict=False)):
            unsaved = cell.data_type == "n" and (cell.value is None or (uncalculated and cell.value == 0))
            if unsaved and formula != cell.value and line not in options.skip_lines:
                texts[column] = _handle_uncalculated_formula(line, cell, formula, options)
        if any(texts):
            merged.fill_row(line, cells, texts)
            while not texts[-1]:
                texts.pop()
            yield TableRow(line, texts)


def _read_sheet_xml(archive: zipfile.ZipFile, title: str) -> bytes:
    """Return the XML of the sheet named `title`. openpyxl has already checked these two index files with defusedxml."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    relationship_id = next(sheet.get(_RELATIONSHIP_ID) for sheet in sheets if sheet.get("name") == title)
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(entry.attrib["Target"] for entry in relationships if entry.get("Id") == relationship_id)
    return archive.read(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/"))


def _enumerate_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    cell_count = 0
    for line, cells in enumerate(sheet.rows, 1):
        # Empty cells count, because a single distant cell implies millions of them.
        if (cell_count := cell_count + max(len(cells), 1)) > MAX_CELLS:
            raise build_limit_error("cells, empty ones included", MAX_CELLS)
        yield line, cells


def _choose_sheet(book: Any, name: str) -> Any:
    if name:
        candidates = [sheet for sheet in book.worksheets if sheet.title.strip().casefold() == name.casefold()]
    else:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        candidates = [sheet for sheet in visible if _has_values(sheet)] or visible[:1]
    if len(candidates) == 1:
        return candidates[0]
    names = ", ".join(quote_value(sheet.title) for sheet in (candidates or book.worksheets)[:20])
    cause = f"No sheet is named {quote_value(name)}" if name else "The workbook has several sheets"
    raise ApiError(f"{cause}. Set sheet to one of {names}.")


def _has_values(sheet: Any) -> bool:
    return any(cell.value is not None for _, cells in _enumerate_rows(sheet) for cell in cells)


def _handle_uncalculated_formula(line: int, cell: Any, formula: Any, options: ImportOptions) -> str:
    if options.formulas == "empty":
        return ""
    cause = f"The formula {quote_value(getattr(formula, 'text', formula))} in {cell.coordinate} has no saved value."
    raise build_line_error(line, f"{cause} Open the file in a spreadsheet and save it, or set formulas to empty.")


class _MergedCells:
    """Copies the value of a vertically merged cell to each row that it spans."""

    def __init__(self, xml: bytes) -> None:
        self._last_lines = {
            (column + top).decode(): int(end) for column, top, end in _MERGED.findall(xml) if top != end
        }
        self._active_ranges: dict[int, tuple[int, str]] = {}

    def fill_row(self, line: int, cells: Any, texts: list[str]) -> None:
        if not self._last_lines:
            return
        self._active_ranges = {
            column: merged_range for column, merged_range in self._active_ranges.items() if merged_range[0] >= line
        }
        for column, cell in enumerate(cells):
            if texts[column] and (end := self._last_lines.get(cell.coordinate)):
                self._active_ranges[column] = (end, texts[column])
        for column, (_, text) in self._active_ranges.items():
            texts.extend([""] * (column + 1 - len(texts)))
            texts[column] = text


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _format_number(value, cell.number_format)
        case datetime() if value.time() == time():
            return DateCell(value.date().isoformat())
        case date() | time():
            return DateCell(value.isoformat())
    # Excel escapes the first half of a Windows line break.
    return clean_text(str(value)).replace("_x000D_", "").strip()


def _format_number(value: float, number_format: str) -> str:
    """Format `value` to the 15 significant digits that a spreadsheet stores."""
    if number_format.endswith("0%"):
        return f"{value * 100:.15g}%"
    if (pattern := _extract_padding_pattern(number_format)) and value >= 0 and value == int(value) and value < 1e15:
        digits = list(str(int(value)).zfill(pattern.count("0")))
        characters = [digits.pop() if character == "0" else character for character in reversed(pattern)]
        return "".join([*digits, *reversed(characters)])
    number = NumberCell(f"{value:.15g}")
    number.symbol = extract_currency_symbol(number_format)
    return number


@lru_cache(256)
def _extract_padding_pattern(number_format: str) -> str:
    """Return the zero-padding pattern of `number_format`, such as 00000 or 000-000, or an empty string."""
    pattern = re.sub(r'[\\"]', "", number_format.partition(";")[0])
    return pattern if re.fullmatch(r"[A-Za-z-]*00[0 -]*", pattern) else ""
