"""The daily cap on each end user's spend. A scope without a user adds no statement."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from django.utils import timezone

from agents import round_sql
from analytics.ledger.scope import BudgetScope
from common.money import from_money_units
from common.sql import Rows, Statement
from runtime.budget import BudgetLimit


def build_user_cap_reads(scope: BudgetScope) -> list[Statement]:
    """Return the reads for `parse_user_caps`. Run them under the lock of the tenant's spend counter."""
    return [round_sql.select_user_cap(scope.tenant_id, scope.user, timezone.now().date())] if scope.user else []


def parse_user_caps(results: Sequence[Rows]) -> list[BudgetLimit]:
    return [BudgetLimit("The user's daily cap", *map(from_money_units, row)) for rows in results for row in rows]


def build_user_charges(scope: BudgetScope, charge: Mapping[str, Any], day: date) -> list[Statement]:
    """Spend is counted even without a cap, so that a new cap covers the whole day."""
    return [round_sql.charge_user(scope.task.pk if scope.task else None, charge, day)] if scope.user else []
