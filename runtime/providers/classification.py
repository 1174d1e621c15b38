"""Maps a provider's error response to a `FailureReason`. The body takes precedence over the unreliable status.

A message may repeat text that a tenant controls: the request, the model's output or an image host's response. So a
phrase that starts a cooldown counts only at the start of the message, and only if the request does not contain it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote_to_bytes

import orjson

from runtime.providers.failures import (
    FailureReason,
    MalformedToolCall,
    ProviderFailure,
    SchemaCompilationFailure,
    TokenRateLimit,
)
from runtime.text.retry_after import parse_retry_after

_CODES_BY_REASON = {
    FailureReason.BILLING: "insufficient_quota credit_balance_exhausted organization_usage_limit_exceeded "
    "billing_error organization_spend_limit_exceeded project_spend_limit_exceeded api_key_spend_limit_exceeded "
    "enforced_spend_limit_reached contract_spend_limit_reached exceeded_current_quota_error",
    FailureReason.AUTH: "invalid_api_key authentication_error organization_on_hold invalid_authentication_error "
    "incorrect_api_key_error",
    FailureReason.CONTEXT_OVERFLOW: "context_length_exceeded request_too_large exceed_context_size_error",
    FailureReason.CONTENT_FILTER: "content_filter content_policy_violation invalid_prompt bio_policy "
    "misalignment_policy_violation image_content_policy_violation",
    FailureReason.SERVER: "engine_overloaded_error overloaded_error server_is_overloaded",
    FailureReason.RATE_LIMIT: "rate_limit_exceeded slow_down",
    FailureReason.INVALID_REQUEST: "invalid_image invalid_image_format invalid_base64_image invalid_image_url "
    "invalid_image_mode image_too_large image_too_small image_parse_error image_file_too_large image_file_not_found "
    "image_dimensions_too_large unsupported_image_media_type empty_image_file failed_to_download_image "
    "media_download_failed media_processing_failed organization_media_urls_disabled organization_url_fetch_disabled",
}
_REASON_BY_CODE = {code: reason for reason, codes in _CODES_BY_REASON.items() for code in codes.split()}
_MALFORMED_CALL_CODES = ("tool_use_failed", "output_parse_failed")
# An error that is otherwise unclassified is the request's fault if it has one of these, even in a stream or with a 500.
_INVALID_REQUEST_CODES = (
    "invalid_request_error",
    "invalid_json_schema",
    "invalid_function_parameters",
    "invalid_encrypted_content",
    "invalid_value",
    "unsupported_parameter",
    "unsupported_value",
)

# What a proxy puts before the upstream message: exception names, then the start of the upstream JSON body.
_PROXY_PREFIX = r"""(?:[\w.]+(?:Error|Exception)(?::| -) )*(?:(?:b')?\{[^{}]*(?:\{[^{}]*)?"message": ?")?"""


def _compile_prefix(phrases: str) -> re.Pattern[str]:
    return re.compile(f"{_PROXY_PREFIX}(?P<phrase>{phrases})", re.IGNORECASE)


_MALFORMED_CALL_PREFIX = _compile_prefix(
    "error parsing tool call|failed to parse (tool call|input at pos)|failed to call a function"
)
_SCHEMA_COMPILATION_PREFIX = _compile_prefix("grammar compilation")
# Errors specific to one request that arrive with the code or the status of an outage.
_REQUEST_PREFIXES = {
    FailureReason.CONTEXT_OVERFLOW: _compile_prefix("request too large"),
    FailureReason.CONTENT_FILTER: _compile_prefix(r"content violates usage guidelines|\S+ requires moderation"),
    FailureReason.INVALID_REQUEST: _compile_prefix(
        "no endpoints found that (support|can handle)|item with id|(error|timeout) while downloading"
        "|(failed|unable) to (download|fetch|load) (the )?(image|file)|fetching image failed"
        "|invalid json schema in format|json schema conversion failed|unable to generate parser for this template"
    ),
}
# Narrow on purpose: "quota" and "billing" each also appear in errors of other kinds.
_ACCOUNT_PREFIXES = {
    FailureReason.BILLING: _compile_prefix(
        "your credit balance is too low|you( have|'ve) reached your specified (workspace )?api usage limits"
        r"|your team [\w -]{0,80}?(used all available credits|spending limit)|you( have|'ve) run out of credits"
        "|your prepayment credits are depleted"
    ),
    FailureReason.AUTH: _compile_prefix("incorrect api key provided|api key not valid|please pass a valid api key"),
    FailureReason.MODEL_NOT_FOUND: _compile_prefix("model not found"),
}
# These start no cooldown, so they may be anywhere in the message.
_REQUEST_PHRASES = {
    FailureReason.CONTEXT_OVERFLOW: "maximum context length|exceeds the context window|prompt is too long"
    "|exceed context limit|maximum prompt length is|exceeded model token limit|input token length too long"
    "|exceeds the maximum number of tokens allowed|exceeds the available context size"
    "|input length exceeds the context length",
    FailureReason.CONTENT_FILTER: "content violates usage guidelines|blocked by content filtering|prohibited_content",
    # A chat template has rejected the order of the messages.
    FailureReason.INVALID_REQUEST: "jinja exception: ",
}
_URL = re.compile(r"""https?://[^\s'"<>]*[\w/]""")
_QUOTED = re.compile(r"(?<!\w)'[^']*'")
_REASON_BY_STATUS = {
    401: FailureReason.AUTH,
    402: FailureReason.BILLING,
    403: FailureReason.FORBIDDEN,
    404: FailureReason.MODEL_NOT_FOUND,
    408: FailureReason.TIMEOUT,
    409: FailureReason.SERVER,
    413: FailureReason.CONTEXT_OVERFLOW,
    429: FailureReason.RATE_LIMIT,
    504: FailureReason.TIMEOUT,
}
_TOKEN_LIMIT_HEADERS = ("x-ratelimit-limit-tokens", "anthropic-ratelimit-input-tokens-limit")
_MAX_MESSAGE_LENGTH = 2_000
_SEPARATORS = bytes(byte for byte in range(128) if not chr(byte).isalnum())


class _RequestText:
    """A request body, serialized only if an error message has to be compared with it."""

    def __init__(self, body: Any) -> None:
        self._body = body

    @cached_property
    def _json(self) -> bytes:
        return orjson.dumps(self._body)

    def contains(self, phrase: str) -> bool:
        return _normalize_text(phrase.encode()) in _normalize_text(self._json.replace(b"\\n", b""))

    def has_image_url_in(self, message: str) -> bool:
        quoted_urls = [_normalize_text(unquote_to_bytes(url)) for url in _URL.findall(message)]
        if not quoted_urls:
            return False
        # A quote inside a JSON string is escaped, so this matches keys only.
        image_urls = re.findall(rb'"(?:image_)?url":"(https?://[^"]{1,2000})', self._json)
        # The message may end a URL early, at a space or a length limit.
        return any(_normalize_text(unquote_to_bytes(url)).startswith(tuple(quoted_urls)) for url in image_urls)


def _normalize_text(text: bytes) -> bytes:
    return text.lower().translate(None, _SEPARATORS)


def classify_error(
    status: int, body: Any, headers: Mapping[str, str] | None = None, request_body: Any = None
) -> ProviderFailure:
    """`body` is the parsed error in any provider's envelope, or its text. `request_body` is the body that was sent."""
    error, request = _unwrap_error(body), _RequestText(request_body)
    message = str(error.get("message") or "")[:_MAX_MESSAGE_LENGTH]
    cause = _read_nested_cause(error)
    detail = f"HTTP {status}: {message}" + (f": {cause}" if cause else "")
    details = error.get("details")
    entries = [entry for entry in (details if isinstance(details, list) else [details]) if isinstance(entry, dict)]
    codes = list(map(str, [*(entry.get("error_code") for entry in entries), error.get("code"), error.get("type")]))
    if status == 200 and re.fullmatch(r"[45]\d\d", codes[-2]):
        # An aggregator that has already sent 200 reports the real status as the code.
        status = int(codes[-2])
    if any(code in _MALFORMED_CALL_CODES for code in codes) or _MALFORMED_CALL_PREFIX.match(message):
        return MalformedToolCall(FailureReason.INVALID_REQUEST, detail)
    is_compilation_limit = "schema_compilation_rate_limit_exceeded" in codes
    if is_compilation_limit or (status >= 500 and _SCHEMA_COMPILATION_PREFIX.match(message)):
        cause_reason = FailureReason.RATE_LIMIT if is_compilation_limit else FailureReason.SERVER
        return SchemaCompilationFailure(cause_reason, detail, retry_after=_read_retry_after(headers or {}, entries))
    reason = _match_request_prefix(message) or _match_request_prefix(cause) or _match_code(codes)
    if not reason and (account_match := _match_account_prefix(message)):
        reason, phrase = account_match
        if status not in (401, 402) and request.contains(phrase):
            # Tenants see the detail of an invalid request, and this one may still describe the operator's account.
            return ProviderFailure(
                FailureReason.INVALID_REQUEST, f"HTTP {status}: the error repeats text of the request"
            )
    reason = (
        reason
        or _match_request_text(f"{message}\n{cause}", request)
        # With a 403, the same code means that one project lacks access.
        or (FailureReason.MODEL_NOT_FOUND if "model_not_found" in codes and status != 403 else None)
        or _match_invalid_request_code(status, codes)
        or _match_status(status, entries, from_api=not isinstance(body, str))
    )
    retry_after = _read_retry_after(headers or {}, entries)
    if reason is FailureReason.RATE_LIMIT and (token_limit := _read_token_limit(headers or {}, entries)):
        return TokenRateLimit(detail, token_limit, retry_after)
    return ProviderFailure(reason, detail, retry_after=retry_after)


def _match_code(codes: list[str]) -> FailureReason | None:
    return next((_REASON_BY_CODE[code] for code in codes if code in _REASON_BY_CODE), None)


def _match_invalid_request_code(status: int, codes: list[str]) -> FailureReason | None:
    """With a 4xx, OpenAI gives the type `invalid_request_error` to errors of the account too."""
    is_match = status in (200, 500) and any(code in _INVALID_REQUEST_CODES for code in codes)
    return FailureReason.INVALID_REQUEST if is_match else None


def _match_request_prefix(message: str) -> FailureReason | None:
    return next((reason for reason, prefix in _REQUEST_PREFIXES.items() if prefix.match(message)), None)


def _match_account_prefix(message: str) -> tuple[FailureReason, str] | None:
    matches = ((reason, prefix.match(message)) for reason, prefix in _ACCOUNT_PREFIXES.items())
    return next(((reason, match["phrase"]) for reason, match in matches if match), None)


def _match_request_text(message: str, request: _RequestText) -> FailureReason | None:
    """An error about an image URL may carry the status of the image's host, which the tenant chose."""
    if request.has_image_url_in(message):
        return FailureReason.INVALID_REQUEST
    unquoted = _QUOTED.sub("", _URL.sub("", message))
    for reason, phrases in _REQUEST_PHRASES.items():
        if match := re.search(phrases, unquoted, re.IGNORECASE):
            return FailureReason.INVALID_REQUEST if request.contains(match[0]) else reason
    return None


def _match_status(status: int, details: list[dict[str, Any]], *, from_api: bool) -> FailureReason:
    if status == 429 and any("PerDay" in str(entry.get("violations")) for entry in details):
        return FailureReason.BILLING
    # A proxy's own 404 page says nothing about the model, which would be skipped until an administrator resets it.
    if status == 404 and not from_api:
        return FailureReason.SERVER
    return _REASON_BY_STATUS.get(status) or (
        FailureReason.INVALID_REQUEST if 400 <= status < 500 else FailureReason.SERVER
    )


def _unwrap_error(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body}


def _read_nested_cause(error: dict[str, Any]) -> str:
    """Return the upstream provider's message, which an aggregator puts in `metadata.raw` as JSON or text."""
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    if isinstance(raw, str):
        with suppress(orjson.JSONDecodeError):
            raw = orjson.loads(raw)
    return str(_unwrap_error(raw).get("message") or raw or "")[:_MAX_MESSAGE_LENGTH]


def _read_token_limit(headers: Mapping[str, str], details: list[dict[str, Any]]) -> int | None:
    limits = [headers.get(name, "") for name in _TOKEN_LIMIT_HEADERS]
    for entry in details:
        with suppress(AttributeError, TypeError):
            limits += [
                str(violation.get("quotaValue"))
                for violation in entry.get("violations", ())
                if "InputTokens" in violation.get("quotaId", "")
            ]
    return min((int(limit) for limit in limits if re.fullmatch(r"[1-9][0-9]{0,11}", limit)), default=None)


def _read_retry_after(headers: Mapping[str, str], details: list[dict[str, Any]]) -> float | None:
    delays = [
        parse_retry_after(headers.get("retry-after-ms", ""), unit_seconds=0.001),
        parse_retry_after(headers.get("retry-after", "")),
        *(parse_retry_after(str(entry.get("retryDelay", "")).removesuffix("s")) for entry in details),
    ]
    return next((delay for delay in delays if delay is not None), None)
