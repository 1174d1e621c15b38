"""Maps each column to a field: by the caller's mapping, else by the field's name, else by a synonym."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from unicodedata import normalize

from agents.models.records import Product, Record, Segment
from agents.records.importing.errors import quote_value
from agents.records.importing.prices import CURRENCY_PATTERN
from agents.records.importing.synonyms import HEADER_SYNONYMS, REQUIRED_PRICE_WORDS
from common.errors import InvalidField

# The importable models, each with the JSON field that stores its unmapped columns.
EXTRAS_FIELDS: dict[type[Record], str] = {Product: "attributes", Segment: "criteria"}
# The mapping's target for a column that is not imported.
IGNORE_TARGET = "ignore"

# The currency is a word of its own, except directly after "price": "Valeur" does not end in EUR.
_CURRENCY_SUFFIX = re.compile(
    rf"(?:\b(?i:in|en) )?[(\[]?(?:(?<![^\W\d_])|(?<=(?i:price))|(?=\W))({CURRENCY_PATTERN}|(?i:usd|eur|gbp))[)\]]?\Z"
)
_MAX_MATCHED_CHARACTERS = 100


@dataclass(frozen=True)
class Column:
    header: str
    # A field of the record, or else a key in its attributes or criteria. Empty for an ignored column.
    key: str
    is_field: bool
    # The currency symbol or code in the header, as in "Price (EUR)".
    symbol: str = ""

    def format_target(self, model: type[Record]) -> str:
        """Return the column's target in the syntax of a column mapping."""
        if not self.key:
            return IGNORE_TARGET
        return self.key if self.is_field else f"{EXTRAS_FIELDS[model]}.{self.key}"


@lru_cache(1_024)
def convert_header_to_key(header: str) -> str:
    return "_".join(re.sub(r"[_-]", " ", header).lower().split())


def _normalize_header(header: str) -> str:
    return "".join(filter(str.isalnum, normalize("NFKD", header.casefold())))


# Each synonym's field and rank. The lowest rank wins, and a field's own name has rank 0.
_SYNONYMS = {
    _normalize_header(synonym): (field, rank)
    for field, synonyms in HEADER_SYNONYMS.items()
    for rank, synonym in enumerate(synonyms.split(","), 1)
}
_REQUIRED_PRICE_WORDS = {_normalize_header(synonym): words for synonym, words in REQUIRED_PRICE_WORDS.items()}


def _find_ambiguous_headers(headers: list[str]) -> set[str]:
    """Return the headers that are a synonym only in a language that the file does not appear to use."""
    normalized = {header: _normalize_header(header[:_MAX_MATCHED_CHARACTERS]) for header in headers}
    missing = {
        synonym
        for synonym, words in _REQUIRED_PRICE_WORDS.items()
        if not any(header.startswith(words) for header in normalized.values())
    }
    return {header for header in headers if normalized[header] in missing}


def _split_currency(header: str) -> tuple[str, str]:
    match = _CURRENCY_SUFFIX.search(header[:_MAX_MATCHED_CHARACTERS])
    return (header[: match.start()], match[1]) if match else (header, "")


@lru_cache(1_024)
def _match_header(header: str, kind: str) -> tuple[str, int]:
    """Return the field name that `header` suggests, which the model may not have, and the rank of the match."""
    label, symbol = _split_currency(header)
    key = convert_header_to_key(label)
    own_name = {kind: "name", "unit_price": "price"}.get(key) or key.removeprefix(f"{kind}_").rstrip(":*_")
    name, rank = _SYNONYMS.get(_normalize_header(label), (own_name, int(bool(symbol) and own_name != key)))
    return (name, rank) if name == "price" or not symbol else ("", 0)


class ColumnResolver:
    def __init__(self, model: type[Record], mapping: Mapping[str, str]) -> None:
        self._model = model
        self._fields = model.get_editable_fields()
        self._mapping = {
            convert_header_to_key(header): self._parse_target(header, target) for header, target in mapping.items()
        }

    def _parse_target(self, header: str, target: str) -> Column:
        if target == IGNORE_TARGET:
            return Column(header, "", is_field=False)
        if target in self._fields:
            return Column(header, target, is_field=True)
        object_field, _, key = target.partition(".")
        if object_field == EXTRAS_FIELDS[self._model] and key.strip():
            return Column(header, key.strip(), is_field=False)
        targets = f"{', '.join(self._fields)}, {EXTRAS_FIELDS[self._model]}.KEY or {IGNORE_TARGET}"
        raise InvalidField(
            "columns", f"{quote_value(target)} is not a target for {quote_value(header)}. Use {targets}."
        )

    def resolve(self, headers: list[str]) -> dict[int, Column]:
        """Return a `Column` for the index of each non-empty header. Equal ranks share a field, which the caller
        rejects.
        """
        ambiguous = _find_ambiguous_headers(headers)
        candidates = {
            index: self._match_column(header, header in ambiguous) for index, header in enumerate(headers) if header
        }
        best_ranks: dict[str, int] = {}
        for column, rank in candidates.values():
            if column.is_field:
                best_ranks[column.key] = min(rank, best_ranks.get(column.key, rank))
        columns = {}
        for index, (column, rank) in candidates.items():
            if column.is_field and rank > best_ranks[column.key]:
                columns[index] = _build_extra_column(column.header)
            elif column.is_field and column.key == "price":
                columns[index] = replace(column, symbol=_split_currency(column.header)[1])
            else:
                columns[index] = column
        return columns

    def _match_column(self, header: str, is_ambiguous: bool) -> tuple[Column, int]:
        if mapped := self._mapping.get(convert_header_to_key(header)):
            return replace(mapped, header=header), -1
        if is_ambiguous:
            return _build_extra_column(header), 0
        name, rank = _match_header(header[:_MAX_MATCHED_CHARACTERS], self._model.kind)
        return Column(header, name, is_field=True) if name in self._fields else _build_extra_column(header), rank

    def find_missing_headers(self, headers: list[str]) -> list[str]:
        """Return the mapping's headers that are not in `headers`."""
        keys = set(map(convert_header_to_key, headers))
        return [column.header for key, column in self._mapping.items() if key not in keys]


def _build_extra_column(header: str) -> Column:
    # A header of only dashes has an empty key, which would mean an ignored column.
    return Column(header, convert_header_to_key(header) or header, is_field=False)
