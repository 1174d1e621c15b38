"""Opaque reasoning state: encrypted content and signatures, valid only for the same model and API key."""

import hashlib
import hmac

from runtime.simulator.prompt import ParsedPrompt

_CHARACTERS_PER_TOKEN = 4  # real signatures grow with the length of the reasoning


def encode_state(prompt: ParsedPrompt, token_count: int, signed_text: str = "") -> str:
    """Return a signed value that encodes `token_count` and the prompt's prefix. It stays valid after a restart."""
    filler = hashlib.shake_128(prompt.digest).hexdigest(token_count * _CHARACTERS_PER_TOKEN // 2)
    payload = f"{token_count}-{_format_prefix_digest(prompt)}-{filler}"
    return f"{_compute_signature(prompt, payload, signed_text)}-{payload}"


def decode_token_count(prompt: ParsedPrompt, state: str, signed_text: str = "") -> int | None:
    """Return the reasoning token count, or None if `state` has another issuer, or it or `signed_text` was altered."""
    signature, _, payload = state.partition("-")
    return int(payload.partition("-")[0]) if signature == _compute_signature(prompt, payload, signed_text) else None


def has_same_prefix(prompt: ParsedPrompt, state: str) -> bool:
    return state.split("-")[2] == _format_prefix_digest(prompt)


def _format_prefix_digest(prompt: ParsedPrompt) -> str:
    return prompt.digest[:12].hex()


def _compute_signature(prompt: ParsedPrompt, payload: str, signed_text: str) -> str:
    issuer = f"{prompt.key}\0{prompt.model.served_as or prompt.model.id}"
    return hmac.digest(issuer.encode(), f"{payload}\0{signed_text}".encode(), "sha256")[:16].hex()
