import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.security import secret_patterns
from runtime.security.redaction import MASK, Redactor
from runtime.text.strings import dump_compact_json, truncate_text

fast_settings = settings(derandomize=True, deadline=None)
BODY = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
PREFIXES = "sk- sk-proj- sk-ant-api03- xai- AIza ya29. ghp_ ghs_ github_pat_ glpat- xoxb-1- sk_live_ rk_test_ whsec_"
TOKENS = [
    *(prefix + BODY for prefix in PREFIXES.split()),
    "knv_" + "0f" * 32,
    "AKIA" + "IOSFODNN7EXAMPLE",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("token", TOKENS)
def test_common_tokens_are_masked_by_pattern(token):
    for template in ["{}", "İ said {} twice", '"line\\n{}"', "q=x%20{}&y"]:
        assert Redactor().redact_text(template.format(token)) == template.format(MASK)


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("sent Bearer {} today", "abc123.def-456"),
        ("sent Basic {} today", "dXNlcjpwYXNz"),
        ("postgres://app:{}@db/main", "p@ss:word"),
        ("redis://:{}@cache", "x"),
        ("GET /v1?api_key={}&page=2", "abc"),
        ("export DB_PASSWORD={}\nls", "a,b;c"),
        ("password: {}\nuser: admin", "swordfish"),
        ("Your API key: {}, keep it", "abc123"),
        ("X-Api-Key: {}\r\nHost: a", "abc"),
        ("Authorization: {}\r\nHost: a", "Token abcdef"),
        ("Set-Cookie: {}\nHost: a", "id=1; theme=dark"),
        ("login(token={})", "abc123"),
        ("{{'clientSecret': '{}', 'n': 1}}", "two words"),
        ('{{"password":{},"n":1}}', "1234"),
        ('{{"api_keys": {}, "n": 1}}', '["a", "b"]'),
        ('{{"password": "{}', "cut short"),
        ("{}", f"-----BEGIN PRIVATE KEY-----\n{BODY}"),
    ],
)
def test_only_the_secret_part_is_masked(template, secret):
    assert Redactor().redact_text(template.format(secret)) == template.format(MASK)


@fast_settings
@given(st.text(st.sampled_from("ab \\\"'\n,}é"), min_size=1), st.integers(1, 3))
def test_a_named_value_is_masked_in_nested_json_strings(secret, levels):
    input_text, expected = ({"password": value, "n": "kept"} for value in (secret, MASK))
    for _ in range(levels):
        input_text, expected = json.dumps(input_text), json.dumps(expected)
    assert Redactor().redact_text(input_text) == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"input_tokens": 120, "max_tokens": 500, "next_page_token": "CAoQAA", "token_count": 7}',
        "max_tokens: 500, token count: 12, token: 5, cost_per_token=0.002",
        '{"key": "PROJ-1", "sort_key": "name", "password": null, "has_password": "yes", "author": "x"}',
        "550e8400-e29b-41d4-a716-446655440000 at 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "The secret: always test. Basic understanding of bearer instruments. Basic JavaScript. Tests pass: 12",
        "task-management-for-large-teams-2024 and sk-learn-is-a-nice-library",
        "https://example.com:8080/a@b and mailto:sales@example.com",
        "-----BEGIN PUBLIC KEY-----\nabc\n-----END PUBLIC KEY----- eyJwYWdlIjoyfQ",
        "if password == other: true admin",
    ],
)
def test_ordinary_data_is_unchanged(text):
    assert Redactor(["", "true", "admin"]).redact_text(text) == text


@pytest.mark.parametrize(
    "encode", [str, quote, quote_plus, lambda s: quote(s, safe=""), json.dumps, lambda s: json.dumps(json.dumps(s))]
)
def test_a_known_secret_is_masked_however_it_is_escaped(encode):
    secret = 'correct/horse "bätte\\ry"+'
    assert Redactor([secret]).redact_text(f"<{encode(secret)}>").replace('"', "").replace("\\", "") == f"<{MASK}>"


def test_secrets_are_found_throughout_a_large_text():
    line = "ordinary words " * 100 + "{} password={}\n"
    assert Redactor().redact_text(line.format(TOKENS[0], "abc") * 200) == line.format(MASK, MASK) * 200


