import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.text.input_errors import InvalidInput
from runtime.tools.policy import (
    ApprovalRules,
    PolicyDenial,
    PolicyLayer,
    ToolPolicy,
    filter_allowed_names,
    find_policy_denial,
    is_allowed,
)


def build_layers(**policies):
    return [PolicyLayer(name, ToolPolicy.parse(policy)) for name, policy in policies.items()]


def test_each_layer_narrows_what_the_one_before_allowed():
    stack = build_layers(
        everywhere={"allow": ["*"]},
        production={"deny": ["exec", "delete"]},
        role={"allow": ["read", "search", "email"]},
    )
    assert filter_allowed_names(["read", "write", "exec", "search", "delete", "email"], stack) == [
        "read",
        "search",
        "email",
    ]
    assert is_allowed("exec", stack) is False


def test_a_denial_names_its_layer_and_pattern():
    stack = build_layers(platform={"deny": ["github_delete_*"]}, agent={"allow": ["http-fetch", "github_*"]})
    assert filter_allowed_names(["http-fetch", "github_create_issue"], stack) == ["http-fetch", "github_create_issue"]
    assert find_policy_denial(["github_delete_repo"], stack).message == "The platform policy denies 'github_delete_*'."
    assert find_policy_denial(["shell-exec"], stack) == PolicyDenial("agent", None)


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("github_*", ["github_pr"]), ("*_admin", ["db_admin"]), ("*", ["github_pr", "db_admin", "GitHub_pr"]), ("db", [])],
)
def test_globs_match_whole_names_case_sensitively(pattern, matched):
    assert (
        filter_allowed_names(["github_pr", "db_admin", "GitHub_pr"], build_layers(agent={"allow": [pattern]}))
        == matched
    )


def test_either_name_can_allow_a_tool_and_a_deny_on_either_wins():
    names = ("github_create_issue", "create_issue")
    for allowed_name, denied_name in (names, names[::-1]):
        assert find_policy_denial(names, build_layers(agent={"allow": [allowed_name]})) is None
        assert find_policy_denial(
            names, build_layers(agent={"allow": [allowed_name], "deny": [denied_name]})
        ) == PolicyDenial("agent", denied_name)


@pytest.mark.parametrize(("policy", "result"), [(None, True), ({}, True), ({"deny": []}, True), ({"allow": []}, False)])
def test_no_allow_list_is_no_limit_and_an_empty_one_allows_nothing(policy, result):
    assert is_allowed("read", build_layers(agent=policy)) is result


@given(st.lists(st.text("ab*?[]!.|(\\-", min_size=1, max_size=6), max_size=4), st.text("ab.|(\n", max_size=4))
def test_a_compiled_list_agrees_with_its_patterns_one_by_one(patterns, name):
    expected = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    assert is_allowed(name, build_layers(agent={"allow": patterns})) is expected
    assert is_allowed(name, build_layers(agent={"deny": patterns})) is not expected


def test_a_pattern_with_many_wildcards_does_not_backtrack_exponentially():
    assert not is_allowed("a" * 128, build_layers(agent={"allow": ["*a" * 90 + "b"]}))


@pytest.mark.parametrize(
    ("policy", "path"),
    [
        ([], ""),
        ({"allow": "read"}, "allow"),
        ({"alow": []}, "alow"),
        ({"deny": ["a", 3]}, "deny[1]"),
        ({"deny": [""]}, "deny[0]"),
        ({"deny": ["a" * 201]}, "deny[0]"),
        ({"allow": ["a"] * 501}, "allow"),
    ],
)
def test_a_malformed_policy_is_rejected_with_its_path(policy, path):
    with pytest.raises(InvalidInput) as caught:
        ToolPolicy.parse(policy)
    assert caught.value.path == path


@pytest.mark.parametrize(
    ("rules", "destructive", "expected"),
    [
        (None, False, None),
        (None, True, "The tool is destructive, and approval.skip does not list it."),
        ({"skip": ["commit"]}, True, None),
        ({"require": ["git_*"]}, False, "approval.require lists 'git_*'."),
        ({"require": ["commit"], "skip": ["*"]}, True, "approval.require lists 'commit'."),
    ],
)
def test_approval_follows_the_effect_unless_a_rule_says_otherwise(rules, destructive, expected):
    assert ApprovalRules.parse(rules).find_approval_reason(("git_commit", "commit"), destructive) == expected
