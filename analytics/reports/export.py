"""Exports a report as CSV that is safe to open in a spreadsheet."""

import csv
from decimal import Decimal
from typing import Any, TextIO

from analytics.reports.tables import Report, list_label_names
from runtime.catalogue.pricing import format_usd

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def _format_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. Numbers, including negative ones,
    get none.
    """
    if isinstance(value, Decimal):
        return format_usd(value)
    if isinstance(value, str) and (value.startswith(_FORMULA_PREFIXES) or value[:1].isspace()):
        return f"'{value}"
    return value


def write_csv(report: Report, file: TextIO) -> None:
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    file.write("\ufeff")
    # Quote every field, so that a spreadsheet that also splits at semicolons does not split a name.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow([*list_label_names(report.dimensions), *(figure.name for figure in report.figures)])
    writer.writerows(map(_format_cell, record.values()) for record in report.iter_records())
