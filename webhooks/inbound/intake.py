"""Handles a hook request: verifies its signature, parses it and starts its task exactly once."""

import hashlib
import threading
import uuid
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from agents.lifecycle.submission import Submission, submit_task
from agents.models.tasks import TaskPriority
from common.errors import ApiError, Conflict, NotFound, TooLarge
from runtime.security.redaction import Redactor
from runtime.text.strings import clean_text, compute_digest, dump_compact_json, truncate_text
from tenants import audit
from tenants.audit import Actor
from tenants.redaction import build_tenant_redactor
from webhooks.inbound import log
from webhooks.inbound.events import HookEvent, is_subscribed, read_action, read_event
from webhooks.inbound.payloads import FORM_CONTENT_TYPE, parse_payload
from webhooks.inbound.signatures import BadSignature, get_standard_headers, sign_challenge, verify_signature
from webhooks.models import HookDelivery, Receipt, Webhook
from webhooks.models.hooks import BodyDeduplication, HookOutcome, SignatureAlgorithm

# GitHub sends up to 25 MB, and does not send a refused event again.
MAX_BODY_BYTES = 25 * 1024 * 1024
_MAX_LABEL_CHARACTERS = 200
_MAX_UNLOCKED_PARSE_BYTES = 64 * 1024

# Parsed JSON can take 30 times its text's memory. Parsing holds the GIL, so one body at a time costs no throughput.
_parse_lock = threading.Lock()
# Bodies above this size have a lock of their own, so that an ordinary event never waits for them.
_LARGE_PARSE_BYTES = 1024 * 1024
_large_parse_lock = threading.Lock()


class HookNotFound(NotFound):
    """Also raised for a disabled hook, so that the response does not reveal that the hook exists."""

    def __init__(self) -> None:
        super().__init__("No enabled hook has this address.")


class MethodNotAllowed(ApiError):
    def __init__(self, allowed_method: str) -> None:
        super().__init__(f"This hook takes {allowed_method} requests.", code="method_not_allowed", status=405)
        self.allowed_method = allowed_method


@dataclass(frozen=True)
class HookRequest:
    method: str
    # Must be case-insensitive.
    headers: Mapping[str, str]
    content_type: str
    # May be truncated to `MAX_BODY_BYTES` + 1, which is enough to detect an oversized body.
    body: bytes


@dataclass(frozen=True)
class HookResponse:
    # None for a probe or a filtered event.
    task_id: uuid.UUID | None
    duplicate: bool = False
    # For Slack's handshake, which reads it from the response's body.
    challenge: str = ""
    # For a Standard Webhooks probe, which reads it from a response header.
    challenge_signature: str = ""
    # Slack requires 200 for a slash command or an interaction, and treats any body as a message for its user.
    is_empty: bool = False


def receive_request(tenant_slug: str, name: str, request: HookRequest) -> HookResponse:
    """Handle `request` for the tenant's hook `name`. If it is rejected, log the reason and raise `ApiError`."""
    hooks = Webhook.objects.select_related("tenant", "agent", "key").filter(tenant__erasure_started_at=None)
    hook = hooks.filter(tenant__slug=tenant_slug, name=name).first()
    if hook is None or not hook.secret:
        raise HookNotFound
    redactor = build_tenant_redactor(hook.tenant_id)
    delivery = _build_delivery(hook, request.headers, redactor)
    if not hook.enabled:
        log.record_rejection(delivery, ApiError("The hook is disabled.", code="disabled"))
        raise HookNotFound
    try:
        if response := _handle_probe(delivery, request):
            return response
        response = _handle_event(delivery, request, redactor)
        return replace(response, is_empty=_is_slack_form(hook, request))
    except ApiError as error:
        log.record_rejection(delivery, error)
        raise


