"""Runs an import atomically: all of a file's rows are stored, or none."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db import transaction

from agents.models.records import Product, Record
from agents.records.importing.columns import convert_header_to_key
from agents.records.importing.entries import EntryReader
from agents.records.importing.matching import RecordChange, plan_changes
from agents.records.importing.options import MAX_BYTES, ImportOptions
from agents.records.importing.shop_exports import flatten_shop_export
from agents.records.importing.storing import lock_records, store_changes
from agents.records.importing.table import describe_skipped_rows, read_table
from runtime.text.strings import clean_text
from tenants import audit
from tenants.audit import Actor
from tenants.models import Tenant

PREVIEW_ROWS = 20
_NO_PRICE_NOTE = (
    "No column is read as the price, so new products have none and stored prices stay. "
    "If the file has prices, name their column in the column mapping (columns)."
)


@dataclass(frozen=True)
class Upload:
    name: str
    content: bytes

    @classmethod
    def from_file(cls, file: UploadedFile[Any]) -> Upload:
        """Read at most `MAX_BYTES + 1` bytes of `file`, which is enough to detect that it is too large."""
        return cls(clean_text(file.name or ""), file.read(MAX_BYTES + 1))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@dataclass(frozen=True)
class ImportReport:
    dry_run: bool
    created: int
    updated: int
    unchanged: int
    # Each header, with the field or the key of `attributes` or `criteria` that it fills, or "ignore".
    columns: dict[str, str]
    notes: list[str]
    # Up to `PREVIEW_ROWS` rows, with created and updated rows first.
    rows: list[RecordChange]


def import_records(
    actor: Actor, model: type[Record], tenant: Tenant, upload: Upload, options: ImportOptions, *, dry_run: bool
) -> ImportReport:
    table = read_table(model, upload.content, options)
    export_notes = (
        flatten_shop_export(table, set(map(convert_header_to_key, options.columns))) if model is Product else []
    )
    reader = EntryReader(model, table, options)
    entries = reader.read_entries()
    changes = plan_changes(model, tenant.pk, entries)
    if not dry_run:
        with transaction.atomic():
            revision = lock_records(model, tenant.pk)
            changes = plan_changes(model, tenant.pk, entries, previous_changes=changes)
            store_changes(actor, model(tenant=tenant, revision=revision), changes)
            summary = {"kind": model.kind, "file": upload.name, "sha256": upload.sha256, **_count_actions(changes)}
            audit.record_change(actor, "imported", tenant, after=summary)
    columns = {column.header: column.format_target(model) for column in table.columns.values()}
    notes = [*describe_skipped_rows(table), *export_notes, *reader.build_notes()]
    if is_price_column_missing(model, columns):
        notes.append(_NO_PRICE_NOTE)
    if archived_count := sum(change.values["archived"] for change in changes):
        notes.append(
            f"Archived, and so left out of search: {archived_count:,}. An archived column with “no” restores them."
        )
    return ImportReport(
        dry_run=dry_run,
        **_count_actions(changes),
        columns=columns,
        notes=notes,
        rows=sorted(changes, key=lambda change: change.action == "unchanged")[:PREVIEW_ROWS],
    )


def is_price_column_missing(model: type[Record], columns: dict[str, str]) -> bool:
    return model is Product and "price" not in columns.values()


def _count_actions(changes: list[RecordChange]) -> dict[str, int]:
    return {"created": 0, "updated": 0, "unchanged": 0, **Counter(change.action for change in changes)}
