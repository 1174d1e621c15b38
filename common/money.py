"""US dollars, stored as whole numbers of 1e-12 USD because SQLite keeps decimals as floats."""

from decimal import ROUND_CEILING, Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, overload

from django import forms
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

DECIMAL_PLACES = 12
_UNITS_PER_USD = 10**DECIMAL_PLACES
# A signed 64-bit column ends at about 9.2 million dollars.
MAX_USD = Decimal(9_000_000)

if TYPE_CHECKING:
    _Column = models.Field[Any, Any]
else:
    _Column = models.BigIntegerField


def to_money_units(amount: Decimal) -> int:
    """Convert USD to the stored whole number, rounding up."""
    return int(amount.scaleb(DECIMAL_PLACES).to_integral_value(ROUND_CEILING))


@overload
def from_money_units(units: int) -> Decimal: ...
@overload
def from_money_units(units: None) -> None: ...
def from_money_units(units: int | None) -> Decimal | None:
    """Convert a stored whole number to USD."""
    return None if units is None else Decimal(units) / _UNITS_PER_USD


class MoneyField(_Column):
    """A `Decimal` in Python, filters and forms. Anything finer than 1e-12 USD rounds up."""

    if TYPE_CHECKING:
        _pyi_private_set_type: Decimal | int | models.Expression | models.F
        _pyi_private_get_type: Decimal

    default_validators = [MinValueValidator(Decimal(0)), MaxValueValidator(MAX_USD)]

    def from_db_value(self, value: int | None, *_: Any) -> Decimal | None:
        return from_money_units(value)

    def to_python(self, value: Any) -> Decimal | None:
        try:
            return None if value is None else Decimal(str(value))
        except InvalidOperation:
            raise ValidationError("Enter an amount in US dollars.", code="invalid") from None

    def get_prep_value(self, value: Any) -> int | None:
        amount = self.to_python(value)
        return None if amount is None else to_money_units(amount)

    def formfield(self, *_: Any, **kwargs: Any) -> Any:
        options: dict[str, Any] = {"decimal_places": DECIMAL_PLACES, "min_value": 0, "max_value": MAX_USD}
        return super().formfield(form_class=forms.DecimalField, **options | kwargs)


def to_money_expression(amount: Decimal | int) -> models.Value:
    """Return `amount` for SQL arithmetic, such as `F("cost_usd") + to_money_expression(cost)`. A bare number would not
    be scaled.
    """
    return models.Value(amount, output_field=MoneyField())


def cast_to_money(expression: models.Expression | models.F) -> models.Expression:
    """Read the result of SQL arithmetic as USD: `annotate(remaining=cast_to_money(F("cap") - F("spent")))`."""
    return models.ExpressionWrapper(expression, output_field=MoneyField())