@transaction.atomic
def replay_delivery(actor: Actor, original: HookDelivery) -> HookDelivery:
    """Start a new task from the stored body of `original`, with the hook's current settings."""
    if not (original.verified and original.replayable):
        raise Conflict("Only an event with a valid signature and a readable body can be replayed.")
    if not original.webhook.enabled:
        raise Conflict(f"The hook {original.webhook} is disabled.")
    if not is_subscribed(original.webhook, original.event, _read_stored_action(original)):
        raise Conflict(f"The event '{original.event}' is not among the hook's events. Add it, then replay it.")
    copied_fields = ("webhook", "verified", "replayable", "event", "delivery_id", "body", "body_digest", "id_digest")
    delivery = HookDelivery(
        **{name: getattr(original, name) for name in copied_fields}, replayed_by=truncate_text(actor.name, 200)
    )
    _lock_hook(delivery.webhook)
    _start_task(delivery)
    audit.record_change(
        actor, "replayed", delivery.webhook, after={"delivery": str(original.pk), "task": str(delivery.task_id)}
    )
    return delivery


def _read_stored_action(delivery: HookDelivery) -> str:
    """Return the `action` in the stored body, or "" if the body is not JSON."""
    with suppress(ApiError):
        return read_action(parse_payload("application/json", delivery.body.encode()))
    return ""


def _sanitize_label(text: str, redactor: Redactor) -> str:
    return redactor.preview_text(clean_text(text), _MAX_LABEL_CHARACTERS)


def _build_delivery(hook: Webhook, headers: Mapping[str, str], redactor: Redactor) -> HookDelivery:
    delivery = HookDelivery(webhook=hook, event=_sanitize_label(headers.get(hook.event_header, ""), redactor))
    if hook.is_standard:
        _set_sender_id(delivery, get_standard_headers(headers)["webhook-id"], redactor)
    elif not hook.signs_timestamp:
        _set_sender_id(delivery, headers.get(hook.id_header, ""), redactor)
    return delivery


def _set_sender_id(delivery: HookDelivery, sender_id: str, redactor: Redactor) -> None:
    delivery.delivery_id = _sanitize_label(sender_id, redactor)
    delivery.id_digest = sender_id and compute_digest("id", sender_id, length=64)


def _is_slack_form(hook: Webhook, request: HookRequest) -> bool:
    return hook.scheme == SignatureAlgorithm.SLACK and request.content_type == FORM_CONTENT_TYPE


def _handle_probe(delivery: HookDelivery, request: HookRequest) -> HookResponse | None:
    """Respond to a probe that needs no valid signature. Return None for any other request."""
    hook = delivery.webhook
    if hook.is_standard and (challenge := request.headers.get("webhook-challenge")):
        response = HookResponse(None, challenge_signature=sign_challenge(hook, challenge))
    elif _is_slack_form(hook, request) and b"&ssl_check=1&" in b"&%s&" % request.body[:1_000]:
        response = HookResponse(None, is_empty=True)
    else:
        return None
    with suppress(BadSignature):
        _verify_delivery(delivery, request)
    delivery.outcome = HookOutcome.PING
    log.record_without_task(delivery)
    return response


def _handle_event(delivery: HookDelivery, request: HookRequest, redactor: Redactor) -> HookResponse:
    hook = delivery.webhook
    if request.method != hook.method:
        raise MethodNotAllowed(hook.method)
    if len(request.body) > MAX_BODY_BYTES:
        raise TooLarge(f"The body is larger than {MAX_BODY_BYTES:,} bytes.")
    timestamp = _verify_delivery(delivery, request)
    lock = _large_parse_lock if len(request.body) > _LARGE_PARSE_BYTES else _parse_lock
    with lock if len(request.body) > _MAX_UNLOCKED_PARSE_BYTES else nullcontext():
        event = _read_body(delivery, request)
    delivery.event = _sanitize_label(event.name, redactor)
    if event.id:
        _set_sender_id(delivery, event.id, redactor)
    elif timestamp and not delivery.id_digest:
        # With no id, a copy of the signed request could otherwise be replayed until its timestamp expires.
        delivery.id_digest = compute_digest("signed", timestamp, delivery.body_digest, length=64)
    if event.is_probe or request.headers.get("x-github-event") == "ping" or "webhook-challenge" in request.headers:
        delivery.outcome = HookOutcome.PING
    else:
        delivery.replayable = True
        if is_subscribed(hook, event.name, event.action):
            return _start_task_once(delivery)
        delivery.outcome = HookOutcome.FILTERED
    log.record_without_task(delivery)
    return HookResponse(None, challenge=event.challenge)


