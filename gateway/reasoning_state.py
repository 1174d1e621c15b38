"""Carries a model's reasoning state through the client, as an encrypted and authenticated token.

Adapters send the state to the provider verbatim, so a client must be unable to write one or to use another tenant's.
"""

from dataclasses import astuple, replace
from uuid import UUID

from cryptography.fernet import InvalidToken

from common.encryption import decrypt_value, encrypt_value
from runtime.catalogue.pricing import Usage
from runtime.messages import AssistantMessage, Origin
from runtime.text.strings import compute_digest, dump_compact_json
from runtime.text.tokens import count_tokens

_TOKEN_PREFIX = "knv1:"


def seal_state(tenant_id: UUID, message: AssistantMessage, usage: Usage | None) -> str:
    assert message.origin
    token_count = _count_state_tokens(message, usage)
    state = [_compute_binding(tenant_id, message), astuple(message.origin), message.native, token_count]
    return _TOKEN_PREFIX + encrypt_value(state)


def restore_state(tenant_id: UUID, message: AssistantMessage, token: str) -> AssistantMessage:
    """Return `message` with the state in `token`, or unchanged if `token` was not issued for it."""
    if not token.startswith(_TOKEN_PREFIX):
        return message
    try:
        binding, origin, native, token_count = decrypt_value(token.removeprefix(_TOKEN_PREFIX))
    except InvalidToken, ValueError:
        return message
    if binding != _compute_binding(tenant_id, message):
        return message
    reasoning_tokens = max(token_count - count_tokens(message.text), 0)
    return replace(message, origin=Origin(*origin), native=native, reasoning_tokens=reasoning_tokens)


def _count_state_tokens(message: AssistantMessage, usage: Usage | None) -> int:
    """Return the input tokens to reserve for the reasoning and the text, which the state replays as it was written."""
    if message.reasoning_tokens:
        return message.reasoning_tokens + count_tokens(message.text)
    # The provider has not reported the size of the reasoning, so use an upper bound.
    return usage.output if usage else count_tokens(dump_compact_json(message.native))


def _compute_binding(tenant_id: UUID, message: AssistantMessage) -> str:
    """The state repeats the message's text, so it would undo a client's edit. Clients do change whitespace."""
    return compute_digest(str(tenant_id), "".join(message.text.split()), str(len(message.calls)), length=32)
