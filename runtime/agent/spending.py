"""One task's budget, stored in its journal so that it still applies after a resume."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from itertools import takewhile

from runtime.agent.journal import CostCharged, Journal, TaskRetried
from runtime.billing.attempts import ModelAttempt
from runtime.billing.cost_estimates import estimate_cost, get_default_profile
from runtime.budget import ZERO, BudgetLimit, CostEstimate, Ledger, Reservation


def spent(journal: Journal) -> Decimal:
    """Return the cost so far, in USD, of a task that was started with `run_agent`, with all its retries."""
    return sum((entry.usd for entry in journal.entries() if isinstance(entry, CostCharged)), ZERO)


def _estimate_probable_cost(reservation: Reservation) -> Decimal:
    if not (metrics := reservation.estimate.cache_metrics):
        return reservation.amount
    cost = estimate_cost(reservation.estimate.model, metrics, reservation.output_tokens, get_default_profile(metrics))
    return min(cost, reservation.amount)


class TaskBudgetLedger:
    """A ledger that enforces one task's `limit` and delegates to `ledger`, whose own limit also applies."""

    def __init__(self, limit: Decimal, journal: Journal, ledger: Ledger) -> None:
        entries_since_retry = takewhile(lambda entry: not isinstance(entry, TaskRetried), reversed(journal.entries()))
        charges = [entry for entry in entries_since_retry if isinstance(entry, CostCharged)]
        spent_usd = sum((charge.usd for charge in charges), ZERO)
        held_usd = sum((charge.held_usd for charge in charges), ZERO)
        self._budget_limit = BudgetLimit("The task's budget", limit, spent_usd, held=held_usd)
        self._journal = journal
        self._ledger = ledger

    def reserve(self, estimate: CostEstimate) -> Reservation:
        task_reservation = estimate.build_reservation([self._budget_limit])
        reservation = self._ledger.reserve(
            replace(task_reservation.estimate, max_output_tokens=task_reservation.output_tokens)
        )
        probable_cost = _estimate_probable_cost(reservation)
        try:
            # Charged before it is sent, so that the budget holds the worst case if the process does not survive.
            self._record_charge(probable_cost, reservation.amount - probable_cost)
        except BaseException:
            self._ledger.settle(reservation, ModelAttempt(estimate.model.id, estimate.model.provider), lambda: None)
            raise
        return replace(reservation, estimate=replace(estimate, effort=reservation.estimate.effort))

    def settle(self, reservation: Reservation, attempt: ModelAttempt, store_reply: Callable[[], None]) -> None:
        def store_reply_and_charge() -> None:
            store_reply()
            probable_cost = _estimate_probable_cost(reservation)
            self._record_charge(attempt.cost - probable_cost, attempt.held - (reservation.amount - probable_cost))

        self._ledger.settle(reservation, attempt, store_reply_and_charge)

    def _record_charge(self, usd: Decimal, held_usd: Decimal) -> None:
        self._journal.append(CostCharged(usd, held_usd))
        previous = self._budget_limit
        self._budget_limit = replace(previous, spent=previous.spent + usd, held=previous.held + held_usd)
