"""Serializers that reject unknown or wrongly typed input instead of dropping or converting it."""

import uuid
from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, cast

from django.core.exceptions import ObjectDoesNotExist
from django.core.exceptions import ValidationError as DjangoValidationError
from django.core.validators import MaxLengthValidator
from django.db import models
from django.http import QueryDict
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from common.api.errors import MAX_LISTED_CAUSES
from common.json_values import DEFAULT_MAX_CHARACTERS, FIELD_LIMIT_MESSAGE, JsonField, exceeds_field_limit
from common.money import DECIMAL_PLACES, MAX_USD, MoneyField
from runtime.catalogue.pricing import format_usd

# For a list field that declares no `max_length`.
DEFAULT_MAX_ITEMS = 100

_STRING = ((str,), "a string")
_JSON_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    serializers.BooleanField: ((bool,), "true or false"),
    serializers.IntegerField: ((int,), "a whole number"),
    serializers.FloatField: ((int, float), "a number"),
    serializers.DecimalField: ((str, int, float), "a number or a decimal string"),
    serializers.CharField: _STRING,
    serializers.UUIDField: _STRING,
    serializers.DateField: _STRING,
    serializers.DateTimeField: _STRING,
    serializers.ListField: ((list,), "a list"),
}


def _find_type_error(field: Any, value: Any) -> str | None:
    expected = next((_JSON_TYPES[base] for base in type(field).__mro__ if base in _JSON_TYPES), None)
    if expected is None or value is None:
        return None
    if type(value) not in expected[0]:
        return f"Must be {expected[1]}."
    if isinstance(field, serializers.ListField):
        errors = (
            f"Item {index}: {error}"
            for index, item in enumerate(value)
            if (error := _find_type_error(field.child, item))
        )
        return next(errors, None)
    return None


def get_max_length(field: Any) -> int:
    """Return the limit of a `CharField` in characters, or of a `ListField` in items."""
    declared = [validator.limit_value for validator in field.validators if isinstance(validator, MaxLengthValidator)]
    default = DEFAULT_MAX_ITEMS if isinstance(field, serializers.ListField) else DEFAULT_MAX_CHARACTERS
    return int(min(declared, default=default))


def _find_size_error(field: Any, value: Any) -> str | None:
    """Return an error if `value` is too large. Call it before the field's validators, which would scan or quote the
    value.
    """
    if not isinstance(value, str | list | dict):
        return None
    if isinstance(field, serializers.CharField) and isinstance(value, str):
        max_length = get_max_length(field)
        is_too_long = len(value) > max_length and (not field.trim_whitespace or len(value.strip()) > max_length)
        return f"Ensure this field has no more than {max_length} characters." if is_too_long else None
    if isinstance(field, serializers.ListField):
        if len(value) > (max_length := get_max_length(field)):
            return f"Ensure this field has no more than {max_length} elements."
        errors = (_find_size_error(field.child, item) for item in value)
        return next((f"Item {index}: {error}" for index, error in enumerate(errors) if error), None)
    if isinstance(field, serializers.BaseSerializer):
        # A nested serializer checks its own fields.
        return None
    return FIELD_LIMIT_MESSAGE if exceeds_field_limit(value) else None


class StrictSerializer(serializers.Serializer[Any]):
    """Refuses unknown and read-only fields by name, and wrongly typed or oversized values. Also reads queries."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            field_errors = ((name, [error]) for name in data if (error := self._find_field_error(name, data)))
            if errors := dict(islice(field_errors, MAX_LISTED_CAUSES)):
                raise serializers.ValidationError(errors)
        # As a plain dict, an absent boolean parameter is not mistaken for an unticked checkbox.
        return super().to_internal_value(data.dict() if isinstance(data, QueryDict) else data)

    def _find_field_error(self, name: str, data: Mapping[str, Any]) -> str | None:
        if isinstance(data, QueryDict):
            if name not in self.fields:
                return "Unknown query parameter."
            if len(data.getlist(name)) > 1:
                return "Give this parameter once."
            return _find_size_error(self.fields[name], data[name])
        if name not in self.fields:
            return "Unknown field."
        field = self.fields[name]
        if field.read_only:
            return "This field is read-only."
        return _find_type_error(field, data[name]) or _find_size_error(field, data[name])


class LargeTextField(serializers.CharField):
    """Text of megabytes. `StrictSerializer` checks its `max_length`."""

    def run_validators(self, value: Any) -> None:
        """The default validators loop over each character, for NULs and surrogates that parsing has replaced."""


@extend_schema_field({"type": "string", "format": "decimal", "example": "0.0125"})
class UsdField(serializers.DecimalField):
    def __init__(self, **kwargs: Any) -> None:
        limits: dict[str, Any] = {"min_value": Decimal(0), "max_value": MAX_USD}
        super().__init__(max_digits=DECIMAL_PLACES + 7, decimal_places=DECIMAL_PLACES, **limits | kwargs)

    def to_representation(self, value: Any) -> str:
        return format_usd(Decimal(value))


@extend_schema_field(OpenApiTypes.OBJECT)
class JsonObjectField(serializers.JSONField):
    def to_internal_value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            raise serializers.ValidationError("Must be an object.")
        return data


class TenantRelatedField(serializers.PrimaryKeyRelatedField[Any]):
    """An id in a body. Another tenant's is refused exactly as one that does not exist."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return cast(models.QuerySet[Any], super().get_queryset()).filter(tenant=self.context["tenant"])

    def to_internal_value(self, data: Any) -> Any:
        queryset = self.get_queryset()
        options = queryset.model._meta
        if type(data) is (str if isinstance(options.pk, models.UUIDField) else int):
            try:
                return queryset.get(pk=data)
            except ObjectDoesNotExist, DjangoValidationError:
                pass
        raise serializers.ValidationError(f"No {options.verbose_name} has this id.")

    def to_representation(self, value: Any) -> Any:
        return str(value.pk) if isinstance(value.pk, uuid.UUID) else value.pk


class StrictModelSerializer(StrictSerializer, serializers.ModelSerializer[Any]):
    """Needs `tenant` in its context when it accepts ids."""

    serializer_related_field = TenantRelatedField
    serializer_field_mapping = {
        **serializers.ModelSerializer.serializer_field_mapping,
        MoneyField: UsdField,
        JsonField: JsonObjectField,
    }

    def check_unused_name(self, name: str, rows: models.QuerySet[Any]) -> str:
        """Return `name`, or raise `ValidationError` if another of the tenant's `rows` has it."""
        if (
            rows.filter(tenant=self.context["tenant"], name=name)
            .exclude(pk=getattr(self.instance, "pk", None))
            .exists()
        ):
            raise serializers.ValidationError(f"Another {rows.model._meta.verbose_name} has this name.")
        return name
