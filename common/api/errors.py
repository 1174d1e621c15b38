"""The error response of every endpoint: `{"error": {"code", "message", "fields"?}}`."""

import logging
import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from django.conf import settings
from django.core import exceptions as django_errors
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.views import defaults
from rest_framework import exceptions
from rest_framework.response import Response

from common.errors import ApiError, InternalError, InvalidField, NotFound, RateLimited, TooLarge, Unavailable
from common.outages import is_storage_failure, is_transient_error
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import truncate_text

logger = logging.getLogger(__name__)

MAX_LISTED_CAUSES = 20

_CODES_BY_EXCEPTION = {
    exceptions.ParseError: "invalid_json",
    exceptions.AuthenticationFailed: "unauthenticated",
    exceptions.PermissionDenied: "forbidden",
}


def _iterate_causes(detail: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(detail, dict):
        for key, item in detail.items():
            path_segment = f"[{key}]" if isinstance(key, int) else "" if key == "non_field_errors" else f".{key}"
            yield from _iterate_causes(item, path + path_segment)
    elif isinstance(detail, list):
        for index, item in enumerate(detail):
            yield from _iterate_causes(item, path if isinstance(item, str) else f"{path}[{index}]")
    else:
        yield truncate_text(path.removeprefix("."), 200), truncate_text(str(detail), 500)


def build_validation_error(detail: Any) -> ApiError:
    """Flatten a serializer's errors, naming nested fields by their path."""
    causes = list(islice(_iterate_causes(detail), MAX_LISTED_CAUSES))
    fields: dict[str, list[str]] = {}
    for path, cause in causes:
        if path:
            fields.setdefault(path, []).append(cause)
    return ApiError(" ".join(f"{path}: {cause}" if path else cause for path, cause in causes), fields=fields)


def _convert_drf_exception(error: exceptions.APIException) -> ApiError:
    match error:
        case exceptions.NotAuthenticated():
            message, code = "Send an API key as `Authorization: Bearer KEY`.", "unauthenticated"
        case exceptions.UnsupportedMediaType():
            message, code = "Send the body as `Content-Type: application/json`.", error.default_code
        case exceptions.Throttled():
            return RateLimited(str(error.detail), retry_after=math.ceil(getattr(error, "wait", None) or 1))
        case _:
            message, code = str(error.detail), _CODES_BY_EXCEPTION.get(type(error), error.default_code)
    return ApiError(message, code=code, status=error.status_code)


def to_api_error(error: Exception) -> ApiError | None:
    """Return the `ApiError` that reports `error` to the caller, or None if `error` is a bug in Kernova."""
    match error:
        case ApiError():
            return error
        case InvalidInput():
            return InvalidField(error.path, error.cause) if error.path else ApiError(error.cause)
        case exceptions.ValidationError():
            return build_validation_error(error.detail)
        case django_errors.ValidationError():
            return build_validation_error(error.message_dict if hasattr(error, "error_dict") else error.messages)
        case exceptions.APIException():
            return _convert_drf_exception(error)
        case Http404():
            return NotFound("Nothing has this id.")
        case django_errors.PermissionDenied():
            return ApiError("This is not allowed.", code="forbidden", status=403)
        case django_errors.RequestDataTooBig():
            return TooLarge(f"The body is larger than {settings.DATA_UPLOAD_MAX_MEMORY_SIZE:,} bytes.")
        case _ if is_storage_failure(error):
            logger.error("The database refused a write (%s).", error.__cause__)
            return Unavailable("The database cannot store data: it is full or read-only. Try again later.")
        case _ if is_transient_error(error):
            logger.warning("A request met a database outage (%s).", type(error.__cause__).__name__)
            return Unavailable("The database is not answering. Try again shortly.")
    return None


def _build_error_body(api_error: ApiError) -> dict[str, Any]:
    fields = {"fields": api_error.fields} if api_error.fields else {}
    return {"error": {"code": api_error.code, "message": api_error.message, **fields}}


def build_error_headers(api_error: ApiError) -> dict[str, str]:
    if api_error.status == 401:
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": str(api_error.retry_after)} if api_error.retry_after else {}


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    """DRF's exception handler. Return None for an unexpected error, so that Django logs it and calls
    `handle_server_error`.
    """
    api_error = to_api_error(error)
    return (
        Response(_build_error_body(api_error), status=api_error.status, headers=build_error_headers(api_error))
        if api_error
        else None
    )


def build_error_response(api_error: ApiError) -> JsonResponse:
    """Build the error response for a plain Django view."""
    return JsonResponse(_build_error_body(api_error), status=api_error.status, headers=build_error_headers(api_error))


def _expects_json(request: HttpRequest) -> bool:
    return not request.path_info.startswith(("/admin/", "/static/"))


def handle_bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, django_errors.DisallowedHost):
        return build_error_response(ApiError("This host name is not in KERNOVA_ALLOWED_HOSTS.", code="unknown_host"))
    if _expects_json(request):
        return build_error_response(
            to_api_error(exception) or ApiError("The request is malformed.", code="bad_request")
        )
    return defaults.bad_request(request, exception)


def handle_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if not _expects_json(request):
        return defaults.page_not_found(request, exception)
    hint = "Paths have no trailing slash." if request.path.endswith("/") else "/api/docs lists the paths."
    return build_error_response(NotFound(f"There is no such path. {hint}"))


def handle_server_error(request: HttpRequest) -> HttpResponse:
    """Answer an unhandled exception, including a database outage in the admin or in middleware."""
    if isinstance(error := sys.exception(), Exception) and isinstance(api_error := to_api_error(error), Unavailable):
        if _expects_json(request):
            return build_error_response(api_error)
        return HttpResponse(api_error.message, content_type="text/plain", status=api_error.status)
    if not _expects_json(request):
        return defaults.server_error(request)
    return build_error_response(InternalError())
