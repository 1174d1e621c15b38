from collections.abc import Mapping
from typing import IO, Any

from django.core.files.uploadedfile import SimpleUploadedFile
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.exceptions import ParseError
from rest_framework.parsers import BaseParser, MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from agents.models.records import Product, Record
from agents.records.importing.imports import Upload, import_records
from agents.records.importing.matching import RecordChange
from agents.records.importing.options import MAX_BYTES, ImportOptions, OptionsSerializer
from agents.records.serializers import SERIALIZERS
from common.errors import ApiError
from tenants.api.views import TenantView

_BINARY_SCHEMA = {"type": "string", "format": "binary"}


class RawFileParser(BaseParser):
    """Accepts any media type: the content distinguishes CSV from xlsx, and curl labels every body as a form."""

    media_type = "*/*"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        return {"file": SimpleUploadedFile("body", stream.read(MAX_BYTES + 1))}


class ImportQuery(OptionsSerializer):
    dry_run = serializers.BooleanField(default=False, help_text="Check and report, but store nothing.")


class ImportedRowSerializer(serializers.Serializer[Any]):
    line = serializers.IntegerField()
    action = serializers.CharField(help_text="created, updated or unchanged")
    record = serializers.SerializerMethodField()

    @extend_schema_field(OpenApiTypes.OBJECT)
    def get_record(self, change: RecordChange) -> dict[str, Any]:
        fields = SERIALIZERS[change.model](change.model(**change.values)).data
        return {name: value for name, value in fields.items() if name not in ("created_at", "updated_at")}


class ImportReportSerializer(serializers.Serializer[Any]):
    dry_run = serializers.BooleanField()
    created = serializers.IntegerField()
    updated = serializers.IntegerField()
    unchanged = serializers.IntegerField()
    columns = serializers.DictField(child=serializers.CharField(), help_text="Where each column went.")
    notes = serializers.ListField(child=serializers.CharField())
    rows = ImportedRowSerializer(many=True, help_text="A sample, with changes first.")


class ImportView(TenantView):
    """Create and update records from a CSV or xlsx file: all of its rows, or none."""

    model: type[Record] = Product
    parser_classes = [MultiPartParser, RawFileParser]
    query_serializers = {"post": ImportQuery}

    @extend_schema(
        request={
            "multipart/form-data": {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]},
            "application/octet-stream": _BINARY_SCHEMA,
        },
        responses=ImportReportSerializer,
    )
    def post(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        dry_run = self.query.pop("dry_run")
        options = ImportOptions(**self.query)
        report = import_records(self.actor, self.model, self.tenant, _read_upload(request), options, dry_run=dry_run)
        return Response(ImportReportSerializer(report).data)


def _read_upload(request: Request) -> Upload:
    try:
        parts: Any = request.data
    except ParseError as error:
        raise ApiError(str(error.detail), code="bad_request") from None
    if not parts:
        raise ApiError("The request is empty. Send one file, as the body or as the form field `file`.")
    # Other form fields are rejected, so that a `dry_run` sent as one is not silently ignored.
    files = parts.getlist("file") if hasattr(parts, "getlist") else list(parts.values())
    if list(parts) != ["file"] or len(files) != 1 or isinstance(files[0], str):
        raise ApiError("Send one file, as the body or as the form field `file`. Options go in the query string.")
    return Upload.from_file(files[0])
