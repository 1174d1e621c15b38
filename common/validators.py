"""Model validators, which apply to the API, the admin and the tools alike."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ValidationError

from common.catalogue import get_file_catalogue
from runtime.text.input_errors import InvalidInput
from runtime.tools.conditions import validate_conditions
from runtime.tools.patterns import validate_patterns
from runtime.tools.policy import ApprovalRules, ToolPolicy


def _validate_rules(parse: Callable[[Any], ToolPolicy | ApprovalRules], value: Any) -> None:
    try:
        rules = parse(value)
        validate_patterns(rules.get_pattern_lists())
        if isinstance(rules, ApprovalRules):
            validate_conditions(rules.get_conditions())
    except InvalidInput as error:
        raise ValidationError(str(error)) from None


def validate_tool_policy(value: Any) -> None:
    _validate_rules(ToolPolicy.parse, value)


def validate_approval_rules(value: Any) -> None:
    _validate_rules(ApprovalRules.parse, value)


def validate_names(value: Any) -> None:
    if isinstance(value, list) and not all(isinstance(name, str) and name for name in value):
        raise ValidationError("Every item must be a non-empty string.")


def validate_provider_name(name: Any) -> None:
    providers = get_file_catalogue().providers
    if not (isinstance(name, str) and name in providers):
        raise ValidationError(f"The catalogue's providers are {', '.join(providers)}.")


def validate_provider_names(names: Any) -> None:
    if not isinstance(names, list):
        raise ValidationError("Must be a list.")
    for name in names:
        validate_provider_name(name)
