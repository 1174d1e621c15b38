"""Each provider's error responses."""

import math
from typing import Any

from runtime.simulator.steps import FailureKind, Raw

_INVALID = "invalid_request_error"

# For each kind of failure: the HTTP status, and the provider's error type, code and message template.
_ERROR_TEMPLATES: dict[str, dict[FailureKind, tuple[int, str, str | None, str]]] = {
    "openai": {
        "rate_limit": (429, "tokens", "rate_limit_exceeded", "Rate limit reached for {model} on tokens per min."),
        "billing": (429, "insufficient_quota", "credit_balance_exhausted", "You have no credits remaining."),
        "auth": (401, _INVALID, "invalid_api_key", "Incorrect API key provided: {key}."),
        "forbidden": (403, _INVALID, "model_not_found", "Project `proj_sim` does not have access to model `{model}`"),
        "model_not_found": (404, _INVALID, "model_not_found", "The model `{model}` does not exist."),
        "context_overflow": (400, _INVALID, "context_length_exceeded", "Your input exceeds the context window."),
        "overloaded": (503, "service_unavailable_error", "server_is_overloaded", "The server is overloaded."),
        "content_filter": (
            400,
            _INVALID,
            "content_policy_violation",
            "Your request was rejected by the safety system.",
        ),
        "invalid_request": (400, _INVALID, None, "The request is not valid."),
    },
    "anthropic": {
        "rate_limit": (429, "rate_limit_error", None, "This request would exceed your organization's rate limit."),
        "billing": (400, _INVALID, None, "Your credit balance is too low to access the Anthropic API."),
        "auth": (401, "authentication_error", None, "invalid x-api-key"),
        "forbidden": (403, "permission_error", None, "Your API key does not have permission to use this resource."),
        "model_not_found": (404, "not_found_error", None, "model: {model}"),
        "context_overflow": (400, _INVALID, None, "prompt is too long: {size} tokens > {window} maximum"),
        "overloaded": (529, "overloaded_error", None, "Overloaded"),
        "content_filter": (400, _INVALID, None, "Output blocked by content filtering policy"),
        "invalid_request": (400, _INVALID, None, "The request is not valid."),
    },
    "xai": {
        "rate_limit": (429, "resource-exhausted", None, "Too many requests for {model}. Please slow down."),
        "billing": (403, "permission-denied", None, "Your team has used all available credits."),
        "auth": (400, "invalid-argument", None, "Incorrect API key provided: {key}."),
        "forbidden": (403, "permission-denied", None, "The API key does not have permission to use {model}."),
        "model_not_found": (400, "invalid-argument", None, "Model not found: {model}"),
        "context_overflow": (
            400,
            "invalid-argument",
            None,
            "This model's maximum prompt length is {window} but the request contains {size} tokens.",
        ),
        "overloaded": (503, "unavailable", None, "The service is temporarily unavailable."),
        "content_filter": (403, "permission-denied", None, "Content violates usage guidelines."),
        "invalid_request": (400, "invalid-argument", None, "The request is not valid."),
    },
    "moonshot": {
        "rate_limit": (429, "rate_limit_reached_error", None, "Your account reached its max RPM, try again later."),
        "billing": (429, "exceeded_current_quota_error", None, "Your account is suspended: insufficient balance."),
        "auth": (401, "invalid_authentication_error", None, "Invalid Authentication"),
        "forbidden": (403, "permission_denied_error", None, "The API you are accessing is not open"),
        "model_not_found": (404, "resource_not_found_error", None, "Not found the model {model} or Permission denied"),
        "context_overflow": (400, _INVALID, None, "Invalid request: Your request exceeded model token limit: {window}"),
        "overloaded": (429, "engine_overloaded_error", None, "The engine is currently overloaded, try again later"),
        "content_filter": (400, "content_filter", None, "The request was rejected because it was considered high risk"),
        "invalid_request": (400, _INVALID, None, "The request is not valid."),
    },
    "gemini": {
        "rate_limit": (
            429,
            "RESOURCE_EXHAUSTED",
            None,
            "You exceeded your current quota, please check your plan and billing details.",
        ),
        "billing": (429, "RESOURCE_EXHAUSTED", None, "Your prepayment credits are depleted."),
        "auth": (400, "INVALID_ARGUMENT", None, "Please pass a valid API key"),
        "forbidden": (403, "PERMISSION_DENIED", None, "The caller does not have permission"),
        "model_not_found": (404, "NOT_FOUND", None, "models/{model} is not found for API version v1beta"),
        "context_overflow": (
            400,
            "INVALID_ARGUMENT",
            None,
            "The input token count ({size}) exceeds the maximum number of tokens allowed ({window}).",
        ),
        "overloaded": (503, "UNAVAILABLE", None, "The model is overloaded. Please try again later."),
        "content_filter": (400, "INVALID_ARGUMENT", None, "The request was blocked: PROHIBITED_CONTENT"),
        "invalid_request": (400, "INVALID_ARGUMENT", None, "Request contains an invalid argument."),
    },
    "ollama": {
        "rate_limit": (429, "api_error", None, "too many requests"),
        "billing": (402, "api_error", None, "payment required"),
        "auth": (401, "api_error", None, "unauthorized"),
        "forbidden": (403, "api_error", None, "forbidden"),
        "model_not_found": (404, "api_error", None, 'model "{model}" not found, try pulling it first'),
        "context_overflow": (400, _INVALID, None, "the input length exceeds the context length"),
        "overloaded": (503, "api_error", None, "server busy, please try again. maximum pending requests exceeded"),
        "content_filter": (400, "content_filter", None, "the content was filtered"),
        "invalid_request": (400, _INVALID, None, "The request is not valid."),
    },
}


