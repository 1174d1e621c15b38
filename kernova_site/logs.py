"""Log formatters that omit prompt text and secrets. The settings import them before any app has loaded."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from common.log_context import get_log_ids
from runtime.security.redaction import Redactor
from runtime.text.strings import clean_json, dump_compact_json
from tenants.redaction import list_platform_secrets

_PROJECT_LOGGERS = (
    "kernova_site",
    "gateway",
    "routing",
    "webhooks",
    "analytics",
    "agents",
    "tenants",
    "common",
    "runtime",
)
# Other libraries, such as the MCP and provider SDKs, include received data in their messages.
_SAFE_LOGGERS = (
    *_PROJECT_LOGGERS,
    "django",
    "axes",
    "uvicorn",
    "kombu",
    "celery.beat",
    "celery.worker",
    "psycopg.pool",
)
# These errors describe a connection or a setting; any other may quote tenant data. Matched by class name, to avoid
# importing the drivers.
_SAFE_ERROR_NAMES = {"OperationalError", "InterfaceError", "ConnectionError", "ImproperlyConfigured"}


def _format_error(error: BaseException) -> str:
    """Return the class name of `error`, with the first line of its message if the class is in `_SAFE_ERROR_NAMES`."""
    if _SAFE_ERROR_NAMES.isdisjoint(error_class.__name__ for error_class in type(error).__mro__):
        return type(error).__name__
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _format_message(record: logging.LogRecord) -> str:
    if not any(f"{record.name}.".startswith(f"{name}.") for name in _SAFE_LOGGERS):
        return f"A message from {record.filename}:{record.lineno} is left out, because it may quote a tenant's data."
    if isinstance(record.args, Mapping) or not record.args:
        return _format_error(record.msg) if isinstance(record.msg, BaseException) else record.getMessage()
    return str(record.msg) % tuple(
        _format_error(argument) if isinstance(argument, BaseException) else argument for argument in record.args
    )


def _iterate_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen_ids = set()
    while error and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _format_traceback(record: logging.LogRecord) -> str:
    causes = _iterate_error_chain(record.exc_info[1] if record.exc_info else None)
    parts = (f"{_format_error(error)} at:\n{''.join(traceback.format_tb(error.__traceback__))}" for error in causes)
    return "after ".join(parts).rstrip()


class PlainFormatter(logging.Formatter):
    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor(list_platform_secrets())

    def build_fields(self, record: logging.LogRecord) -> dict[str, Any]:
        traceback_text = _format_traceback(record)
        return {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": self._redactor.redact_text(_format_message(record)),
            **get_log_ids(),
            **({"exception": self._redactor.redact_known_secrets(traceback_text)} if traceback_text else {}),
        }

    def format(self, record: logging.LogRecord) -> str:
        fields = self.build_fields(record)
        ids = "".join(f" {name}={value}" for name, value in get_log_ids().items())
        return f"{'{time} {level} {logger}: {message}'.format(**fields)}{ids}\n{fields.get('exception', '')}".rstrip()


class JsonFormatter(PlainFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return dump_compact_json(clean_json(self.build_fields(record)))
