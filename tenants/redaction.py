"""Collects the secrets that must be masked in trajectories, logs and other stored text."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import UUID

from django.conf import settings

from common.encryption import decrypt_value, iterate_encrypted_fields
from common.sql import Statement, fetch_rows
from runtime.security.redaction import Redactor


@cache
def _build_encrypted_values_sql() -> str:
    """Select the encrypted values of one tenant and of the operator. Each claim runs it, and an ORM union is slow."""
    return " UNION ALL ".join(
        f"SELECT {field.column} FROM {field.model._meta.db_table} WHERE tenant_id = %(tenant_id)s"
        + (" OR tenant_id IS NULL" if field.model._meta.get_field("tenant").null else "")
        for field in iterate_encrypted_fields()
    )


def build_tenant_redactor(tenant_id: Any) -> Redactor:
    """Return a redactor for the platform's secrets and every string in the tenant's encrypted fields."""
    rows = fetch_rows(Statement(_build_encrypted_values_sql(), {"tenant_id": UUID(str(tenant_id))}))
    return Redactor(
        [*list_platform_secrets(), *_iterate_strings([decrypt_value(ciphertext) for (ciphertext,) in rows])]
    )


def list_platform_secrets() -> list[str]:
    return [
        *(os.environ[name] for name in os.environ if name.endswith("_API_KEY")),
        *settings.KERNOVA_ENCRYPTION_KEYS,
        settings.SECRET_KEY,
        settings.KERNOVA_METRICS_TOKEN,
        str(settings.DATABASES["default"].get("PASSWORD") or ""),
        unquote(urlsplit(settings.REDIS_URL).password or ""),
    ]


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        # A tool may print the token of "Bearer TOKEN" by itself.
        yield from {value, value.removeprefix("Bearer ")}
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
