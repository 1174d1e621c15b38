"""An error in the shape of each protocol."""

from common.errors import ApiError
from gateway.protocols.parsing import Json

_ERROR_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def render_openai_error(error: ApiError) -> Json:
    error_type = "insufficient_quota" if error.code == "budget_exceeded" else _get_error_type(error, "server_error")
    parameter = next(iter(error.fields), None)
    return {"error": {"message": error.message, "type": error_type, "param": parameter, "code": error.code}}


def render_anthropic_error(error: ApiError) -> Json:
    details = {"type": _get_error_type(error, "api_error"), "message": error.message}
    return {"type": "error", "error": details | {"details": {"error_code": error.code}}}


def _get_error_type(error: ApiError, server_error_type: str) -> str:
    return _ERROR_TYPES_BY_STATUS.get(
        error.status, server_error_type if error.status >= 500 else "invalid_request_error"
    )