def _verify_delivery(delivery: HookDelivery, request: HookRequest) -> str:
    """Mark `delivery` as verified and return the signed timestamp, or raise `BadSignature`."""
    timestamp = verify_signature(delivery.webhook, request.headers, request.body)
    delivery.verified, delivery.body_digest = True, hashlib.sha256(request.body).hexdigest()
    return timestamp


def _read_body(delivery: HookDelivery, request: HookRequest) -> HookEvent:
    try:
        payload = parse_payload(request.content_type, request.body)
    except ApiError:
        delivery.body = clean_text(request.body.decode(errors="replace"))
        raise
    delivery.body = payload if isinstance(payload, str) else dump_compact_json(payload)
    return read_event(delivery.webhook, request.headers, payload)


def _lock_hook(hook: Webhook) -> None:
    """Lock the hook's row, so that its deliveries start tasks serially and each sees all earlier receipts."""
    if not Webhook.objects.select_for_update(no_key=True).filter(pk=hook.pk).values_list("pk").first():
        raise HookNotFound


@transaction.atomic
def _start_task_once(delivery: HookDelivery) -> HookResponse:
    hook = delivery.webhook
    _lock_hook(hook)
    # Check the body digest even without an id, or omitting the id header would bypass deduplication.
    digests = [
        delivery.id_digest,
        *([] if hook.deduplicate_bodies == BodyDeduplication.NEVER else [delivery.body_digest]),
    ]
    if receipt := hook.receipts.filter(digest__in=digests).order_by("pk").first():
        HookDelivery.objects.filter(task=receipt.task_id).update(repeats=F("repeats") + 1)
        return HookResponse(receipt.task_id, duplicate=True)
    _start_task(delivery)
    return HookResponse(delivery.task_id)


def _start_task(delivery: HookDelivery) -> None:
    hook = delivery.webhook
    if hook.agent and hook.agent.deleted_at:
        raise Conflict("The hook's agent has been deleted. Give the hook another.", code="agent_deleted")
    # The event name is untrusted input too, so it goes in the attachment and never in the goal.
    heading = f"Event: {delivery.event}\n" if delivery.event else ""
    submission = Submission(hook.goal, hook.agent, TaskPriority(hook.priority), attachment=heading + delivery.body)
    task = submit_task(hook.tenant, submission, source="webhook", key=hook.key)
    delivery.outcome, delivery.task = HookOutcome.ACCEPTED, task
    delivery.save()
    receipts = []
    if delivery.id_digest:
        receipts.append(
            Receipt(webhook=hook, digest=delivery.id_digest, task_id=task.pk, prunable_since=timezone.now())
        )
    if _should_deduplicate_body(delivery):
        receipts.append(Receipt(webhook=hook, digest=delivery.body_digest, task_id=task.pk))
    # After a replay, a redelivery still gets the first task.
    Receipt.objects.bulk_create(receipts, ignore_conflicts=True)


def _should_deduplicate_body(delivery: HookDelivery) -> bool:
    """Return whether to store a receipt for the body's digest.

    In `AUTO` mode, only if the delivery has an unsigned id, which could be changed to resend the body. A sender without
    ids may repeat a body on purpose.
    """
    hook = delivery.webhook
    if hook.deduplicate_bodies == BodyDeduplication.AUTO:
        return bool(delivery.id_digest) and not hook.signs_timestamp
    return hook.deduplicate_bodies == BodyDeduplication.ALWAYS
