import json
import uuid
from pathlib import Path

import pytest

from runtime.simulator import PROVIDERS, tokens
from runtime.text.tokens import count_tokens

SAMPLES = {
    "prose": "The quarterly review found that returning customers don't read the newsletter, but they do buy. " * 30,
    "json": json.dumps([{"sku": f"A-{n}", "price": n * 1.37, "tags": ["new", None]} for n in range(80)]),
    "code": Path(tokens.__file__).read_text(),
    "ids": " ".join(str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(80)),
    "cjk": "東京の倉庫には在庫が十分にあります。请在周五之前确认订单。재고를 확인해 주세요." * 30,
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_provider_counts_differently_and_within_thirty_percent(kind):
    budgeted = count_tokens(SAMPLES[kind])
    counts = {tokens.count_tokens(provider, SAMPLES[kind]) for provider in PROVIDERS}
    assert len(counts - {budgeted}) == len(PROVIDERS)
    assert 0.7 * budgeted <= min(counts) < budgeted < max(counts) <= 1.3 * budgeted
