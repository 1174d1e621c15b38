"""The admin's home page: spend, savings, tasks, providers, pending approvals and warnings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db.models import Count, Q
from django.http import HttpRequest
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils import timezone

from agents.models import Approval, Task
from agents.models.approvals import ApprovalStatus
from agents.models.tasks import ACTIVE_STATUSES, FINAL_STATUSES, TaskStatus
from analytics.reports.caps import list_cap_usage
from analytics.reports.charts import build_spend_chart
from analytics.reports.figures import USAGE_FIGURES, compute_figures
from analytics.reports.filters import DEFAULT_DAYS
from analytics.reports.measures import EFFICIENCY_SUMS, USAGE_SUMS
from analytics.reports.queries import Sums, merge_sums, use_read_snapshot
from analytics.reports.selection import CallSelection
from analytics.reports.tables import EFFICIENCY_TOTALS, Timeline
from routing.catalogue import get_refreshed_router
from routing.cooldowns import list_platform_cooldowns
from routing.flags import list_flags_in_use
from runtime.fallback.candidates import Candidate
from runtime.providers.failures import FailureReason
from tenants.models import Tenant

_MAX_LIST_ITEMS = 5
_OPERATOR_ACTION_REASONS = (FailureReason.AUTH, FailureReason.BILLING, FailureReason.MODEL_NOT_FOUND)


@dataclass(frozen=True)
class OverviewWarning:
    topic: str
    message: str
    url: str


def get_simulator_context(request: HttpRequest) -> dict[str, bool]:
    """Return the template context for the simulator banner on every admin page."""
    return {"is_simulated": settings.KERNOVA_SIMULATED}


def build_overview_context(request: HttpRequest, context: dict[str, Any]) -> dict[str, Any]:
    today = timezone.now().date()
    selection = CallSelection(today - timedelta(DEFAULT_DAYS - 1), today)
    with use_read_snapshot():
        timeline = Timeline.from_selection(selection, [*USAGE_SUMS, *EFFICIENCY_SUMS])
    sums, providers = merge_sums(timeline.sums_by_day_and_model.values()), _list_provider_states()
    pending_approvals = Approval.objects.filter(status=ApprovalStatus.PENDING)
    return context | {
        "days": DEFAULT_DAYS,
        "today": compute_figures(USAGE_FIGURES, timeline.group_by("day").get(today, Sums())),
        "usage": compute_figures(USAGE_FIGURES, sums),
        "efficiency": compute_figures(EFFICIENCY_TOTALS, sums),
        "spend_chart": build_spend_chart(selection, timeline),
        "task_counts": _count_tasks_by_status(),
        "providers": providers,
        "approvals": pending_approvals.select_related("tenant").order_by("expires_at")[:_MAX_LIST_ITEMS],
        "approval_count": pending_approvals.count(),
        "warnings": [
            *_iterate_provider_warnings(providers),
            *_iterate_tenant_warnings(),
            *_iterate_ledger_warnings(sums),
        ],
    }


def _count_tasks_by_status() -> list[tuple[TaskStatus, int]]:
    """Count by status the active tasks and the finished ones created in the last day, which bounds the query's cost."""
    condition = Q(status__in=ACTIVE_STATUSES) | Q(
        status__in=FINAL_STATUSES, created_at__gte=timezone.now() - timedelta(days=1)
    )
    counts = dict(Task.objects.filter(condition).values_list("status").annotate(Count("status")))
    return [(status, counts.get(status, 0)) for status in TaskStatus]


def _list_provider_states() -> list[dict[str, Any]]:
    router, cooldown_counts = (
        get_refreshed_router(),
        Counter(entry.provider for entry, _ in list_platform_cooldowns()),
    )
    return [
        {"name": name, "missing_setting": router.get_missing_setting(provider), "cooldown_count": cooldown_counts[name]}
        for name, provider in router.catalogue.providers.items()
    ]


def _iterate_provider_warnings(providers: list[dict[str, Any]]) -> Iterator[OverviewWarning]:
    health_url = reverse("admin:routing_cooldownentry_changelist")
    if all(provider["missing_setting"] for provider in providers):
        message = "No provider is set up, so tasks fail unless their organisation has its own key. Add a provider key."
        yield OverviewWarning("Providers", message, reverse("admin:routing_providercredential_changelist"))
    for entry, key in list_platform_cooldowns():
        if entry.reason in _OPERATOR_ACTION_REASONS:
            subject = entry.describe_subject(key)
            message = f"{subject} is being skipped: {entry.reason_label}. Its work goes to fallbacks."
            yield OverviewWarning("Providers", message, health_url)
    router = get_refreshed_router()
    for usage in list_flags_in_use():
        # A flagged default model needs no action if no task can be routed to it.
        if usage.agents or isinstance(router.get_candidate(usage.flag.model), Candidate):
            yield OverviewWarning("Models", usage.flag.message, f"{health_url}#attention")


def _iterate_tenant_warnings() -> Iterator[OverviewWarning]:
    near_cap_usages = [usage for usage in list_cap_usage() if usage.is_near_cap]
    for usage in near_cap_usages[:_MAX_LIST_ITEMS]:
        message = f"{usage.tenant} has used {usage.share:.0%} of its cap {usage.period_label}."
        yield OverviewWarning("Caps", message, reverse("admin:tenants_tenant_change", args=[usage.tenant_id]))
    if omitted_count := len(near_cap_usages[_MAX_LIST_ITEMS:]):
        message = f"{omitted_count} more cap{pluralize(omitted_count, ' is,s are')} nearly or fully used."
        yield OverviewWarning("Caps", message, f"{reverse('admin:analytics_usage_changelist')}#caps")
    if paused_count := Tenant.objects.filter(paused=True, erasure_started_at=None).count():
        message = f"{paused_count} organisation{pluralize(paused_count, ' is,s are')} paused."
        query = "paused__exact=1&erasure_started_at__isnull=True"
        yield OverviewWarning("Paused", message, f"{reverse('admin:tenants_tenant_changelist')}?{query}")


def _iterate_ledger_warnings(sums: Sums) -> Iterator[OverviewWarning]:
    calls_url = reverse("admin:analytics_llmcall_changelist")
    for kind, attempt_count, description in [
        ("unknown", sums["unknown_outcomes"], "had an unknown outcome, counted at an estimate"),
        ("over", sums["over_reservations"], "cost more than was reserved"),
    ]:
        if attempt_count:
            message = f"In {DEFAULT_DAYS} days, {attempt_count:,} attempt{pluralize(attempt_count)} {description}."
            yield OverviewWarning("Ledger", message, f"{calls_url}?only={kind}")
