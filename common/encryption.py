"""Model fields that are encrypted at rest."""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import models, transaction

from common.database import iterate_batches
from runtime.text.strings import dump_compact_json


def _build_cipher() -> MultiFernet:
    try:
        # Fernet accepts only URL-safe base64, and openssl writes standard base64.
        return MultiFernet(
            [Fernet(key.replace("+", "-").replace("/", "_")) for key in settings.KERNOVA_ENCRYPTION_KEYS]
        )
    except ValueError:
        raise ImproperlyConfigured(
            "Each key in KERNOVA_ENCRYPTION_KEYS must be 32 bytes in base64, as from `openssl rand -base64 32`."
        ) from None


def encrypt_value(value: Any) -> str:
    return _build_cipher().encrypt(dump_compact_json(value).encode()).decode()


def decrypt_value(ciphertext: str | None) -> Any:
    """Return the JSON value that `encrypt_value` or an `EncryptedField` turned into `ciphertext`."""
    return None if ciphertext is None else json.loads(_build_cipher().decrypt(ciphertext))


class EncryptedField(models.TextField):
    """Text or any other JSON value. It cannot be filtered on, and the audit log never shows it."""

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else encrypt_value(value)

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return decrypt_value(value)

    def to_python(self, value: Any) -> Any:
        """Decrypt the result of `value_to_string`, for `loaddata`."""
        if isinstance(value, dict) and value.keys() == {"__encrypted__"}:
            return self.from_db_value(value["__encrypted__"])
        return value

    def clean(self, value: Any, model_instance: models.Model | None) -> Any:
        """Skip `to_python`, so that a form's input is never decrypted."""
        self.validate(value, model_instance)
        self.run_validators(value)
        return value

    def value_to_string(self, obj: models.Model) -> Any:
        """Keep the value encrypted in `dumpdata` too."""
        return {"__encrypted__": self.get_prep_value(self.value_from_object(obj))}


def iterate_encrypted_fields() -> Iterator[EncryptedField]:
    for model in apps.get_models():
        yield from (field for field in model._meta.local_fields if isinstance(field, EncryptedField))


def reencrypt_values() -> int:
    """Encrypt every stored value again with the first key, and return their count. Concurrent edits are preserved."""
    value_count = 0
    for field in iterate_encrypted_fields():
        rows = field.model._base_manager.all()
        for batch in iterate_batches(rows):
            with transaction.atomic():
                for pk, value in rows.filter(pk__in=batch).select_for_update(no_key=True).values_list("pk", field.name):
                    value_count += rows.filter(pk=pk).update(**{field.name: value})
    return value_count


def verify_encryption_keys() -> None:
    """Raise `ImproperlyConfigured` unless every stored value can be read. Call it once the database is migrated."""
    _build_cipher()
    for field in iterate_encrypted_fields():
        try:
            deque(field.model._base_manager.values_list(field.name).iterator(), maxlen=0)
        except InvalidToken:
            raise ImproperlyConfigured(
                f"The encryption keys cannot read {field}. Add the key that wrote it to KERNOVA_ENCRYPTION_KEYS, "
                "or restore the file encryption_keys in KERNOVA_HOME."
            ) from None
