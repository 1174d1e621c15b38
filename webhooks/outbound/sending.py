"""Makes one delivery attempt, without accessing the database."""

import time
from dataclasses import dataclass
from datetime import datetime

import httpx2
import standardwebhooks
from django.conf import settings
from django.utils import timezone

from runtime.security.ssrf import SsrfGuard, describe_failure
from runtime.text.retry_after import parse_retry_after
from webhooks.models import CallbackDelivery

TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class DeliveryAttempt:
    at: str
    duration_ms: int
    response_status: int | None
    # None on success.
    error: str | None
    # Seconds from the response's `Retry-After` header.
    retry_after: float | None = None


def send_delivery(delivery: CallbackDelivery) -> DeliveryAttempt:
    now, start_time = timezone.now(), time.monotonic()
    status = retry_after = None
    try:
        status, retry_after = _post_delivery(delivery, now)
        error = _describe_status_error(status)
    except httpx2.HTTPError as failure:
        error = describe_failure(failure)
    except httpx2.InvalidURL, UnicodeError:
        # The client parses a redirect's URL even though it does not follow it.
        error = "the server redirected to a malformed address"
    return DeliveryAttempt(now.isoformat(), round((time.monotonic() - start_time) * 1000), status, error, retry_after)


def _post_delivery(delivery: CallbackDelivery, now: datetime) -> tuple[int, float | None]:
    """POST the signed body, and return the status code and `Retry-After` seconds. The response body is never read,
    because it could be unbounded.
    """
    callback, body = delivery.callback, delivery.body.encode()
    headers = {
        "content-type": "application/json",
        "user-agent": "Kernova",
        "webhook-id": str(delivery.pk),
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(callback.secret).sign(str(delivery.pk), now, body),
    }
    with (
        SsrfGuard(settings.KERNOVA_ALLOW_PRIVATE_HOSTS).create_client(TIMEOUT_SECONDS) as client,
        client.stream("POST", callback.url, content=body, headers=headers) as response,
    ):
        return response.status_code, parse_retry_after(response.headers.get("retry-after", ""))


def _describe_status_error(status: int) -> str | None:
    if 200 <= status < 300:
        return None
    return f"the server answered {status}" + (", and redirects are not followed" if 300 <= status < 400 else "")
