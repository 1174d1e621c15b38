"""`dumpdata --format jsonl` with microsecond timestamps. Django truncates to milliseconds, which can reorder tasks."""

from datetime import datetime
from typing import Any

from django.core.serializers import jsonl
from django.core.serializers.json import DjangoJSONEncoder

Deserializer = jsonl.Deserializer


class _MicrosecondEncoder(DjangoJSONEncoder):
    def default(self, value: Any) -> Any:
        return value.isoformat() if isinstance(value, datetime) else super().default(value)


class Serializer(jsonl.Serializer):
    def serialize(self, *args: Any, **options: Any) -> Any:
        return super().serialize(*args, cls=_MicrosecondEncoder, **options)
