import json
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError
from django.db import connection

from common.database import apply_migrations, get_connection_error, is_migrated
from common.errors import ApiError
from runtime.text.strings import clean_json


def require_connection() -> None:
    if error_message := get_connection_error():
        raise CommandError(f"The database is unreachable. Check DATABASE_URL. {error_message}")


def require_migrations() -> None:
    if not is_migrated():
        raise CommandError("The database is not migrated. Run `kernova migrate` first.")


def _create_embedded_database() -> dict[str, str]:
    """Migrate a new SQLite database, and return a `notice` if it was new.

    A command that runs in a different directory from the server would otherwise use a second database unnoticed.
    """
    if connection.vendor != "sqlite":
        return {}
    is_new = not connection.introspection.table_names()
    apply_migrations(only_if_new=True)
    advice = "Run `kernova serve` from this directory, or give both the same KERNOVA_HOME."
    return {"notice": f"This made a new database, {connection.settings_dict['NAME']}. {advice}"} if is_new else {}


class JsonCommand(BaseCommand):
    """A command that changes the database and prints one JSON object."""

    requires_system_checks = ["routing"]

    def run(self, **options: Any) -> dict[str, Any]:
        raise NotImplementedError

    def handle(self, *args: Any, **options: Any) -> str:
        return json.dumps(self.run_on_migrated_database(**options))

    def run_on_migrated_database(self, **options: Any) -> dict[str, Any]:
        """Check the database and call `run`. Raise `CommandError` for invalid input or an `ApiError`."""
        require_connection()
        notice = _create_embedded_database()
        require_migrations()
        try:
            return self.run(**clean_json(options)) | notice
        except ValidationError as error:
            causes = (f"{field}: {' '.join(messages)}" for field, messages in error.message_dict.items())
            raise CommandError(" ".join(causes)) from None
        except ApiError as error:
            raise CommandError(error.message) from None
