"""Declares the JSON keys of a stored dataclass, so that renaming a Python field cannot change the stored format."""

from collections.abc import Callable
from dataclasses import field, fields
from typing import Any

from pydantic import ConfigDict, with_config


def unstored_field[T](default: T) -> T:
    """Declare a field that tasks leave at `default`, and that is therefore not stored."""
    return field(default=default, metadata={"exclude": True})


def stored_keys[T: type[Any]](*keys: str, **renamed_fields: str) -> Callable[[T], T]:
    """Decorate a dataclass with every key under which it is stored.

    Each of `keys` is also its field's name. After a field is renamed, pass `new_field_name="stored_key"` instead.
    Loading a document with an undeclared key raises `ValidationError`, because dropping the key would lose state.
    """
    key_by_field = {key: key for key in keys} | renamed_fields

    def decorate(cls: T) -> T:
        stored_names = {declared.name for declared in fields(cls) if not declared.metadata.get("exclude")}
        if mismatched := key_by_field.keys() ^ stored_names:
            raise TypeError(f"The stored keys of {cls.__name__} do not match its fields: {sorted(mismatched)}.")
        config = ConfigDict(
            alias_generator=lambda name: key_by_field.get(name, name), serialize_by_alias=True, extra="forbid"
        )
        return with_config(config)(cls)

    return decorate
