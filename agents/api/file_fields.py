"""The `files` of a task, as they are submitted and as they are listed."""

from typing import Any

from rest_framework import serializers

from common.api.serializers import LargeTextField, StrictSerializer
from runtime.documents.loading import MAX_BYTES, MAX_FILE_COUNT
from runtime.documents.sources import FileSource
from runtime.security.ssrf import MAX_URL_LENGTH

# For `MAX_BYTES` of files in base64, and the images and other fields.
MAX_SUBMISSION_BYTES = 2 * MAX_BYTES


class FileSourceSerializer(StrictSerializer):
    name = serializers.CharField(max_length=255, help_text="Unique within the task.")
    data = LargeTextField(required=False, max_length=MAX_SUBMISSION_BYTES, help_text="A data URL.")  # type: ignore[assignment]
    url = serializers.CharField(required=False, max_length=MAX_URL_LENGTH, help_text="Downloaded once, on submission.")

    def validate(self, attrs: dict[str, Any]) -> FileSource:
        if ("data" in attrs) == ("url" in attrs):
            raise serializers.ValidationError(f"'{attrs['name']}' needs exactly one of data and url.")
        return FileSource(**attrs)


class FileSourcesField(serializers.ListField):
    def __init__(self) -> None:
        super().__init__(
            child=FileSourceSerializer(),
            required=False,
            allow_null=True,
            max_length=MAX_FILE_COUNT,
            help_text="PDFs and text files for the model to read.",
        )


class FileSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    type = serializers.CharField(source="media_type")
    size = serializers.IntegerField(help_text="In bytes.")
    pages = serializers.IntegerField(source="page_count", allow_null=True, help_text="Null for a text file.")
