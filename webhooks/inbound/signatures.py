"""Checks a request's signature against its raw bytes."""

import hmac
import re
import time
from base64 import b64encode
from collections.abc import Mapping

import standardwebhooks
from django.core.exceptions import ValidationError

from common.errors import ApiError
from webhooks.models import Webhook
from webhooks.models.hooks import SignatureAlgorithm
from webhooks.signing_secrets import validate_standard_secret

# The default of Stripe's and Slack's SDKs, and of the Standard Webhooks library.
TIMESTAMP_TOLERANCE_SECONDS = 300


class BadSignature(ApiError):
    status = 401
    code = "invalid_signature"


def verify_signature(hook: Webhook, headers: Mapping[str, str], body: bytes) -> str:
    """Return the signed timestamp, or "" if the scheme has none. Raise `BadSignature` if verification fails.

    `headers` must be case-insensitive.
    """
    if hook.is_standard:
        return _verify_standard(hook, get_standard_headers(headers), body)
    if not (signature := headers.get(hook.header_to_verify, "").strip()):
        raise BadSignature(f"The {hook.header_to_verify} header is missing. Give the sender the hook's secret.")
    if hook.scheme == SignatureAlgorithm.STRIPE:
        fields = [field.strip().partition("=") for field in signature.split(",")]
        timestamp = next((value for name, _, value in fields if name == "t"), "")
        signatures = [value for name, _, value in fields if name == "v1"]
        return _verify_timestamped(hook, timestamp, f"{timestamp}.", body, signatures)
    if hook.scheme == SignatureAlgorithm.SLACK:
        timestamp = headers.get("x-slack-request-timestamp", "")
        return _verify_timestamped(hook, timestamp, f"v0:{timestamp}:", body, [signature.removeprefix("v0=")])
    if not _is_valid_body_signature(hook, signature, body):
        raise BadSignature(
            f"The {hook.header_to_verify} header is not the HMAC-{hook.signature_algorithm.upper()} of this body. "
            "Check that the sender has the hook's secret."
        )
    return ""


def get_standard_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the three Standard Webhooks headers, which Svix sends with its own prefix.

    All are read with one prefix, so that the id that deduplicates a delivery is the one that was signed.
    """
    prefix = "svix" if "svix-signature" in headers and "webhook-signature" not in headers else "webhook"
    return {f"webhook-{name}": headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature")}


def sign_challenge(hook: Webhook, challenge: str) -> str:
    """Return the `webhook-challenge-response` header for a Standard Webhooks verification probe."""
    return _build_verifier(hook).endpoint_verification_response(challenge)


def _build_verifier(hook: Webhook) -> standardwebhooks.Webhook:
    try:
        validate_standard_secret(hook.secret)
    except ValidationError:
        raise BadSignature("The hook's secret is not a Standard Webhooks secret. Set it to the sender's.") from None
    return standardwebhooks.Webhook(hook.secret)


def _verify_standard(hook: Webhook, headers: dict[str, str], body: bytes) -> str:
    if not headers["webhook-signature"]:
        raise BadSignature(
            "The webhook-signature or svix-signature header is missing. Give the sender the hook's secret."
        )
    try:
        _build_verifier(hook).verify(body, headers, json_parse=False)
    except standardwebhooks.WebhookVerificationError as error:
        raise BadSignature(f"The Standard Webhooks check failed: {str(error).lower()}.") from None
    return headers["webhook-timestamp"]


def _verify_timestamped(hook: Webhook, timestamp: str, prefix: str, body: bytes, signatures: list[str]) -> str:
    """Return `timestamp` if it is recent and one of `signatures` is the hex HMAC-SHA256 of `prefix` + `body`. Otherwise
    raise `BadSignature`.
    """
    if not re.fullmatch(r"[0-9]{1,12}", timestamp):
        raise BadSignature("The signature's timestamp is missing, or is not a Unix time in seconds.")
    expected = hmac.digest(hook.secret.encode(), prefix.encode() + body, "sha256").hex().encode()
    if not any(hmac.compare_digest(signature.encode(), expected) for signature in signatures):
        raise BadSignature(
            f"The {hook.header_to_verify} header does not match this body. Check that the hook has the sender's secret."
        )
    if abs(time.time() - int(timestamp)) > TIMESTAMP_TOLERANCE_SECONDS:
        raise BadSignature(f"The signature's timestamp is more than {TIMESTAMP_TOLERANCE_SECONDS} seconds from now.")
    return timestamp


def _is_valid_body_signature(hook: Webhook, signature: str, body: bytes) -> bool:
    """Return whether `signature` is the HMAC of `body`, in hex or base64, with an optional algorithm prefix."""
    expected = hmac.digest(hook.secret.encode(), body, hook.signature_algorithm)
    # As bytes, because comparing text that is not ASCII raises an error.
    received = signature.removeprefix(f"{hook.signature_algorithm}=").encode()
    as_hex, as_base64 = expected.hex().encode(), b64encode(expected)
    return hmac.compare_digest(received.lower(), as_hex) or hmac.compare_digest(received, as_base64)
