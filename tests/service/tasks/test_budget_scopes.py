"""Reservations that belong to no task, and reservations that expire."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from agents.execution.journal import PausedByStaff
from agents.models import Task
from analytics.ledger.abandoned import settle_abandoned_calls
from analytics.ledger.reservations import EXPIRY_MARGIN, DatabaseLedger
from analytics.ledger.scope import BudgetScope
from analytics.misses.job import diagnose_calls
from analytics.models import DayTotal, LlmCall, SpendCounter
from analytics.reports.rollup import roll_up_calls
from routing.catalogue import get_router
from runtime.budget import BudgetBusy, CostEstimate
from runtime.catalogue import load_catalogue
from runtime.messages import UserMessage
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.router import Terms
from tenants.models import Tenant
from tests.service.engine import claim_next_task

MODEL_ID = "claude-sonnet-5"


@pytest.fixture
def ledger(agent):
    return DatabaseLedger(BudgetScope(agent.tenant_id, agent.pk))


@pytest.fixture
def cost_estimate():
    return CostEstimate(load_catalogue().models[MODEL_ID], "loop", 1_000, 100, 100, timeout_seconds=60)


def test_a_call_without_a_task_is_charged_to_its_tenant_and_reported(ledger, simulator, api):
    request = ModelRequest((UserMessage("Hello."),))

    assert get_router().complete(request, Chain((MODEL_ID,)), Terms(ledger)).success

    call, counter = LlmCall.objects.get(), SpendCounter.objects.get()
    assert (call.task, call.status, counter.reserved_usd) == (None, "succeeded", 0)
    assert call.cost_usd == counter.day_usd == simulator.bill > 0
    usage = api.get("/api/v1/usage").json()
    diagnose_calls(load_catalogue())
    assert (roll_up_calls(), DayTotal.objects.count()) == (1, 1)
    assert api.get("/api/v1/usage").json() == usage


def test_the_tenants_cap_and_pause_apply_without_a_task(ledger, cost_estimate):
    Tenant.objects.update(daily_cap_usd=cost_estimate.compute_max_cost(100) * Decimal("1.5"))
    ledger.reserve(cost_estimate)

    with pytest.raises(BudgetBusy):
        ledger.reserve(cost_estimate)
    Tenant.objects.update(paused=True)
    with pytest.raises(PausedByStaff):
        ledger.reserve(cost_estimate)


@pytest.mark.parametrize("has_task", [False, True])
def test_a_reservation_is_settled_only_once_it_has_expired(ledger, cost_estimate, api, has_task):
    if has_task:
        api.post("/api/v1/tasks", {"goal": "Go."})
        ledger = DatabaseLedger(BudgetScope.from_task(claim_next_task()))
        Task.objects.update(budget_usd=1)
    reservation = ledger.reserve(cost_estimate)

    settle_abandoned_calls(load_catalogue)
    call = LlmCall.objects.get()
    assert (call.status, roll_up_calls()) == ("reserved", 0)
    assert call.expires_at == call.created_at + timedelta(seconds=60) + EXPIRY_MARGIN

    LlmCall.objects.update(expires_at=timezone.now())
    settle_abandoned_calls(load_catalogue)
    counter = SpendCounter.objects.get()
    assert (LlmCall.objects.get().reason, counter.reserved_usd) == ("worker_lost", 0)
    assert counter.day_usd + counter.day_held_usd == reservation.amount
