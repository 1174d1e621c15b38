"""Saves and deletes rows in one transaction with their audit log entries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import IntegrityError, models, transaction

from common.encryption import EncryptedField
from common.errors import Conflict, NotFound
from runtime.text.strings import truncate_text
from tenants.models import ActorKind, ApiKey, AuditEntry, Tenant

HIDDEN_VALUE = "[hidden]"
_CREDENTIAL_FIELDS = {"password", "token_hash", "previous_token_hash"}
_BOOKKEEPING_FIELDS = {"id", "created_at", "updated_at", "last_served_at", "last_login", "revision"}


@dataclass(frozen=True)
class Actor:
    """Who made a change: a staff user, an API key, a tool or Kernova itself."""

    kind: ActorKind
    id: str
    name: str

    @classmethod
    def from_user(cls, user: AbstractBaseUser) -> Actor:
        return cls(ActorKind.PERSON, str(user.pk), user.get_username())

    @classmethod
    def from_key(cls, key: ApiKey) -> Actor:
        return cls(ActorKind.KEY, str(key.pk), f"{key.user}: {key}" if key.user else str(key))

    @classmethod
    def from_tool(cls, name: str, task_id: str) -> Actor:
        return cls(ActorKind.TOOL, task_id, name)

    @classmethod
    def from_system(cls, name: str) -> Actor:
        return cls(ActorKind.SYSTEM, "", name)

    @classmethod
    def from_request(cls, request: Any) -> Actor:
        """Return the caller of an authenticated API or admin request."""
        key = getattr(request, "auth", None)
        return cls.from_key(key) if isinstance(key, ApiKey) else cls.from_user(request.user)


def _is_secret(field: models.Field[Any, Any]) -> bool:
    return isinstance(field, EncryptedField) or field.name in _CREDENTIAL_FIELDS


def build_snapshot(instance: models.Model) -> dict[str, Any]:
    return {
        field.name: HIDDEN_VALUE if _is_secret(field) else field.value_from_object(instance)
        for field in instance._meta.concrete_fields
        if field.name not in _BOOKKEEPING_FIELDS
    }


def record_change(
    actor: Actor, action: str, instance: models.Model, *, before: Any = None, after: Any = None
) -> AuditEntry:
    entry = build_entry(actor, action, instance, before, after)
    entry.save()
    return entry


def build_entry(actor: Actor, action: str, instance: models.Model, before: Any, after: Any) -> AuditEntry:
    return AuditEntry(
        tenant_id=instance.pk if isinstance(instance, Tenant) else getattr(instance, "tenant_id", None),
        actor_kind=actor.kind,
        actor_id=actor.id,
        actor_name=truncate_text(actor.name, 200),
        action=action,
        object_type=instance._meta.label_lower,
        object_id=str(instance.pk),
        object_name=truncate_text(str(instance), 200),
        before=before,
        after=after,
    )


def save_instance(actor: Actor, instance: models.Model, fields: Iterable[str] = (), *, action: str = "updated") -> None:
    """Insert `instance`, or write only `fields` of a stored one, so that concurrent edits of other fields are
    preserved.
    """
    try:
        with transaction.atomic():
            if instance._state.adding:
                instance.save()
                record_change(actor, "created", instance, after=build_snapshot(instance))
            else:
                _write_changes(actor, instance, fields, action)
    except IntegrityError as error:
        raise Conflict(f"This {instance._meta.verbose_name} clashes with one that was just saved.") from error


def update_instance(
    actor: Actor, instance: models.Model, changes: Mapping[str, Any], *, action: str = "updated"
) -> None:
    for name, value in changes.items():
        setattr(instance, name, value)
    save_instance(actor, instance, changes, action=action)


def _write_changes(actor: Actor, instance: models.Model, fields: Iterable[str], action: str) -> None:
    stored_instance = _lock_instance(instance)
    columns = instance._meta.concrete_fields
    field_names = set(fields)
    changed_fields = [
        field.name
        for field in columns
        if field.name in field_names and field.value_from_object(instance) != field.value_from_object(stored_instance)
    ]
    if changed_fields:
        instance.save(
            update_fields=changed_fields + [field.name for field in columns if getattr(field, "auto_now", False)]
        )
        instance.refresh_from_db()
        record_change(actor, action, instance, before=build_snapshot(stored_instance), after=build_snapshot(instance))


@transaction.atomic
def delete_instance(actor: Actor, instance: models.Model) -> None:
    record_change(actor, "deleted", instance, before=build_snapshot(_lock_instance(instance)))
    instance.delete()


def _lock_instance(instance: models.Model) -> models.Model:
    stored_instance = type(instance)._base_manager.select_for_update(no_key=True).filter(pk=instance.pk).first()
    if stored_instance is None:
        raise NotFound(f"This {instance._meta.verbose_name} has been deleted.")
    return stored_instance
