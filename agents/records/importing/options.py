"""The limits of an import, and the options that resolve ambiguities in a file."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from rest_framework import serializers

from common.api.serializers import StrictSerializer
from common.json_values import parse_json

MAX_BYTES = 20 * 1024 * 1024
MAX_UNZIPPED_BYTES = 100 * 1024 * 1024
MAX_ROWS = 100_000
MAX_COLUMNS = 200
MAX_CELLS = 3_000_000
# The size limit of a shop export after each variant has inherited its product's text.
MAX_EXPANDED_CHARACTERS = 100_000_000
# The number of leading rows that are searched for the header.
HEADER_SEARCH_ROWS = 50

ENCODINGS = (
    *("utf-8", "utf-16", "utf-16-le", "utf-16-be"),
    *(f"windows-{page}" for page in range(1250, 1259)),
    *("iso-8859-15", "mac-roman", "cp850", "cp932", "cp949", "gb18030", "big5"),
)


@dataclass(frozen=True)
class ImportOptions:
    encoding: str = "utf-8"
    sheet: str = ""
    decimal: str = ""
    currency: str = ""
    formulas: str = ""
    doubtful_rows: str = ""
    skip_lines: frozenset[int] = frozenset()
    # Each header with its target: a field, a key of the object field such as `attributes.colour`, or `ignore`.
    columns: Mapping[str, str] = field(default_factory=dict)


class OptionsSerializer(StrictSerializer):
    encoding = serializers.ChoiceField(ENCODINGS, required=False, help_text="Of a CSV file that is not UTF-8.")
    sheet = serializers.CharField(required=False, max_length=100, help_text="Its name, in a workbook with several.")
    decimal = serializers.ChoiceField(["point", "comma"], required=False, help_text="The decimal mark of the prices.")
    currency = serializers.RegexField(
        r"^[A-Za-z]{3}$",
        required=False,
        help_text="Such as EUR, for prices that name none.",
        error_messages={"invalid": "Use an ISO 4217 code such as EUR."},
    )
    formulas = serializers.ChoiceField(["empty"], required=False, help_text="How to read one with no saved value.")
    doubtful_rows = serializers.ChoiceField(
        ["skip", "import"], required=False, help_text="Rows that look like totals, headings or notes."
    )
    skip_lines = serializers.CharField(required=False, max_length=2000, help_text="Lines to leave out, such as 2,14.")
    columns = serializers.CharField(
        required=False,
        max_length=50_000,
        help_text='The column mapping, in JSON: {"Artikel": "name", "Netto": "attributes.net", "Note": "ignore"}.',
    )

    def validate_columns(self, text: str) -> dict[str, str]:
        with suppress(ValueError):
            mapping = parse_json(text)
            if isinstance(mapping, dict) and all(isinstance(target, str) for target in mapping.values()):
                return mapping
        raise serializers.ValidationError('Give a JSON object of headers and targets, such as {"Artikel": "name"}.')

    def validate_skip_lines(self, text: str) -> frozenset[int]:
        if not re.fullmatch(r"[0-9, ]+", text):
            raise serializers.ValidationError("Give line numbers, such as 2,14.")
        return frozenset(map(int, text.replace(",", " ").split()))
