"""Reads a verified event's name and id in each sender's format, and applies a hook's `events` filter."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from webhooks.models import Webhook
from webhooks.models.hooks import SignatureAlgorithm

# Events that a sender uses to test the endpoint or report on it. They start no task.
_PROBE_EVENTS: dict[str, tuple[str, ...]] = {
    SignatureAlgorithm.SLACK: ("url_verification", "app_rate_limited"),
    SignatureAlgorithm.STRIPE: ("v2.core.event_destination.ping",),
}
_MAX_VALUE_CHARACTERS = 1_000


@dataclass(frozen=True)
class HookEvent:
    name: str = ""
    # GitHub's subtype of the event, such as "opened".
    action: str = ""
    # The sender's id, for the schemes that put it in the signed body.
    id: str = ""
    is_probe: bool = False
    # The value that Slack's handshake expects back.
    challenge: str = ""


def read_event(hook: Webhook, headers: Mapping[str, str], payload: Any) -> HookEvent:
    challenge = event_id = ""
    match hook.scheme:
        case SignatureAlgorithm.STRIPE:
            name, event_id = _get_string(payload, "type"), _get_string(payload, "id")
        case SignatureAlgorithm.SLACK:
            name, event_id = _get_string(payload, "type", "command"), _get_string(payload, "event_id", "trigger_id")
            if name == "event_callback":
                name = _get_string(payload.get("event"), "type")
            elif name == "url_verification":
                challenge = _get_string(payload, "challenge")
        case _:
            in_header = headers.get(hook.event_header, "")[:_MAX_VALUE_CHARACTERS]
            in_body = _get_string(payload, "type", "event_type")
            # Standard Webhooks name the event in the signed body, which an unsigned header must not override.
            name = (in_body or in_header) if hook.is_standard else (in_header or in_body)
    return HookEvent(name, read_action(payload), event_id, name in _PROBE_EVENTS.get(hook.scheme, ()), challenge)


def read_action(payload: Any) -> str:
    return _get_string(payload, "action")


def is_subscribed(hook: Webhook, name: str, action: str) -> bool:
    """Return whether a pattern in `hook.events` matches `name` or `name.action`. An empty list matches all."""
    candidates = [name, f"{name}.{action}"] if action else [name]
    return not hook.events or any(
        fnmatchcase(candidate.lower(), pattern.lower()) for pattern in hook.events for candidate in candidates
    )


def _get_string(payload: Any, *keys: str) -> str:
    """Return the first string value among `keys` in `payload`, truncated, or "" if there is none."""
    values = (payload.get(key) for key in keys) if isinstance(payload, dict) else ()
    return next((value[:_MAX_VALUE_CHARACTERS] for value in values if isinstance(value, str)), "")
