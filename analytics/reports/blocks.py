"""Aligned blocks of days, so that a long period needs only about a dozen rollup rows per agent and model."""

from collections import defaultdict
from datetime import date, timedelta

from django.db.models import F, Q
from django.db.models.lookups import GreaterThan

BLOCK_LENGTHS_DAYS = (16, 4, 1)
# Fits in a 64-bit column.
_DAYS_PER_BITMASK = 60


def list_blocks_containing(day: date) -> list[tuple[int, date]]:
    """Return the length and first day of each block that contains `day`."""
    return [(length, day - timedelta(day.toordinal() % length)) for length in BLOCK_LENGTHS_DAYS]


def build_block_filter(start: date, end: date) -> Q:
    """Return a filter for the fewest blocks that exactly cover `start` to `end`."""
    first_days = defaultdict(list)
    while start <= end:
        length = next(
            size for size in BLOCK_LENGTHS_DAYS if start.toordinal() % size == 0 and (end - start).days + 1 >= size
        )
        first_days[length].append(start)
        start += timedelta(length)
    return Q(*(Q(days=length, day__in=days) for length, days in first_days.items()), _connector=Q.OR)


def get_day_bit(day: date) -> tuple[date, int]:
    """Return the first day of the bitmask that covers `day`, and the bit for `day` in it."""
    offset = day.toordinal() % _DAYS_PER_BITMASK
    return day - timedelta(offset), 1 << offset


def build_days_sent_filter(start: date, end: date) -> Q:
    """Return a filter for rows whose `days_sent` includes a day from `start` to `end`."""
    masks: dict[date, int] = defaultdict(int)
    for offset in range((end - start).days + 1):
        first_day, bit = get_day_bit(start + timedelta(offset))
        masks[first_day] |= bit
    conditions = (Q(GreaterThan(F("days_sent").bitand(mask), 0), day=first_day) for first_day, mask in masks.items())
    return Q(*conditions, _connector=Q.OR) & Q(day__in=masks)
