"""Parses localised prices such as 1,234.50, 1.234,50 €, CHF 1'234.50, 39,- and 3.99E+01."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from agents.records.importing.cells import NumberCell
from agents.records.importing.errors import quote_value
from common.errors import ApiError

# fmt: off
_CURRENCIES_BY_SYMBOL = {
    "$": ("USD", "CAD", "AUD", "NZD", "SGD", "HKD", "TWD", "MXN", "ARS", "CLP", "COP"),
    "¥": ("JPY", "CNY"), "￥": ("JPY", "CNY"), "kr": ("SEK", "NOK", "DKK", "ISK"), "kr.": ("DKK", "ISK", "NOK", "SEK"),
    "€": ("EUR",), "£": ("GBP",), "₹": ("INR",), "₩": ("KRW",), "₺": ("TRY",), "₽": ("RUB",), "₪": ("ILS",),
    "₴": ("UAH",), "₫": ("VND",), "₱": ("PHP",), "฿": ("THB",), "₦": ("NGN",), "zł": ("PLN",), "Kč": ("CZK",),
    "Ft": ("HUF",), "Fr.": ("CHF",), "R$": ("BRL",), "US$": ("USD",), "C$": ("CAD",), "CA$": ("CAD",),
    "A$": ("AUD",), "AU$": ("AUD",), "NZ$": ("NZD",), "HK$": ("HKD",), "S$": ("SGD",),
}
# fmt: on
DOLLAR_CURRENCIES = _CURRENCIES_BY_SYMBOL["$"]
# The codes accepted next to a price, where other capitals may be PCS or VAT. A currency column accepts any code.
_CURRENCY_CODES = {
    *chain(*_CURRENCIES_BY_SYMBOL.values()),
    "AED",
    "EGP",
    "IDR",
    "KES",
    "MYR",
    "PEN",
    "PKR",
    "RON",
    "SAR",
    "ZAR",
}
CURRENCY_PATTERN = "|".join(map(re.escape, sorted([*_CURRENCIES_BY_SYMBOL, *_CURRENCY_CODES], key=len, reverse=True)))
_PRICE = re.compile(
    rf"(?:({CURRENCY_PATTERN})\s?)?(-?[0-9.,](?:[0-9.,'’\s]{{0,30}}[0-9])?)(?:\s?({CURRENCY_PATTERN}))?"
)
_SCIENTIFIC = re.compile(r"-?[0-9]{1,15}(?:([.,])[0-9]{1,20})?[Ee][+-]?[0-9]{1,2}")
_DASH_FOR_ZERO_CENTS = re.compile(r"(?<=[0-9][.,])[-–]{1,2}(?![0-9])")


def _compile_number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    # Two-digit groups are the Indian numbering system.
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}'’\s][0-9]{{3}})+|[1-9][0-9]?(?:{re.escape(group)}[0-9]{{2}})+,[0-9]{{3}}"
    return re.compile(rf"(-?(?:{grouped}|[0-9]*))(?:[{decimal}]([0-9]+))?")


_NUMBER_PATTERNS = {"point": _compile_number_pattern(".", ","), "comma": _compile_number_pattern(",", ".")}


class ParsedPrice(NamedTuple):
    amount: str
    symbol: str


@lru_cache(256)
def extract_currency_symbol(number_format: str) -> str:
    """Return the currency symbol in `number_format`. Excel writes [$€-407] for a currency and [$-407] for a locale."""
    visible_format = re.sub(r"\[[^\]]*\]|_.|\\", "", number_format)
    match = re.search(r"\[\$([^\]-]+)", number_format) or re.search(
        rf"(?<![A-Za-z])({CURRENCY_PATTERN})(?![A-Za-z])", visible_format
    )
    return match[1].strip() if match else ""


@lru_cache(10_000)
def _parse_amounts(text: str) -> tuple[Mapping[str, str], str]:
    """Return the amount under each decimal mark with which `text` parses, and the currency symbol."""
    if scientific := _SCIENTIFIC.fullmatch(text):
        # A mantissa has no thousands mark, so its one mark is the decimal mark.
        marks = {".": ["point"], ",": ["comma"]}.get(scientific[1], ["point", "comma"])
        return dict.fromkeys(marks, f"{Decimal(text.replace(',', '.')).normalize():f}"), ""
    match = _PRICE.fullmatch(_DASH_FOR_ZERO_CENTS.sub("00", text))
    if not match or (match[1] and match[3]):
        return {}, ""
    amounts = {
        mark: re.sub(r"[^-0-9]", "", number[1]) + (f".{number[2].rstrip('0') or 0}" if number[2] else "")
        for mark, pattern in _NUMBER_PATTERNS.items()
        if (number := pattern.fullmatch(match[2]))
    }
    return amounts, match[1] or match[3] or ""


def detect_decimal_mark(prices: Iterable[str]) -> str:
    """Return the decimal mark of the unambiguous `prices`, or an empty string unless there is exactly one."""
    candidate_amounts = (_parse_amounts(text)[0] for text in set(prices) if not isinstance(text, NumberCell))
    marks = {mark for amounts in candidate_amounts if len(amounts) == 1 for mark in amounts}
    return marks.pop() if len(marks) == 1 else ""


def parse_price(text: str, mark: str) -> ParsedPrice:
    if isinstance(text, NumberCell):
        return ParsedPrice(str(text), text.symbol)
    amounts, symbol = _parse_amounts(text)
    if not amounts:
        raise ApiError(f"The price {quote_value(text)} is not a number. Write it like 1234.50, or leave it empty.")
    if mark and mark not in amounts:
        raise ApiError(f"The price {quote_value(text)} does not have a decimal {mark}. Correct it, or change decimal.")
    if not mark and len(set(amounts.values())) > 1:
        meanings = f"{amounts['point']} with a decimal point, but {amounts['comma']} with a decimal comma"
        raise ApiError(f"The price {quote_value(text)} is {meanings}. Set decimal to point or comma.")
    return ParsedPrice(amounts[mark] if mark else next(iter(amounts.values())), symbol)


def resolve_currency(symbols: Iterable[str], default: str) -> str:
    """Return the currency that is consistent with all of `symbols`, or "$" for a bare dollar sign."""
    present_symbols = [symbol for symbol in symbols if symbol]
    if not present_symbols:
        return default
    candidates = set.intersection(
        *(set(_CURRENCIES_BY_SYMBOL.get(symbol) or [symbol.upper()]) for symbol in present_symbols)
    )
    if not candidates:
        raise ApiError(
            f"The currencies {' and '.join(map(quote_value, present_symbols))} disagree. Correct one of them."
        )
    if len(candidates) == 1:
        return candidates.pop()
    if default in candidates:
        return default
    if present_symbols[0] == "$":
        return "$"
    raise ApiError(
        f"{quote_value(present_symbols[0])} may be {' or '.join(sorted(candidates))}. Set currency to one of them."
    )
