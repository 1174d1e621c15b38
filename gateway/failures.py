"""Selects the error that a client gets when no model of the chain has answered."""

import math

from common.errors import ApiError, RateLimited
from gateway.errors import FinalError, UnsupportedParameter
from runtime.billing.attempts import UNAVAILABLE_REASONS, Completion, ModelAttempt, SkipReason
from runtime.fallback.tenant_errors import describe_attempts, describe_restrictions
from runtime.providers.failures import FailureReason

# The request itself is at fault, by the code that its error gets.
_CODES_BY_REASON: dict[FailureReason | SkipReason | None, str] = {
    FailureReason.INVALID_REQUEST: "invalid_request",
    FailureReason.CONTENT_FILTER: "content_filter",
    FailureReason.CONTEXT_OVERFLOW: "context_length_exceeded",
    SkipReason.NO_ROOM: "context_length_exceeded",
    SkipReason.NO_TOOLS: "unsupported_input",
    SkipReason.NO_IMAGES: "unsupported_input",
    SkipReason.NO_DOCUMENTS: "unsupported_input",
}
# Where a client's name for a parameter differs from that in `Parameters` on every protocol.
_PARAMETER_NAMES = {"required_tool": "tool_choice"}


def build_failure_error[ReplyT](completion: Completion[ReplyT]) -> ApiError:
    attempts = [attempt for attempt in completion.attempts if attempt.reason not in UNAVAILABLE_REASONS]
    if not attempts:
        explanation = describe_restrictions(completion.attempts) or "Ask the operator."
        message = f"The organisation has no provider for any model of this agent. {explanation}"
        return FinalError(message, code="no_provider", status=503)
    if attempts[-1].reason is SkipReason.BUDGET_BUSY:
        return RateLimited(attempts[-1].error, code="budget_busy", retry_after=1)
    message = f"No model could answer. {describe_attempts(attempts)}"
    if completion.retry_after is not None:
        return _build_transient_error(message, attempts, completion.retry_after)
    if refusal := next((attempt for attempt in attempts if attempt.reason is SkipReason.OVER_BUDGET), None):
        return FinalError(refusal.error, code="budget_exceeded", status=429)
    if any(attempt.reason is FailureReason.INVALID_OUTPUT for attempt in attempts):
        return FinalError(message, code="invalid_output", status=502)
    for attempt in sorted(attempts, key=lambda attempt: isinstance(attempt.reason, SkipReason)):
        if attempt.reason is SkipReason.UNSUPPORTED_PARAMETER:
            return UnsupportedParameter(_PARAMETER_NAMES.get(attempt.parameter, attempt.parameter), message)
        if code := _CODES_BY_REASON.get(attempt.reason):
            # Clients of Messages recognise an overflow by these words.
            prefix = "The prompt is too long. " if code == "context_length_exceeded" else ""
            return ApiError(prefix + message, code=code)
    return FinalError(message, code="provider_error", status=502)


def _build_transient_error(message: str, attempts: list[ModelAttempt], retry_after: float) -> ApiError:
    reasons = {attempt.reason for attempt in attempts if isinstance(attempt.reason, FailureReason)}
    status = 429 if reasons == {FailureReason.RATE_LIMIT} else 504 if reasons == {FailureReason.TIMEOUT} else 503
    # An SDK's automatic retries would multiply the cost of attempts that may have been billed.
    error_class = FinalError if any(attempt.cost for attempt in attempts) else ApiError
    code = "rate_limited" if status == 429 else "providers_unavailable"
    return error_class(message, code=code, status=status, retry_after=max(math.ceil(retry_after), 1))
