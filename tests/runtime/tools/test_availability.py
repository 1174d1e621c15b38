import pytest

from runtime.text.input_errors import InvalidInput
from runtime.tools.availability import (
    AvailabilitySignals,
    diagnose_availability,
    parse_availability,
    partition_by_availability,
)
from runtime.tools.base import Tool

GITHUB = {"allOf": [{"kind": "auth", "providerId": "github"}, {"kind": "env", "name": "GITHUB_TOKEN"}]}


def get_reasons(expression, **signals):
    return [
        diagnostic.reason
        for diagnostic in diagnose_availability(parse_availability(expression), AvailabilitySignals(**signals))
    ]


def test_tools_are_partitioned_into_visible_and_hidden_with_reasons():
    conditions = {
        "github-create-pr": GITHUB,
        "send-email": {"kind": "plugin", "pluginId": "email-plugin"},
        "web-search": {"kind": "always"},
    }
    tools = [
        Tool(name, "", {}, print, availability=parse_availability(condition)) for name, condition in conditions.items()
    ]
    visibility = partition_by_availability(
        tools, AvailabilitySignals(auth_providers={"github"}, env={"GITHUB_TOKEN": "ghp_xxx"}, enabled_plugins=set())
    )
    assert [tool.name for tool in visibility.visible] == ["github-create-pr", "web-search"]
    assert [
        (hidden.tool.name, [diagnostic.reason for diagnostic in hidden.diagnostics]) for hidden in visibility.hidden
    ] == [("send-email", ["plugin-disabled"])]


@pytest.mark.parametrize(
    ("signal", "signals", "reason"),
    [
        ({"kind": "auth", "providerId": "slack"}, {"auth_providers": {"slack"}}, "auth-missing"),
        ({"kind": "env", "name": "KEY"}, {"env": {"KEY": "x"}}, "env-missing"),
        ({"kind": "config", "path": "crm.url"}, {"config": {"crm": {"url": "x"}}}, "config-missing"),
        ({"kind": "plugin", "pluginId": "mail"}, {"enabled_plugins": {"mail"}}, "plugin-disabled"),
        ({"kind": "context", "key": "role", "equals": None}, {"context": {"role": None}}, "context-mismatch"),
    ],
)
def test_each_signal_passes_only_when_its_condition_holds(signal, signals, reason):
    assert get_reasons(signal, **signals) == []
    assert get_reasons(signal) == [reason]


@pytest.mark.parametrize(("value", "present"), [("", 0), ([], 0), ({}, 0), (None, 0), (0, 1), (False, 1), ("x", 1)])
def test_a_config_value_must_not_be_empty(value, present):
    assert get_reasons({"kind": "config", "path": "a.b"}, config={"a": {"b": value}}) == ["config-missing"][present:]


def test_a_context_value_of_1_does_not_equal_true():
    assert get_reasons({"kind": "context", "key": "beta", "equals": True}, context={"beta": 1}) == ["context-mismatch"]


def test_all_of_needs_every_condition_and_reports_each_that_fails():
    assert get_reasons(GITHUB) == ["auth-missing", "env-missing"]
    assert get_reasons(GITHUB, auth_providers={"github"}, env={"GITHUB_TOKEN": ""}) == ["env-missing"]


def test_any_of_needs_one_condition():
    either = {"anyOf": [{"kind": "env", "name": "OPENAI_KEY"}, {"kind": "env", "name": "ANTHROPIC_KEY"}]}
    assert get_reasons(either, env={"ANTHROPIC_KEY": "x"}) == []
    assert get_reasons(either) == ["env-missing", "env-missing"]


def test_groups_nest():
    support = {"kind": "context", "key": "channel", "equals": "support"}
    admin = {"kind": "context", "key": "role", "equals": "admin"}
    nested = {"allOf": [{"kind": "auth", "providerId": "slack"}, {"anyOf": [support, admin]}]}
    assert get_reasons(nested, auth_providers={"slack"}, context={"channel": "support"}) == []
    assert get_reasons(nested, auth_providers={"slack"}, context={"role": "admin"}) == []
    assert get_reasons(nested, auth_providers={"slack"}, context={"role": "guest"}) == ["context-mismatch"] * 2
    assert get_reasons(nested, context={"role": "admin"}) == ["auth-missing"]


def test_a_diagnostic_reveals_no_environment_variable():
    signals = AvailabilitySignals(auth_providers={"github"}, env={"OTHER": "planted"})
    [diagnostic] = diagnose_availability(parse_availability(GITHUB), signals)
    assert "GITHUB_TOKEN" not in diagnostic.message
    assert "planted" not in repr(signals)


@pytest.mark.parametrize(
    ("expression", "path"),
    [
        ("always", ""),
        ({}, "kind"),
        ({"kind": ["auth"]}, "kind"),
        ({"kind": "auth"}, "providerId"),
        ({"kind": "context", "key": "a"}, "equals"),
        ({"kind": "always", "name": "x"}, "name"),
        ({"anyOf": []}, "anyOf"),
        ({"allOf": [GITHUB], "anyOf": [GITHUB]}, "allOf"),
        ({"allOf": [GITHUB, {"kind": "weather"}]}, "allOf[1].kind"),
        ({"allOf": [{"anyOf": [{"kind": "env", "name": 3}]}]}, "allOf[0].anyOf[0].name"),
    ],
)
def test_a_malformed_expression_is_rejected_with_its_path(expression, path):
    with pytest.raises(InvalidInput) as caught:
        parse_availability(expression)
    assert caught.value.path == path


def test_nesting_is_bounded():
    expression = {"kind": "always"}
    for _ in range(5000):
        expression = {"allOf": [expression]}
    with pytest.raises(InvalidInput, match="nests more than 16"):
        parse_availability(expression)
