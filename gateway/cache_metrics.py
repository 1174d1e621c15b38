"""The hashes and sizes of a gateway call's prompt, from which `analytics.misses` diagnoses cache misses.

They contain no prompt text. Each hash is salted with the tenant's id, so equal prompts of two tenants cannot be linked.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from uuid import UUID

from runtime.messages import AssistantMessage, Breakpoint, Image, Message, ToolResults, UserMessage
from runtime.policy import CacheMode
from runtime.requests import MAX_LAYER_BREAKPOINTS, ModelRequest
from runtime.text.strings import compute_digest
from runtime.text.tokens import count_tokens

# An image's length and last characters identify it, at a fraction of the CPU time of hashing all of it.
_HASHED_IMAGE_CHARACTERS = 1_024
# Hexadecimal digits that fit in a signed 64-bit column.
_KEY_DIGITS = 15


def build_cache_metrics(request: ModelRequest, tenant_id: UUID) -> dict[str, Any]:
    """Return the `cache_metrics` of `request`. Set its `cache`, `conversation_key` and breakpoints first."""
    salt, tools, messages = str(tenant_id), request.tools, request.messages
    has_breakpoints = request.layer_breakpoints is not None and request.cache != "off"
    mode = _find_client_mode(request) if has_breakpoints else request.cache
    layers = [
        {"hash": compute_digest(salt, *group), "tokens": sum(map(count_tokens, group))}
        for group in _group_layers(request, is_history_cached=mode != "prefix_only")
    ]
    tools_hash = compute_digest(salt, tools.digest)
    # As for a task, the history is the messages before the newest reply, which the previous request has sent.
    history = messages[: _find_newest_reply(messages) or 0]
    return {
        "mode": mode,
        "input_tokens": request.input_tokens,
        "tools": {"hash": tools_hash, "tokens": tools.tokens} if tools else None,
        "layers": layers,
        "history_tokens": sum(message.tokens for message in history),
        "client": {
            "has_breakpoints": has_breakpoints,
            "conversation": request.conversation_key and compute_digest(salt, request.conversation_key),
            "history_hash": _hash_messages(salt, history),
            "history_count": len(history),
            "messages_hash": _hash_messages(salt, messages),
            "message_count": len(messages),
            "prefix_key": _to_key(compute_digest(tools_hash, *(str(layer["hash"]) for layer in layers))),
            "turn_key": _compute_turn_key(salt, messages),
            "previous_turn_key": _compute_turn_key(salt, history),
        },
    }


def _find_client_mode(request: ModelRequest) -> CacheMode:
    """Return the cache mode that is equivalent to the breakpoints that the client has placed."""
    if request.cache == "full" or any(_iter_message_breakpoints(request.messages)):
        return "full"
    return "prefix_only" if request.tools.cache_breakpoint or any(request.layer_breakpoints or ()) else "off"


def _iter_message_breakpoints(messages: Sequence[Message]) -> Iterator[Breakpoint]:
    for message in messages:
        if isinstance(message, ToolResults):
            yield from (result.cache_breakpoint for result in message.results)
        else:
            yield message.cache_breakpoint


def _group_layers(request: ModelRequest, *, is_history_cached: bool) -> list[Sequence[str]]:
    """Split the system prompt at its last `MAX_LAYER_BREAKPOINTS` cache boundaries. There is at least one group."""
    layers = request.layers
    breakpoints = request.layer_breakpoints or [bool(layer.strip()) for layer in layers]
    ends = [index + 1 for index, has_breakpoint in enumerate(breakpoints) if has_breakpoint][-MAX_LAYER_BREAKPOINTS:]
    if is_history_cached and len(layers) not in ends:
        ends.append(len(layers))
    return [layers[start:end] for start, end in zip([0, *ends], ends, strict=False)] or [()]


def _find_newest_reply(messages: Sequence[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "assistant"), None)


def _compute_turn_key(salt: str, messages: Sequence[Message]) -> int:
    """Identify a request by its newest reply, which remains when a client edits or drops other messages."""
    index = _find_newest_reply(messages)
    return _to_key(_hash_messages(salt, messages if index is None else messages[index : index + 1]))


def _to_key(digest: str) -> int:
    return int(digest[:_KEY_DIGITS], 16)


def _hash_messages(salt: str, messages: Sequence[Message]) -> str:
    return compute_digest(salt, *chain.from_iterable(map(_list_content, messages)))


def _list_content(message: Message) -> list[str]:
    """Return the content of `message` without its breakpoints, which a client moves in each request."""
    parts: list[str] = [message.role]
    match message:
        case UserMessage():
            parts += message.text, *map(_abbreviate_image, message.images)
            parts += [document.text for document in message.documents]
        case AssistantMessage():
            parts.append(message.text)
            for call in message.calls:
                parts += call.id, call.name, call.arguments
        case ToolResults():
            for result in message.results:
                parts += result.text, *map(_abbreviate_image, result.images)
    return parts


def _abbreviate_image(image: Image) -> str:
    return f"{len(image.url)} {image.url[-_HASHED_IMAGE_CHARACTERS:]}"
