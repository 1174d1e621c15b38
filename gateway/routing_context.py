"""What a gateway call runs under: its agent's routing policy, the tenant's router, and the budgets."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from uuid import UUID

from agents import round_sql
from agents.execution.journal import PausedByStaff
from analytics.ledger.reservations import DatabaseLedger
from analytics.ledger.scope import BudgetScope
from analytics.models import LlmCall
from common.database import release_connection
from common.sql import fetch_rows
from gateway.errors import Paused, UnknownModel
from routing.catalogue import get_tenant_router
from routing.policies import parse_stored_policy
from runtime.billing.attempts import ModelAttempt
from runtime.budget import BudgetLimit, CostEstimate, Reservation
from runtime.catalogue.pricing import LongCache
from runtime.policy import RoutingPolicy
from runtime.router import Router, Terms
from tenants.models import Tenant


@dataclass(frozen=True)
class RoutingContext:
    scope: BudgetScope
    role: str
    policy: RoutingPolicy
    # By model id: the cache lifetime that has been cheapest for the agent's gateway calls.
    measured_long_cache: dict[str, LongCache]
    router: Router

    def build_terms[ReplyT](self, cancellation: threading.Event) -> Terms[ReplyT]:
        ledger = _RequestLedger(self.scope, self.policy.get_budget_usd(self.router.catalogue))
        return Terms(
            ledger,
            tenant=str(self.scope.tenant_id),
            before_wait=release_connection,
            cancellation=cancellation,
            stores_error_text=False,
        )


def load_routing_context(tenant: Tenant, agent_name: str, user: str, request_id: str) -> RoutingContext:
    """Raises `UnknownModel` or `Paused`."""
    if not (rows := fetch_rows(round_sql.select_gateway_agent(tenant.pk, agent_name))):
        raise UnknownModel(agent_name)
    stored_id, role, is_paused, policy_json, version = rows[0][:5]
    if is_paused or tenant.paused:
        raise Paused
    agent_id, policy = UUID(str(stored_id)), parse_stored_policy(policy_json or "{}")
    return RoutingContext(
        BudgetScope(tenant.pk, agent_id, end_user=user, policy_version=version or 0, request_id=request_id),
        role,
        policy,
        {model_id: long_cache for *_, model_id, long_cache in rows if model_id},
        get_tenant_router(tenant.pk, agent_id, policy.named_models),
    )


class _RequestLedger(DatabaseLedger):
    """Also holds the attempts of one request within `budget_usd`, the policy's budget for one task."""

    def __init__(self, scope: BudgetScope, budget_usd: Decimal) -> None:
        super().__init__(scope)
        self._budget = BudgetLimit("The request's budget", budget_usd)
        self._previous_call_id: int | None = None
        self._is_user_erased = False

    def reserve(self, estimate: CostEstimate) -> Reservation:
        self._detect_user_erasure()
        if self._is_user_erased:
            estimate = replace(estimate, cache_metrics=None)
        affordable = estimate.build_reservation([self._budget])
        try:
            return super().reserve(replace(affordable.estimate, max_output_tokens=affordable.output_tokens))
        except PausedByStaff:
            raise Paused from None

    def settle(self, reservation: Reservation, attempt: ModelAttempt, store_reply: Callable[[], None]) -> None:
        budget, self._previous_call_id = self._budget, reservation.id
        self._budget = replace(budget, spent=budget.spent + attempt.cost, held=budget.held + attempt.held)
        super().settle(reservation, attempt, store_reply)

    def _detect_user_erasure(self) -> None:
        """Drop the identifiers that an erasure has cleared from the previous attempt, so no fallback stores them."""
        if not (self._scope.end_user and self._previous_call_id):
            return
        if LlmCall.objects.filter(pk=self._previous_call_id, end_user="").exists():
            self._scope, self._is_user_erased = replace(self._scope, end_user="", request_id=""), True
