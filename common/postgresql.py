"""psycopg hooks that the database settings name. None keeps session state, so they work behind PgBouncer."""

import select
import time
from typing import Any, Self
from weakref import WeakKeyDictionary

import psycopg
from django.conf import settings
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

_PING_INTERVAL_SECONDS = 1

_checked_out_at: WeakKeyDictionary[psycopg.Connection[Any], float] = WeakKeyDictionary()


class IdleTimeoutCursor(psycopg.ClientCursor[Any]):
    """Sets `idle_in_transaction_session_timeout` for each transaction, so that a frozen process loses its locks.

    PgBouncer rejects the setting as a startup option, and would apply a session-level `SET` to other clients.
    """

    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Self:
        if not self._starts_transaction():
            return super().execute(query, *args, **kwargs)
        # One round trip for both. `nextset` moves past the result of the `SET`.
        text = query if isinstance(query, str) else query.as_string(self)
        super().execute(f"{build_idle_timeout_sql()}; {text}", *args, **kwargs)
        self.nextset()
        return self

    def executemany(self, *args: Any, **kwargs: Any) -> None:
        if self._starts_transaction():
            super().execute(build_idle_timeout_sql())
        super().executemany(*args, **kwargs)

    def _starts_transaction(self) -> bool:
        return not self.connection.autocommit and self.connection.pgconn.transaction_status == TransactionStatus.IDLE


def build_idle_timeout_sql() -> str:
    return f"SET LOCAL idle_in_transaction_session_timeout = {round(settings.KERNOVA_IDLE_TRANSACTION_SECONDS * 1000)}"


def check_connection(connection: psycopg.Connection[Any]) -> None:
    """Raise `psycopg.Error` if a connection that the pool is about to lend is dead.

    The pool's own check costs a round trip at every checkout. A server that ends a session makes its socket readable,
    so this one pings only then, or if no query has shown for `_PING_INTERVAL_SECONDS` that the server is reachable.
    """
    poller, now = select.poll(), time.monotonic()
    poller.register(connection.fileno(), select.POLLIN)
    if poller.poll(0) or now - _checked_out_at.get(connection, 0) > _PING_INTERVAL_SECONDS:
        ConnectionPool.check_connection(connection)
    _checked_out_at[connection] = now
