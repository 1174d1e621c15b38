"""Matches each entry to the stored record that it updates: by SKU, or else by name."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple
from unicodedata import normalize

from django.core.exceptions import ValidationError
from django.db.models import Value

from agents.models.records import Record
from agents.records.importing.columns import EXTRAS_FIELDS, convert_header_to_key
from agents.records.importing.entries import ImportEntry
from agents.records.importing.errors import RowErrorCollector, quote_value
from agents.records.importing.prices import DOLLAR_CURRENCIES
from common.database import split_into_batches
from common.errors import ApiError


class _StoredRecord(NamedTuple):
    id: int
    revision: int
    name: str
    archived: bool
    sku: str


@dataclass(frozen=True, slots=True)
class RecordChange:
    line: int
    model: type[Record]
    # The stored record that the change was computed against; None for a new record.
    stored: _StoredRecord | None
    # The id and every editable field, with the entry's values in them.
    values: dict[str, Any]
    # The old values of the fields that change; None for a new record.
    before: dict[str, Any] | None

    @property
    def action(self) -> str:
        return "created" if self.before is None else "updated" if self.before else "unchanged"


def plan_changes(
    model: type[Record], tenant_id: Any, entries: list[ImportEntry], previous_changes: Iterable[RecordChange] = ()
) -> list[RecordChange]:
    """Return a `RecordChange` for each of `entries`, reusing the one in `previous_changes` if its record has not
    changed since.
    """
    rows = model.objects.filter(tenant=tenant_id)
    keys = rows.values_list("id", "revision", "name", "archived", "sku" if "sku" in model.key_fields else Value(""))
    matcher, row_errors = _RecordMatcher(map(_StoredRecord._make, keys.iterator())), RowErrorCollector()
    changes, unplanned = {change.line: change for change in previous_changes}, []
    for entry in entries:
        with row_errors.capture_errors(entry.line):
            stored = matcher.match_entry(entry)
            if entry.line not in changes or changes[entry.line].stored != stored:
                unplanned.append((entry, stored))
    fields = ("id", *model.get_editable_fields())
    default_values = dict(zip(fields, attrgetter(*fields)(model()), strict=True))
    for batch in split_into_batches(unplanned):
        stored_rows = model.objects.filter(pk__in=[stored.id for _, stored in batch if stored]).values(*fields)
        values_by_id = {values["id"]: values for values in stored_rows}
        for entry, stored in batch:
            # A record that has just been deleted is planned as a new one.
            values = values_by_id.get(stored.id) if stored else None
            with row_errors.capture_errors(entry.line):
                changes[entry.line] = _build_change(model, entry, stored if values else None, values or default_values)
    row_errors.raise_if_any()
    return list(changes.values())


def _normalize_key(text: str) -> str:
    """Normalise `text`, so that letter case, whitespace and Unicode composition do not create duplicate records."""
    return " ".join(normalize("NFC", text).casefold().split())


def _format_record_label(sku: str, name: str) -> str:
    return f"SKU {quote_value(sku)}" if sku else f"name {quote_value(name)}"


class _RecordMatcher:
    def __init__(self, stored_records: Iterable[_StoredRecord]) -> None:
        self._by_sku: dict[str, list[_StoredRecord]] = defaultdict(list)
        self._by_name: dict[str, list[_StoredRecord]] = defaultdict(list)
        self._by_unpadded_sku: dict[tuple[str, str], str] = {}
        self._line_by_target: dict[Any, int] = {}
        for record in stored_records:
            self._by_name[_normalize_key(record.name)].append(record)
            self._by_sku[_normalize_key(record.sku)].append(record)
            if record.sku.isdigit():
                self._by_unpadded_sku[record.sku.lstrip("0"), _normalize_key(record.name)] = record.sku

    def match_entry(self, entry: ImportEntry) -> _StoredRecord | None:
        """Return the record that `entry` updates, or `None` if it is new. Reject an ambiguous or repeated match."""
        sku, name = entry.fields.get("sku", ""), entry.fields.get("name", "")
        if not (sku or name):
            raise ApiError("The row has no name or SKU. Add one.")
        candidates = self._find_candidates(sku, _normalize_key(name))
        candidates = [record for record in candidates if not record.archived] or candidates
        if len(candidates) > 1:
            ids = ", ".join(str(record.id) for record in candidates[:5])
            cause = f"Several stored records have the {_format_record_label(sku, name)} (ids {ids})."
            raise ApiError(f"{cause} Rename or archive all but one.")
        target = candidates[0].id if candidates else (_normalize_key(sku), "" if sku else _normalize_key(name))
        if (first_line := self._line_by_target.setdefault(target, entry.line)) != entry.line:
            cause = f"The {_format_record_label(sku, name)} means the same record as line {first_line}."
            raise ApiError(f"{cause} Remove one, or tell them apart.")
        return candidates[0] if candidates else None

    def _find_candidates(self, sku: str, name: str) -> list[_StoredRecord]:
        if sku and (sku_matches := self._by_sku.get(_normalize_key(sku))):
            return sku_matches
        if padded_sku := sku and self._by_unpadded_sku.get((sku.lstrip("0"), name)):
            mismatch = f"The SKU {quote_value(sku)} is stored as {quote_value(padded_sku)}"
            cause = f"{mismatch}, and spreadsheets drop leading zeros."
            raise ApiError(f"{cause} Format the column as text, and make the two agree.")
        name_matches = self._by_name.get(name, [])
        # A record with the same name but a different SKU is a different product.
        return [record for record in name_matches if not record.sku] or ([] if sku else name_matches)


def _build_change(
    model: type[Record], entry: ImportEntry, stored: _StoredRecord | None, old_values: dict[str, Any]
) -> RecordChange:
    if stored is None and "name" not in entry.fields:
        raise ApiError(f"No product has the SKU {quote_value(entry.fields['sku'])}. A new one needs a name column.")
    values = old_values | entry.fields
    if entry.has_dollar_sign and old_values["currency"] not in DOLLAR_CURRENCIES:
        values["currency"] = "USD"
    if entry.extras:
        name = EXTRAS_FIELDS[model]
        values[name] = _merge_extras(values[name], entry.extras)
        _check_size(model._meta.get_field(name), values[name])
    before = {name: value for name, value in old_values.items() if value != values[name]} if stored else None
    return RecordChange(entry.line, model, stored, values, before)


def _merge_extras(stored: dict[str, Any], extras: dict[str, str]) -> dict[str, Any]:
    """Return `stored` updated with `extras`. A stored key keeps its spelling, and an unchanged number its type."""
    merged, spellings = dict(stored), {convert_header_to_key(key): key for key in stored}
    for key, text in extras.items():
        key = key if key in stored else spellings.get(key, key)
        if not text:
            merged.pop(key, None)
        elif key not in stored or str(stored[key]) != text:
            merged[key] = str(text)
    return merged


def _check_size(field: Any, value: dict[str, Any]) -> None:
    try:
        field.run_validators(value)
    except ValidationError as error:
        raise ApiError(f"{field.name}: {' '.join(error.messages)}") from None
