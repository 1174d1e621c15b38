"""Finds the rows of any app that depend on an agent or a key, such as hooks, without importing their models."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.db import models


@dataclass(frozen=True)
class DependentWarning:
    code: str
    message: str
    # The dependent's model name and primary key.
    type: str
    id: str


def _iterate_foreign_keys(target: type[models.Model]) -> Iterator[Any]:
    """Yield the RESTRICT foreign keys to `target`, except those of models that set `is_history`, such as tasks."""
    for model in apps.get_models():
        if not (model._meta.proxy or getattr(model, "is_history", False)):
            for field in model._meta.concrete_fields:
                if field.related_model is target and field.remote_field.on_delete is models.RESTRICT:  # type: ignore[union-attr]
                    yield field


def find_dependents(instance: models.Model) -> list[models.Model]:
    fields = _iterate_foreign_keys(type(instance))
    return [row for field in fields for row in field.model._default_manager.filter(**{field.name: instance})]


def find_unassigned_dependents(target: type[models.Model], tenant_id: Any) -> list[models.Model]:
    """Return the tenant's rows whose reference to `target` is null, and which therefore use the default."""
    fields = (field for field in _iterate_foreign_keys(target) if field.null)
    return [
        row for field in fields for row in field.model._default_manager.filter(tenant=tenant_id, **{field.name: None})
    ]


def build_warnings(dependents: Iterable[models.Model], code: str, consequence: str) -> list[DependentWarning]:
    """`consequence` completes a sentence that begins with the dependent's name."""
    return [
        DependentWarning(
            code, f"The {row._meta.verbose_name} '{row}' {consequence}.", str(row._meta.model_name), str(row.pk)
        )
        for row in dependents
    ]
