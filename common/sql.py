"""Runs parameterised SQL statements on SQLite and PostgreSQL."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction
from psycopg.adapt import Transformer

from common.money import to_money_units
from common.outages import retry_on_transient_error
from common.postgresql import build_idle_timeout_sql

type Rows = list[tuple[Any, ...]]

_ADAPTERS: dict[type, Callable[[Any], object]] = {Decimal: to_money_units, dict: json.dumps}


class Statement(NamedTuple):
    """SQL with `%(name)s` placeholders. A `Decimal` parameter is an amount in USD, and a dict is a JSON value."""

    sql: str
    parameters: Mapping[str, Any]
    # Such as "FOR UPDATE". It is omitted on SQLite, where a transaction locks the whole database.
    lock_clause: str = ""


def execute_statements(*statements: Statement) -> list[Rows]:
    """Run `statements` in order and in one transaction, and return the rows of each.

    On PostgreSQL they are sent in one round trip. Values come back as stored: money in units, and JSON as text.
    """
    connection = connections[DEFAULT_DB_ALIAS]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            return _execute_on_postgresql(cursor, statements)
        # A transaction takes SQLite's only write lock, which plain reads do not need.
        is_read_only = all(statement.sql.lstrip().startswith("SELECT") for statement in statements)
        with nullcontext() if is_read_only else transaction.atomic(savepoint=False):
            return [_execute_on_sqlite(cursor, statement) for statement in statements]


def fetch_rows(statement: Statement) -> Rows:
    """Run one `statement` and return its rows."""
    return execute_statements(statement)[0]


def commit_statements(statements: Sequence[Statement]) -> list[Rows]:
    """Commit the idempotent `statements`, retrying on transient database errors."""
    return retry_on_transient_error(partial(execute_statements, *statements))


@contextmanager
def begin_transaction(*reads: Statement) -> Iterator[tuple[list[Rows], Callable[..., list[Rows]]]]:
    """Begin a transaction with `reads`. Yield their rows, and a function that runs the last statements and commits.

    On PostgreSQL this takes two round trips, where `transaction.atomic` takes four, so locks are held for less time.
    The block may use the ORM, but not `transaction.atomic`. An exception rolls the transaction back.
    """
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        with transaction.atomic():
            yield execute_statements(*reads), execute_statements
        return

    def commit(*writes: Statement) -> list[Rows]:
        return execute_statements(*writes, Statement("COMMIT", {}))[:-1]

    try:
        _, _, *rows = execute_statements(Statement("BEGIN", {}), Statement(build_idle_timeout_sql(), {}), *reads)
        yield rows, commit
    finally:
        # It sends nothing after a commit. A broken connection has already rolled back.
        with suppress(Error):
            transaction.rollback()


def _execute_on_postgresql(cursor: Any, statements: Sequence[Statement]) -> list[Rows]:
    """Bind the parameters on the client, as the ORM does, because only then can one query hold several statements."""
    # `cursor.mogrify` quotes in the same way, but builds a transformer for each statement, which doubles the cost.
    quote = Transformer(cursor.connection).as_literal

    def format_literal(value: Any) -> str:
        value = _adapt_value(value)
        # Most values are counts. The space keeps a negative one from forming a comment with a preceding minus.
        return f" {value}" if type(value) is int else str(quote(value), "utf-8")

    queries = (
        f"{sql} {lock_clause}" % {name: format_literal(value) for name, value in parameters.items()}
        for sql, parameters, lock_clause in statements
    )
    cursor.execute(";".join(queries))
    return [result.fetchall() if result.rownumber is not None else [] for result in cursor.results()]


def _execute_on_sqlite(cursor: Any, statement: Statement) -> Rows:
    cursor.execute(statement.sql, {name: _adapt_for_sqlite(value) for name, value in statement.parameters.items()})
    return list(cursor.fetchall())


def _adapt_value(value: Any) -> Any:
    adapt = _ADAPTERS.get(type(value))
    return adapt(value) if adapt else value


def _adapt_for_sqlite(value: Any) -> Any:
    """Use the formats in which Django stores UUIDs and datetimes on SQLite."""
    if isinstance(value, UUID):
        return value.hex
    if isinstance(value, datetime):
        return str(value.astimezone(UTC).replace(tzinfo=None))
    return _adapt_value(value)
