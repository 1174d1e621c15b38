from typing import NamedTuple


class NumberCell(str):
    """A numeric workbook cell. Its decimal mark is always a point, whatever its display format."""

    # The currency symbol or code in its number format.
    symbol = ""


class DateCell(str):
    """A date or time workbook cell, in ISO 8601."""


class TableRow(NamedTuple):
    line: int
    cells: list[str]
