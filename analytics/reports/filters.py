"""Validates the query strings of the consoles and the report endpoints."""

from datetime import date, timedelta
from functools import cached_property
from typing import Any
from uuid import UUID

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils import timezone

from agents.models import Agent
from analytics.models import DayTotal, LlmCall
from analytics.models.ledger import GATEWAY_PHASE
from analytics.reports.selection import CallSelection
from common.forms import LengthLimitedForm
from runtime.catalogue import load_catalogue
from runtime.policy import PHASES
from runtime.text.strings import truncate_text
from tenants.models import Tenant

DEFAULT_DAYS = 30
MAX_DAYS = 366


def quote_value(value: object) -> str:
    return f"'{truncate_text(str(value), 80)}'"


class DayField(forms.Field):
    def to_python(self, value: Any) -> date | None:
        try:
            day = date.fromisoformat(value) if value else None
        except ValueError:
            raise ValidationError(f"{quote_value(value)} is not a date. Write it as YYYY-MM-DD.") from None
        if day and not 2000 <= day.year < 3000:
            raise ValidationError(f"{quote_value(value)} is not between the years 2000 and 2999.")
        return day


class IdField(forms.Field):
    def to_python(self, value: Any) -> UUID | None:
        try:
            return UUID(value) if value else None
        except ValueError:
            raise ValidationError(f"{quote_value(value)} is not an id.") from None


class ReportFilters(LengthLimitedForm, forms.Form):
    """Validates a report's query string. After `is_valid()`, `selection` identifies the calls. An unknown parameter is
    an error.

    The `tenant` argument restricts the selection to that tenant, overriding the query string.
    """

    start = DayField(required=False)
    end = DayField(required=False)
    tenant = IdField(required=False)
    agent = IdField(required=False)
    model = forms.CharField(required=False)
    phase = forms.CharField(required=False)
    # Presentation options, which do not affect `selection`.
    sort = forms.CharField(required=False)
    page = forms.IntegerField(required=False, min_value=1, max_value=10**9)
    format = forms.ChoiceField(required=False, choices=[("csv", "csv")])

    max_period_days: int | None = MAX_DAYS

    def __init__(self, data: QueryDict, *, tenant: Tenant | None = None) -> None:
        super().__init__(data)
        self._query, self._tenant = data, tenant

    @property
    def selection(self) -> CallSelection:
        data = self.cleaned_data
        return CallSelection(
            data["start"], data["end"], data["tenant"], data["agent"], data["model"] or None, data["phase"] or None
        )

    @property
    def error_lines(self) -> list[str]:
        """One line per error, prefixed with the filter's name."""
        return [
            str(error) if name == "__all__" else f"{name}: {error}"
            for name, errors in self.errors.items()
            for error in errors
        ]

    @cached_property
    def _recorded_model_phases(self) -> set[tuple[str, str]]:
        recent = LlmCall.objects.filter(rolled_up=False).values_list("model", "phase")
        return set(DayTotal.objects.values_list("model", "phase").union(recent))

    @property
    def models(self) -> list[str]:
        return sorted({model for model, _ in self._recorded_model_phases})

    @property
    def phases(self) -> list[str]:
        return sorted({phase for _, phase in self._recorded_model_phases}.union(PHASES, (GATEWAY_PHASE, "embedding")))

    def clean_tenant(self) -> UUID | None:
        if self._tenant:
            return self._tenant.pk
        tenant: UUID | None = self.cleaned_data["tenant"]
        if tenant and not Tenant.objects.filter(pk=tenant).exists():
            raise ValidationError(f"No organisation has the id {tenant}.")
        return tenant

    def clean_agent(self) -> UUID | None:
        """Validate the agent and set `tenant` to its owner, because the ledger and rollups are indexed by it."""
        agent: UUID | None = self.cleaned_data["agent"]
        if agent:
            tenant = self.cleaned_data.get("tenant")
            owner = Agent.with_deleted.filter(pk=agent).values_list("tenant_id", flat=True).first()
            if owner is None or tenant not in (None, owner):
                raise ValidationError(f"No agent {'of this organisation ' if tenant else ''}has the id {agent}.")
            self.cleaned_data["tenant"] = owner
        return agent

    def clean_model(self) -> str:
        model: str = self.cleaned_data["model"]
        if model and model not in self.models and model not in load_catalogue(settings.KERNOVA_MODELS_FILE).models:
            raise ValidationError(f"No model is named {quote_value(model)}.")
        return model

    def clean_phase(self) -> str:
        phase: str = self.cleaned_data["phase"]
        if phase and phase not in self.phases:
            raise ValidationError(f"{quote_value(phase)} is not one of {', '.join(self.phases)}.")
        return phase

    def clean(self) -> None:
        for name, values in self._query.lists():
            if name not in self.fields:
                self.add_error(None, f"There is no filter named {quote_value(name)}.")
            elif len(values) > 1:
                self.add_error(name, "Give this filter once.")
        if "start" in self.cleaned_data and "end" in self.cleaned_data:
            self._clean_period()

    def _clean_period(self) -> None:
        data = self.cleaned_data
        end = data["end"] = data["end"] or timezone.now().date()
        start = data["start"] = data["start"] or self.get_default_start(end)
        if start > end:
            self.add_error("start", f"The period starts on {start}, after its end on {end}.")
        elif self.max_period_days and (end - start).days >= self.max_period_days:
            self.add_error("start", f"From {start} to {end} is longer than {self.max_period_days} days.")

    def get_default_start(self, end: date) -> date:
        return end - timedelta(DEFAULT_DAYS - 1)