class ProviderRejection(Exception):
    """A provider's error response. An omitted argument takes the provider's default for `kind`."""

    def __init__(
        self,
        message: str = "",
        *,
        kind: FailureKind = "invalid_request",
        status: int = 0,
        type: str = "",
        code: str | None = None,
        param: str | None = None,
        prompt_tokens: int = 0,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.kind, self.status, self.type, self.code = message, kind, status, type, code
        self.param, self.prompt_tokens, self.retry_after = param, prompt_tokens, retry_after

    def render(self, provider: str, model: str, api_key: str, window: int) -> tuple[Raw, str]:
        """Return the HTTP response and its error message."""
        status, error_type, code, template = _ERROR_TEMPLATES[provider][self.kind]
        status, error_type, code = self.status or status, self.type or error_type, self.code or code
        # Providers echo the ends of a bad key, which is why callers must redact these messages.
        message = self.message or template.format(
            model=model, key=f"{api_key[:8]}****{api_key[-4:]}", window=window, size=self.prompt_tokens or window + 1
        )
        headers = {} if self.retry_after is None else {"Retry-After": f"{self.retry_after:g}"}
        body: Any
        match provider:
            case "anthropic":
                body = {"type": "error", "error": {"type": error_type, "message": message}, "request_id": "req_sim"}
            case "xai":
                body = {"code": error_type, "error": message}
            case "moonshot":
                body = {"error": {"message": message, "type": error_type}}
            case "gemini":
                body = [
                    {"error": {"code": status, "message": message, "status": error_type, **self._render_retry_info()}}
                ]
                headers = {}
            case _:
                body = {"error": {"message": message, "type": error_type, "param": self.param, "code": code}}
        return Raw(status, body, headers), message

    def _render_retry_info(self) -> dict[str, Any]:
        if self.retry_after is None:
            return {}
        delay = f"{math.ceil(self.retry_after)}s"
        return {"details": [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]}


def require(condition: object, message: str, code: str | None = None, param: str | None = None) -> None:
    if not condition:
        raise ProviderRejection(message, code=code, param=param)
