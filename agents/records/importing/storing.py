"""Writes an import's changes. This blocks other writers (on SQLite, all of them), so it is kept short."""

from collections.abc import Sequence
from typing import Any

from django.db import connection, models, transaction

from agents.models.records import Record, RecordClock
from agents.records.importing.matching import RecordChange
from common.database import split_into_batches
from runtime.text.strings import dump_compact_json
from tenants import audit
from tenants.audit import Actor


def lock_records(model: type[Record], tenant_id: Any) -> int:
    """Lock the tenant's records and their `RecordClock`, and return the revision to write.

    Rows are locked before the clock, in the same order as an edit, to avoid a deadlock.
    """
    rows = model.objects.filter(tenant=tenant_id).order_by("id").values_list("id")
    while True:
        with transaction.atomic():
            list(rows.select_for_update(no_key=True))
            revision = RecordClock.advance_revision(tenant_id, model.kind)
            # Rows may have been inserted meanwhile. A transaction that has locked one is waiting for the clock, so roll
            # back and retry.
            if len(rows.select_for_update(no_key=True, skip_locked=True)) == rows.count():
                return revision
            transaction.set_rollback(True)


def store_changes(actor: Actor, template: Record, changes: list[RecordChange]) -> None:
    """Write and audit `changes`, and set each new record's `id`. `template` supplies the tenant and revision."""
    fields = template.get_editable_fields()
    created = [change.values for change in changes if change.before is None]
    for values, new_id in zip(created, _upsert_rows(template, fields, created), strict=True):
        values["id"] = new_id
    updated = [(change.values, change.before) for change in changes if change.before]
    changed_fields = ["revision", "updated_at", *{name for _, before in updated for name in before}]
    _upsert_rows(template, ("id", *fields), [values for values, _ in updated], update_fields=changed_fields)
    audit_template = audit.build_entry(actor, "updated", template, None, None)
    for batch in split_into_batches(updated):
        entries = [_build_audit_values(values, before) for values, before in batch]
        _upsert_rows(audit_template, list(entries[0]), entries)


def _build_audit_values(values: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    after = {name: values[name] for name in before}
    return {"object_id": str(values["id"]), "object_name": values["name"], "before": before, "after": after}


def _upsert_rows(
    template: models.Model, field_names: Sequence[str], rows: list[dict[str, Any]], update_fields: Sequence[str] = ()
) -> list[int]:
    """Insert `rows` and return their ids in ascending order.

    Each row supplies the columns in `field_names`, and `template` supplies the rest. A row whose id exists updates only
    the columns in `update_fields`. Each batch is sent as one JSON value, because `bulk_create`, with a parameter per
    cell, is ten times slower.
    """
    table, quote = template._meta.db_table, connection.ops.quote_name
    constant_fields = [
        field for field in template._meta.concrete_fields if field.name not in field_names and not field.primary_key
    ]
    constants = [field.get_db_prep_save(field.pre_save(template, add=True), connection) for field in constant_fields]
    if connection.vendor == "sqlite":
        cells, source = [f"json_extract(value, '$.{name}')" for name in field_names], "json_each(%s)"
    else:
        cells, source = list(map(quote, field_names)), f"json_populate_recordset(NULL::{table}, %s)"
    columns = ", ".join(map(quote, [*field_names, *(field.attname for field in constant_fields)]))
    select_list = ", ".join(cells + ["%s"] * len(constant_fields))
    # Without a WHERE, SQLite would read ON CONFLICT as part of a join.
    sql = f"INSERT INTO {table} ({columns}) SELECT {select_list} FROM {source} WHERE true"
    if update_fields:
        sql += " ON CONFLICT (id) DO UPDATE SET " + ", ".join(
            f"{column} = excluded.{column}" for column in map(quote, update_fields)
        )
    ids = []
    with connection.cursor() as cursor:
        for batch in split_into_batches(rows):
            cursor.execute(f"{sql} RETURNING id", [*constants, dump_compact_json(batch)])
            ids += [new_id for (new_id,) in cursor.fetchall()]
    return sorted(ids)