def test_overlapping_secrets_are_fully_masked():
    redactor = Redactor(["first-half-shared", "shared-second-half", "Bearer plain-credential"])
    assert redactor.redact_text("a first-half-shared-second-half b plain-credential") == f"a {MASK} b {MASK}"


def test_json_is_masked_by_name_pattern_and_value_in_a_copy():
    ordinary = {
        "usage": {"input_tokens": 5, "token": 3, "nextPageToken": "abc", "secret": False, "password": ""},
        "properties": {"password": {"type": "string"}},
    }
    value = {
        "headers": [{"name": "X-Api-Key", "value": "abc"}, {"Authorization": "abc"}],
        "credentials": {"user": "a"},
        "password": 1234,
        "notes": (f"use {TOKENS[0]}", 12345678),
        "keys": {TOKENS[0]: 1, TOKENS[1]: 2},
        **ordinary,
    }
    assert Redactor(["12345678"]).redact_json(value) == {
        "headers": [{"name": "X-Api-Key", "value": MASK}, {"Authorization": MASK}],
        "credentials": MASK,
        "password": MASK,
        "notes": [f"use {MASK}", MASK],
        "keys": {MASK: 1, f"{MASK} 1": 2},
        **ordinary,
    }
    assert value["password"] == 1234


def test_json_nested_too_deeply_is_masked_whole():
    value = "bottom"
    for _ in range(5_000):
        value = [value]
    assert json.dumps(Redactor().redact_json(value)).strip("[]") == json.dumps(MASK)


@pytest.mark.parametrize("secret", [*TOKENS[-4:], "known-" + "7" * 9_000, "https://u:long-password@host"], ids=len)
def test_a_preview_never_shows_part_of_a_secret_at_the_truncation_point(secret):
    redactor = Redactor(["known-" + "7" * 9_000])
    for lead in ["", TOKENS[0] + "x" * 1_000]:
        for padding in range(1, 100):
            text = f"{lead}{' ' * padding}{secret}{' tail' * 3_000}"
            preview = redactor.preview_text(text, 60)
            assert len(preview) <= 60
            assert preview.endswith("…")
            assert redactor.redact_text(text).startswith(preview[:-1])


def test_a_preview_scans_only_the_beginning(monkeypatch):
    scanned = []
    monkeypatch.setattr(
        secret_patterns, "lowercase_preserving_offsets", lambda text: scanned.append(len(text)) or text.lower()
    )
    assert Redactor().preview_text("word " * 1_000_000, 10) == "word word…"
    assert sum(scanned) < 10_000


@fast_settings
@given(st.text(), st.text(), st.integers(1, 200))
def test_a_short_preview_is_the_redacted_text_shortened(before, after, max_length):
    redactor, text = Redactor(["planted-secret"]), f"{before}planted-secret{after}"
    assert "planted-secret" not in redactor.redact_text(text)
    assert redactor.preview_text(text, max_length) == truncate_text(redactor.redact_text(text), max_length)


_WORDS = st.sampled_from(["password", "name", "value", "note", "", "токен", "a long remark " * 9, *TOKENS[:3]])
_VALUES = st.recursive(_WORDS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(_WORDS, inner))


@fast_settings
@given(st.lists(_VALUES), st.integers(1, 300))
def test_a_json_preview_is_the_beginning_of_the_whole_redaction(value, max_length):
    redacted = Redactor().redact_json(value)
    text = dump_compact_json(redacted)
    assert Redactor().preview_json(value, max_length) == (
        redacted if len(text) <= max_length else truncate_text(text, max_length)
    )


@pytest.mark.parametrize(
    "value", [[{"note": "A remark."}] * 50_000, {"note": "A remark. " * 50_000}], ids=["many", "long"]
)
def test_a_json_preview_scans_little_more_than_it_shows(value, monkeypatch):
    scanned, find_keywords = [], secret_patterns._find_keywords
    monkeypatch.setattr(
        secret_patterns, "_find_keywords", lambda text: scanned.append(len(text)) or find_keywords(text)
    )
    assert len(Redactor().preview_json(value, 4_000)) == 4_000
    assert sum(scanned) < 10_000
