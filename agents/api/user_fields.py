"""The API fields `user` and `metadata`."""

from typing import Any

from rest_framework import serializers

from agents.models.users import MAX_USER_CHARACTERS, validate_user
from common.api.serializers import JsonObjectField
from runtime.text.strings import dump_compact_json

MAX_METADATA_CHARACTERS = 16_000


class UserField(serializers.CharField):
    """The tenant's own id for an end user. It is never trimmed, so that two ids never become one."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=MAX_USER_CHARACTERS, trim_whitespace=False, validators=[validate_user], **kwargs)

    def to_representation(self, value: Any) -> Any:
        return value or None


class MetadataField(JsonObjectField):
    def to_internal_value(self, data: Any) -> Any:
        if len(dump_compact_json(metadata := super().to_internal_value(data))) > MAX_METADATA_CHARACTERS:
            raise serializers.ValidationError(f"Must be at most {MAX_METADATA_CHARACTERS:,} characters of JSON.")
        return metadata
