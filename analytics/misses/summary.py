"""The misses of a period by cause, read from the daily totals."""

from dataclasses import dataclass
from decimal import Decimal

from django.db.models import Count, QuerySet, Sum

from analytics.models import AgentMissTotal, CacheMiss, DayMissTotal
from analytics.models.ledger import CallStatus
from analytics.models.misses import MissCause
from analytics.reports.selection import CallSelection
from tenants.models import AuditEntry

MAX_PENDING_COUNT = 1_000
_MAX_EDITS_SHOWN = 5
_MISSES_SEARCHED_FOR_EDITS = 200

ADVICE = {
    MissCause.FIRST_USE: "The first request has to fill the cache. Nothing to fix.",
    MissCause.EXPIRED: "Requests came further apart than the cache lasts. Run related work closer together.",
    MissCause.INSTRUCTIONS_CHANGED: "Put what varies in the task's goal, not in the agent's instructions.",
    MissCause.BRAND_CHANGED: "Each edit of a brand is paid for once by every agent. Make edits together.",
    MissCause.REFERENCE_CHANGED: "A playbook, strategy or product changed. Make edits together.",
    MissCause.TOOLS_CHANGED: "A change of tools invalidates the whole cached prompt. Keep tool policies stable.",
    MissCause.CLIENT_PROMPT_CHANGED: "Move what varies, such as the time, from the system prompt to the last message.",
    MissCause.CLIENT_TOOLS_CHANGED: "A change of tools invalidates the whole cached prompt. Send the same tools.",
    MissCause.CLIENT_HISTORY_CHANGED: "An app edited or dropped earlier messages. Trim rarely, and in large steps.",
    MissCause.FALLBACK: "Each model has its own cache. See Provider health for why the first one failed.",
    MissCause.KEY_CHANGED: "Each provider account has its own cache. If no key was edited, see Provider health.",
    MissCause.COMPACTION: "The price of a shorter history. A larger context budget makes it rarer.",
    MissCause.TOO_SHORT: "The prefix is under the model's minimum, so it is never cached.",
    MissCause.CACHING_OFF: "Preview the full prompt cache in Model Routing, or move a gateway client's breakpoints.",
    MissCause.UNEXPLAINED: "Nothing recorded accounts for it. The provider may have dropped its cache.",
}


@dataclass(frozen=True)
class CauseTotal:
    cause: str
    title: str
    advice: str
    misses: int
    tokens: int
    cost_usd: Decimal
    # Fraction of the cost of all misses.
    share: float


@dataclass(frozen=True)
class EditTotal:
    edit: AuditEntry
    misses: int
    cost_usd: Decimal


@dataclass(frozen=True)
class MissSummary:
    # Most expensive first.
    causes: list[CauseTotal]
    # The latest edits that were followed by a miss.
    edits: list[EditTotal]
    # Successful calls that are not diagnosed yet, counted up to `MAX_PENDING_COUNT`.
    pending_calls: int

    @property
    def misses(self) -> int:
        return sum(total.misses for total in self.causes)

    @property
    def tokens(self) -> int:
        return sum(total.tokens for total in self.causes)

    @property
    def cost_usd(self) -> Decimal:
        return sum((total.cost_usd for total in self.causes), Decimal(0))


def build_miss_summary(selection: CallSelection) -> MissSummary:
    # Count first, so that a call diagnosed in between is not missing from both the count and the totals.
    pending = selection.filter_calls().filter(diagnosed=False, status=CallStatus.SUCCEEDED)[:MAX_PENDING_COUNT].count()
    return MissSummary(_query_cause_totals(selection), _query_edit_totals(selection), pending)


def filter_misses(selection: CallSelection) -> QuerySet[CacheMiss]:
    return CacheMiss.objects.filter(created_at__range=selection.period, **selection.lookups)


def _query_cause_totals(selection: CallSelection) -> list[CauseTotal]:
    table = AgentMissTotal if selection.tenant_id or selection.agent_id else DayMissTotal
    days = table.objects.filter(day__range=(selection.start, selection.end), **selection.lookups)
    sums = days.values_list("cause").annotate(Sum("misses"), Sum("tokens"), cost=Sum("cost_usd"))
    rows = list(sums.order_by("-cost", "cause"))
    total_cost = sum(cost for *_, cost in rows) or 1
    return [
        CauseTotal(cause, MissCause(cause).label, ADVICE[cause], misses, tokens, cost, float(cost / total_cost))
        for cause, misses, tokens, cost in rows
    ]


def _query_edit_totals(selection: CallSelection) -> list[EditTotal]:
    misses = filter_misses(selection).filter(edit__isnull=False)
    newest = misses.order_by("-created_at").values_list("edit", flat=True)[:_MISSES_SEARCHED_FOR_EDITS]
    ids = list(dict.fromkeys(newest))[:_MAX_EDITS_SHOWN]
    sums = misses.filter(edit__in=ids).values_list("edit").annotate(Count("pk"), Sum("cost_usd")).order_by("-edit")
    entries = AuditEntry.objects.select_related("tenant").defer("before", "after").in_bulk(ids)
    return [EditTotal(entries[edit], count, cost) for edit, count, cost in sums]
