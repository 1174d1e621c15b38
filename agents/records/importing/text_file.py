"""Reads the rows of a CSV file."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from agents.records.importing.cells import TableRow
from agents.records.importing.errors import build_line_error, quote_value
from agents.records.importing.options import HEADER_SEARCH_ROWS
from common.errors import ApiError

_DELIMITERS = ",;\t|"
_ENCODING_HINT = (
    "Save the file as “CSV UTF-8”, or set encoding: windows-1252 for Excel's plain CSV, utf-16 for Unicode Text."
)


def read_csv_rows(content: bytes, encoding: str, count_known_columns: Callable[[list[str]], int]) -> Iterator[TableRow]:
    """Parse `content` with the delimiter that gives the best header.

    `csv.Sniffer` is not used because title rows and decimal commas mislead it.
    """
    text = _decode_content(content, encoding)

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        best = (0, 0)
        with suppress(ApiError):
            for row in islice(_parse_rows(text, delimiter, strict=False), HEADER_SEARCH_ROWS):
                best = max(best, (count_known_columns(row.cells), len(row.cells)))
        return best

    return _parse_rows(text, max(_DELIMITERS, key=score_delimiter), strict=True)


def _decode_content(content: bytes, encoding: str) -> str:
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        excerpt = content[max(error.start - 20, 0) : error.end + 20].decode(encoding, "replace").replace("\x00", "")
        raise build_line_error(
            line, f"The text near {quote_value(' '.join(excerpt.split()))} is not {encoding}. {_ENCODING_HINT}"
        ) from None
    if "\x00" in text:
        raise build_line_error(
            text.count("\n", 0, text.index("\x00")) + 1,
            f"This is not {encoding} text: it holds a NUL. {_ENCODING_HINT}",
        )
    return text


def _parse_rows(text: str, delimiter: str, *, strict: bool) -> Iterator[TableRow]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'Close each quoted cell, and write a quote inside one as "".'
        raise build_line_error(line, f"This is not valid CSV ({error}). {hint}") from None
