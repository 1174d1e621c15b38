"""Adds the API's conventions to the generated OpenAPI schema."""

from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from rest_framework import serializers

from common.api.serializers import StrictSerializer, get_max_length

_ERROR_DESCRIPTIONS = {
    "4XX": "The request was refused.",
    "503": "The database is not answering or cannot store data, and the code is `unavailable`. Try again shortly.",
}


class ErrorDetailSerializer(serializers.Serializer[Any]):
    def get_fields(self) -> dict[str, Any]:
        # Declared here because a serializer already has an attribute called `fields`.
        return {
            "code": serializers.CharField(),
            "message": serializers.CharField(),
            "fields": serializers.DictField(child=serializers.ListField(child=serializers.CharField()), required=False),
        }


class ErrorSerializer(serializers.Serializer[Any]):
    error = ErrorDetailSerializer()


class KeyScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "tenants.api.auth.KeyAuthentication"
    name = "apiKey"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class ApiSchema(AutoSchema):
    def get_override_parameters(self) -> list[Any]:
        get_serializer_class = getattr(self.view, "get_query_serializer_class", None)
        serializer_class = get_serializer_class(self.method) if get_serializer_class else StrictSerializer
        return [] if serializer_class is StrictSerializer else [serializer_class]

    def get_operation(self, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        operation = super().get_operation(*args, **kwargs)
        if operation:
            query_schemas = {
                parameter["name"]: parameter["schema"]
                for parameter in operation.get("parameters", ())
                if parameter["in"] == "query"
            }
            for override in self.get_override_parameters():
                if isinstance(override, type) and issubclass(override, StrictSerializer):
                    _add_max_lengths(override(), query_schemas)
            error = self.resolve_serializer(ErrorSerializer, "response").ref
            for status, description in _ERROR_DESCRIPTIONS.items():
                content = {"application/json": {"schema": error}}
                operation["responses"].setdefault(status, {"description": description, "content": content})
        return operation

    def resolve_serializer(self, serializer: Any, direction: Any, bypass_extensions: bool = False) -> Any:
        """Add to a request's schema what `StrictSerializer` enforces: no unknown fields, and maximum lengths."""
        component = super().resolve_serializer(serializer, direction, bypass_extensions)
        serializer = serializer() if isinstance(serializer, type) else serializer
        if direction == "request" and isinstance(serializer, StrictSerializer) and component.schema:
            component.schema["additionalProperties"] = False
            _add_max_lengths(serializer, component.schema.get("properties", {}))
        return component


def _add_max_lengths(serializer: StrictSerializer, field_schemas: dict[str, Any]) -> None:
    for name, field_schema in field_schemas.items():
        field = serializer.fields.get(name)
        if isinstance(field, serializers.CharField | serializers.ListField):
            keyword = "maxLength" if isinstance(field, serializers.CharField) else "maxItems"
            field_schema[keyword] = get_max_length(field)
