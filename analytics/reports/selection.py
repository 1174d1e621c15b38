"""The set of calls that a report covers."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from analytics.models import LlmCall


@dataclass(frozen=True)
class CallSelection:
    """An inclusive range of UTC days, and optional filters. A call belongs to the day on which it began."""

    start: date
    end: date
    tenant_id: UUID | None = None
    agent_id: UUID | None = None
    model: str | None = None
    phase: str | None = None
    # Only `query_sums` supports it.
    user: str | None = None

    @property
    def lookups(self) -> dict[str, Any]:
        """The filters that are set, as ORM lookups."""
        return {name: value for name in ("tenant_id", "agent_id", "model", "phase") if (value := getattr(self, name))}

    @property
    def days(self) -> list[date]:
        return [self.start + timedelta(offset) for offset in range((self.end - self.start).days + 1)]

    @property
    def period(self) -> tuple[datetime, datetime]:
        return datetime.combine(self.start, time.min, UTC), datetime.combine(self.end, time.max, UTC)

    def filter_calls(self) -> QuerySet[LlmCall]:
        return LlmCall.objects.filter(created_at__range=self.period, **self.lookups)
