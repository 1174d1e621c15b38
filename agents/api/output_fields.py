"""The fields of structured output."""

import json
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from common.api.serializers import JsonObjectField
from runtime.tools.output_schema import load_output_schema
from runtime.tools.schema import UnusableSchema


@extend_schema_field(OpenApiTypes.OBJECT)
class OutputSchemaField(JsonObjectField):
    def to_internal_value(self, data: Any) -> Any:
        schema = super().to_internal_value(data)
        try:
            load_output_schema(json.dumps(schema))
        except UnusableSchema as error:
            raise serializers.ValidationError(f"Not a usable JSON Schema: {error}.") from None
        return schema


@extend_schema_field(OpenApiTypes.ANY)
class OutputField(serializers.ReadOnlyField):
    pass
