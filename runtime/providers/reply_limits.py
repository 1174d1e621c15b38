"""Applies `stop`, `parallel_tool_calls` and a very low output limit to a reply, for a model that does not take them."""

from collections.abc import Callable
from dataclasses import replace

from runtime.messages import AssistantMessage
from runtime.parameters import Parameters
from runtime.requests import Reply
from runtime.text.tokens import fits_token_limit, truncate_tokens


def limit_reply(reply: Reply, parameters: Parameters, max_tokens: int | None) -> Reply:
    """`max_tokens` is the request's output limit if the provider was sent a higher one."""
    limited = _apply_parameters(_truncate_reply(reply, max_tokens) if max_tokens else reply, parameters)
    if limited is reply:
        return reply
    return replace(limited, discarded_tokens=max(reply.message.tokens - limited.message.tokens, 0))


def _truncate_reply(reply: Reply, max_tokens: int) -> Reply:
    message = reply.message
    if fits_token_limit(message.text + "".join(call.name + call.arguments for call in message.calls), max_tokens):
        return reply
    return replace(reply, message=AssistantMessage(truncate_tokens(message.text, max_tokens)), complete=False)


def _apply_parameters(reply: Reply, parameters: Parameters) -> Reply:
    message = reply.message
    if parameters.stop and (match := _find_stop_sequence(message.text, parameters.stop)):
        # The tool calls follow the text, and the native state holds all of the text.
        index, sequence = match
        return replace(reply, message=AssistantMessage(message.text[:index]), complete=True, stop_sequence=sequence)
    if not parameters.parallel_tool_calls and len(message.calls) > 1:
        return replace(reply, message=replace(message, calls=message.calls[:1]))
    return reply


class StopSequenceFilter:
    """Passes a stream's text to `write_text`, up to the first of `sequences`.

    It withholds the last characters, which may start a sequence. The caller writes them from the complete reply.
    """

    def __init__(self, sequences: tuple[str, ...], write_text: Callable[[str], None]) -> None:
        self._sequences, self._write_text = sequences, write_text
        self._withheld_length = max(map(len, sequences)) - 1
        self._buffer = ""
        self._has_stopped = False

    def add_text(self, text: str) -> None:
        if self._has_stopped:
            return
        text = self._buffer + text
        match = _find_stop_sequence(text, self._sequences)
        end_index = match[0] if match else max(len(text) - self._withheld_length, 0)
        self._buffer, self._has_stopped = text[end_index:], bool(match)
        self._write_text(text[:end_index])


def _find_stop_sequence(text: str, sequences: tuple[str, ...]) -> tuple[int, str] | None:
    """Return the index and the sequence that ends first in `text`, which is where generation would have stopped."""
    matches = [(index, sequence) for sequence in sequences if sequence and (index := text.find(sequence)) >= 0]
    return min(matches, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)
