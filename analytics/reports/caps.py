"""Each tenant's use of its spending caps, read from the counters that enforce them."""

from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

from django.utils import timezone

from analytics.ledger.counters import CAP_WARNING_RATIO
from analytics.models import SpendCounter
from tenants.models import Tenant


@dataclass(frozen=True)
class CapUsage:
    tenant_id: UUID
    tenant: str
    period: str
    cap_usd: Decimal
    spent_usd: Decimal
    held_usd: Decimal
    reserved_usd: Decimal

    @property
    def used_usd(self) -> Decimal:
        return self.spent_usd + self.held_usd

    @property
    def share(self) -> float:
        return float(self.used_usd / self.cap_usd) if self.cap_usd else 1.0

    @property
    def period_label(self) -> str:
        return "today" if self.period == "day" else "this month"

    @property
    def is_near_cap(self) -> bool:
        return self.used_usd >= self.cap_usd * CAP_WARNING_RATIO


def list_cap_usage(tenant_id: UUID | None = None) -> list[CapUsage]:
    """Return the current daily and monthly cap usage of one tenant or all, highest share first."""
    usages = []
    tenants = Tenant.objects.filter(**{"pk": tenant_id} if tenant_id else {}).select_related("spend")
    for tenant in tenants.only("name", "daily_cap_usd", "monthly_cap_usd", "spend").order_by("name"):
        counter = getattr(tenant, "spend", None) or SpendCounter(day=timezone.now().date())
        counter.roll_over()
        caps = (
            ("day", tenant.daily_cap_usd, counter.day_usd, counter.day_held_usd),
            ("month", tenant.monthly_cap_usd, counter.month_usd, counter.month_held_usd),
        )
        usages += [
            CapUsage(tenant.pk, tenant.name, period, cap, spent, held, counter.reserved_usd)
            for period, cap, spent, held in caps
            if cap is not None
        ]
    return sorted(usages, key=lambda usage: -usage.share)
