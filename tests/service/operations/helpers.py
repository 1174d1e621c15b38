import io
import json
import socket
from contextlib import contextmanager

from django.core.management import call_command
from django.db import connection


def run_json_command(*arguments):
    output = io.StringIO()
    call_command(*arguments, stdout=output)
    return json.loads(output.getvalue())


def read_raw_tables():
    """Return the raw rows of every table, by table name."""
    tables = {}
    with connection.cursor() as cursor:
        for name in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(name)}")
            tables[name] = cursor.fetchall()
    return tables


@contextmanager
def reserve_closed_port():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield unused_socket.getsockname()[1]
