"""Filters attempt errors for tenants. Only staff may see the state of the operator's provider accounts."""

import re
from collections.abc import Sequence

from runtime.billing.attempts import ModelAttempt, SkipReason
from runtime.providers.failures import FailureReason

_ACCOUNT_REASONS = (FailureReason.BILLING, FailureReason.AUTH, FailureReason.FORBIDDEN, FailureReason.MODEL_NOT_FOUND)
# Providers also answer 400 for causes in the account, such as an organisation that is not verified.
_ACCOUNT_TERMS = re.compile(
    r"\b(organi[sz]ation|account|workspace|team|project|subscription|billing|credit|balance|quota|api.key|org-|proj_)",
    re.IGNORECASE,
)


def get_tenant_reason(reason: str, *, is_tenant_key: bool = False) -> str:
    return "unavailable" if reason in _ACCOUNT_REASONS and not is_tenant_key else reason


def get_tenant_error(reason: str, error: str, *, is_tenant_key: bool = False) -> str:
    """Return `error` if it concerns the tenant's own request, budget or key, and otherwise an empty string."""
    if is_tenant_key or reason == FailureReason.INVALID_OUTPUT:
        return error
    if reason == FailureReason.INVALID_REQUEST:
        return "" if _ACCOUNT_TERMS.search(error) else error
    return error if reason in SkipReason and reason != SkipReason.COOLING else ""


def describe_attempt(attempt: ModelAttempt) -> str:
    """Describe a failed or skipped `attempt` for the tenant, omitting details of the operator's provider account."""
    is_tenant_key = bool(attempt.tenant_key_id)
    reason = get_tenant_reason(str(attempt.reason), is_tenant_key=is_tenant_key)
    error = get_tenant_error(str(attempt.reason), attempt.error, is_tenant_key=is_tenant_key)
    return f"{reason} ({error})" if error else reason


def describe_attempts(attempts: Sequence[ModelAttempt]) -> str:
    return "; ".join(f"{attempt.model}: {describe_attempt(attempt)}" for attempt in attempts)


def describe_restrictions(attempts: Sequence[ModelAttempt]) -> str:
    """Return the rules of the tenant that excluded models, with those about its own keys first, or an empty string."""
    reasons = (SkipReason.OWN_KEY_REQUIRED, SkipReason.PROVIDER_NOT_ALLOWED)
    errors = (attempt.error for reason in reasons for attempt in attempts if attempt.reason is reason)
    return " ".join(dict.fromkeys(errors))
