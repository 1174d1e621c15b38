"""Redaction of text that arrives in pieces."""

import itertools
import json
import random
from urllib.parse import quote

import pytest

from runtime.security.redaction import MASK, Redactor
from runtime.security.stream_redaction import StreamRedactor

SECRET = 'sk-live/9f3k"Qz71'
# It matches no secret, so it releases the text that is held back.
TERMINATOR = "\n" * 40


def redact_deltas(secrets, deltas):
    stream_redactor = StreamRedactor(Redactor(secrets))
    return [stream_redactor.redact_delta(delta) for delta in deltas]


def split_text(text, offsets):
    return [text[start:end] for start, end in itertools.pairwise([0, *offsets, len(text)])]


def test_every_split_of_a_short_text_is_redacted_like_the_whole():
    text = "aabababab abab"
    for is_split in itertools.product([False, True], repeat=len(text) - 1):
        deltas = split_text(text, itertools.compress(itertools.count(1), is_split))
        assert "".join(redact_deltas(["abababab", "babab ab"], [*deltas, TERMINATOR])) == f"a{MASK}ab{TERMINATOR}"


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_adjacent_and_encoded_secrets_are_redacted_like_the_whole_at_every_split(seed):
    generator = random.Random(seed)
    secrets = [f"a{''.join(generator.choices('ab/é ', k=generator.randint(6, 9)))}b" for _ in range(3)]
    secrets += ["aaaaaaaa", secrets[0][4:] + secrets[1][:6], f"{secrets[2]}b"]
    forms = [*secrets, *map(quote, secrets), *(json.dumps(secret)[1:-1] for secret in secrets)]
    parts = [*forms, *(form[: generator.randrange(len(form))] for form in forms), " ", "a", "."]
    text = "".join([*generator.choices(parts, k=8), secrets[0], *generator.choices(parts, k=2)]) + TERMINATOR * 2
    expected = Redactor(secrets).redact_known_secrets(text)
    assert MASK in expected
    offsets = range(1, len(text))
    random_splits = [sorted(generator.sample(offsets, 20)) for _ in range(20)]
    for split in [offsets, *([offset] for offset in offsets), *random_splits]:
        assert "".join(redact_deltas(secrets, split_text(text, split))) == expected, split


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        (["Hello", ", wor", "ld"], ["Hello", ", wor", "ld"]),
        (["Two boots", "."], ["Two boot", "s."]),
        (["A task", "-force", " met"], ["A ta", "", "sk-force met"]),
        (["Use sk-li", 've/9f3k"Qz71', " now"], ["Use ", "", f"{MASK} now"]),
    ],
)
def test_only_a_suffix_that_may_begin_a_secret_is_held_back(deltas, expected):
    assert redact_deltas([SECRET], deltas) == expected


def test_the_held_back_text_does_not_reveal_whether_a_guess_is_right():
    assert redact_deltas([SECRET], ["Try sk-live/9"]) == redact_deltas([SECRET], ["Try sk-live/8"]) == ["Try "]
