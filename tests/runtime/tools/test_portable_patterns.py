import re
import warnings

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.tools.portable_patterns import build_portable_pattern


@pytest.mark.parametrize(
    "pattern", [r"^[a-zA-Z0-9_-]{1,64}$", r"^\d{4}-\d\d(?:-\d\d)?$", r"^[^\s/]+\.(png|jpe?g)$", r"^[\w.-]+\$$", ".*"]
)
def test_an_anchored_portable_pattern_is_unchanged(pattern):
    assert build_portable_pattern(pattern) == pattern


@pytest.mark.parametrize(
    "pattern",
    [
        r"\p{L}",
        r"[\P{Cc}]",
        "(?=a)",
        "(?<!a)b",
        r"(a)\1",
        "(?<n>a)",
        "(?i)a",
        r"\ba",
        r"[\w-.]",
        "[^]",
        "[[]",
        "(^|/)a",
    ],
)
def test_unsupported_syntax_is_not_offered(pattern):
    assert build_portable_pattern(pattern) is None


TOKENS = ["a", "b", "-", "^", "$", "|", "(", "(?:", ")", "[", "]", "[a-b]", "*", "?", "{2}", ".", r"\w", r"\$", r"\."]


@settings(max_examples=500, derandomize=True)
@given(st.lists(st.sampled_from(TOKENS), max_size=6).map("".join), st.text("ab-$.", max_size=4))
def test_a_full_match_of_the_portable_pattern_equals_a_search_for_the_original(pattern, text):
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except jsonschema_rs.ValidationError:
        return
    if (portable := build_portable_pattern(pattern)) is not None:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            assert bool(re.fullmatch(portable, text)) == bool(re.search(pattern, text))
