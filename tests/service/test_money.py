from decimal import Decimal

import pytest
from django.db.models import F, Sum
from django.forms import modelform_factory

from common.money import cast_to_money, to_money_expression
from runtime.catalogue.pricing import format_usd
from tenants.models import Tenant
from tests.service.factories import TenantFactory

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("amount", ["0", "100", "0.000000000001", "8999999.999999999999"])
def test_an_amount_round_trips_exactly(amount):
    TenantFactory(daily_cap_usd=Decimal(amount))
    assert format_usd(Tenant.objects.get(daily_cap_usd=Decimal(amount)).daily_cap_usd) == amount


def test_an_amount_below_the_smallest_unit_is_rounded_up():
    TenantFactory(daily_cap_usd=Decimal("1e-15"))
    assert Tenant.objects.get().daily_cap_usd == Decimal("1e-12")


def test_sums_and_arithmetic_are_exact():
    TenantFactory.create_batch(3, daily_cap_usd=Decimal("0.1"), monthly_cap_usd=1)
    Tenant.objects.update(daily_cap_usd=F("daily_cap_usd") + to_money_expression(Decimal("0.200000000001")))
    assert Tenant.objects.aggregate(total=Sum("daily_cap_usd")) == {"total": Decimal("0.900000000003")}
    rows = Tenant.objects.annotate(remaining=cast_to_money(F("monthly_cap_usd") - F("daily_cap_usd")))
    assert rows.first().remaining == Decimal("0.699999999999")
    assert (rows.filter(remaining__gte=Decimal("0.7")).count(), rows.filter(remaining__lt=Decimal("0.7")).count()) == (
        0,
        3,
    )


@pytest.mark.parametrize(
    ("value", "is_valid"), [("12.5", True), ("-1", False), ("9000001", False), ("NaN", False), ("1e-13", False)]
)
def test_a_form_takes_dollars(tenant, value, is_valid):
    form = modelform_factory(Tenant, fields=["daily_cap_usd"])({"daily_cap_usd": value}, instance=tenant)
    assert form.is_valid() is is_valid
    assert tenant.daily_cap_usd == (Decimal(value) if is_valid else 100)
