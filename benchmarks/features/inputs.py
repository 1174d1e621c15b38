"""Generated text in three writing systems, and the data sizes at ten times the usual scale."""

import json
import random
from functools import cache
from itertools import accumulate

LARGE_SIZES = {
    "organisations": 200,
    "agents": 2_000,
    "tasks": 1_000_000,
    "queued tasks": 10_000,
    "audit entries": 500_000,
    "deliveries": 200_000,
    "calls": 100_000,
    "approvals": 50_000,
    "products": 100_000,
    "memories": 20_000,
    "documents": 200,
    "document characters": 100_000,
    "events": 10_000,
    "tools": 5_000,
    "rounds": 200,
    "result bytes": 10_000_000,
    "body bytes": 4_800_000,
    "argument bytes": 100_000,
}
_SYLLABLES = (
    [start + vowel for start in "bdfgklmnprstv" for vowel in "aeiouéö"],
    [start + vowel for start in "бвгдклмнпрст" for vowel in "аеиоу"],
    [chr(code) for code in range(0x4E00, 0x5600)],
)


def get_sizes(scale):
    """Return the data sizes at `scale`, which is 1 for the usual size and 10 for the large one."""
    return {name: int(size * scale / 10) for name, size in LARGE_SIZES.items()}


@cache
def generate_phrases(count, seed=0):
    """Generate `count` phrases of six Zipf-distributed words. One in ten is Cyrillic, and one in ten Chinese."""
    rng = random.Random(seed)
    languages = [["".join(rng.choices(parts, k=rng.randint(2, 4))) for _ in range(8_000)] for parts in _SYLLABLES]
    weights = list(accumulate(1 / rank for rank in range(1, 8_001)))
    scripts = rng.choices(range(3), [8, 1, 1], k=count)
    return [
        ("" if script == 2 else " ").join(rng.choices(languages[script], cum_weights=weights, k=6))
        for script in scripts
    ]


def generate_orders(byte_count):
    """Generate orders of about `byte_count` bytes as JSON, in many small values."""
    rows, notes = [], generate_phrases(2_000, seed=1)
    while byte_count > 0:
        number = len(rows)
        line = {"sku": f"AB-{number * 7}", "count": number % 9, "price": number / 4}
        rows.append({"id": number, "note": notes[number % len(notes)], "paid": True, "lines": [line]})
        byte_count -= len(json.dumps(rows[-1], ensure_ascii=False).encode()) + 2
    return {"orders": rows}
