"""Removes the reasoning that some servers leave at the start of a reply's text."""

import re
from collections.abc import Callable

from runtime.messages import UserMessage
from runtime.requests import ModelRequest

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
# Prompts commonly ask for these as part of the answer's format.
_REQUESTABLE_TAGS = ("<thinking>", "<thought>", "<reasoning>")
# A chat template may write the opening tag itself, so that the reply holds only the closing one.
_UNOPENED_CLOSING_TAG = re.compile(r"(?<![ \t])</think>\n")


def strip_inline_reasoning(text: str, request: ModelRequest, *, is_truncated: bool) -> str:
    """In a truncated reply, reasoning without its closing tag runs to the end of `text`."""
    answer = text.lstrip()
    while tag := next((tag for tag in _CLOSING_TAGS if answer.startswith(tag)), None):
        _, closing_tag, remaining_text = answer.partition(_CLOSING_TAGS[tag])
        remaining_text = remaining_text.lstrip()
        # Before another element, it is one part of a structured answer.
        is_answer_element = tag in _REQUESTABLE_TAGS and (remaining_text.startswith("<") or _is_in_prompt(tag, request))
        if is_answer_element or not (closing_tag or is_truncated):
            break
        text = answer = remaining_text
    if "</think>" in text and (match := _UNOPENED_CLOSING_TAG.search(text)):
        preceding_text = text[: match.start()]
        if (
            "<think>" not in preceding_text
            and preceding_text.count("```") % 2 == 0
            and not _is_in_prompt("think>", request)
        ):
            return text[match.end() :].lstrip()
    return text


class InlineReasoningFilter:
    """Passes a stream's text to `write_text`, without the reasoning at its start.

    `strip_inline_reasoning` has the whole text, and may still decide otherwise.
    """

    def __init__(self, request: ModelRequest, write_text: Callable[[str], None]) -> None:
        self._request, self._write_text = request, write_text
        self._buffer = ""
        # Set while inside reasoning.
        self._closing_tag = ""
        self._has_reasoned = self._has_answer_started = False

    def add_text(self, text: str) -> None:
        if self._has_answer_started:
            self._write_text(text)
            return
        self._buffer += text
        while self._skip_reasoning():
            start = self._buffer.lstrip()
            tag = next((tag for tag in _CLOSING_TAGS if start.startswith(tag)), None)
            if tag and not (tag in _REQUESTABLE_TAGS and _is_in_prompt(tag, self._request)):
                self._buffer, self._closing_tag, self._has_reasoned = start, _CLOSING_TAGS[tag], True
                continue
            if tag or not any(opening_tag.startswith(start) for opening_tag in _CLOSING_TAGS):
                self._has_answer_started = True
                self._write_text(start if self._has_reasoned else self._buffer)
            return

    def _skip_reasoning(self) -> bool:
        """Drop the buffered reasoning, and return whether it has ended."""
        if self._closing_tag:
            _, closing_tag, remaining_text = self._buffer.partition(self._closing_tag)
            if not closing_tag:
                # The end of the buffer may be the start of the tag.
                self._buffer = self._buffer[-len(self._closing_tag) :]
                return False
            self._buffer, self._closing_tag = remaining_text, ""
        return True


def _is_in_prompt(tag: str, request: ModelRequest) -> bool:
    prompts = (*request.layers, *(message.text for message in request.messages if isinstance(message, UserMessage)))
    return any(tag in prompt for prompt in prompts)
