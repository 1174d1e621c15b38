"""Builds the neutral history from the blocks of a client's request, which may come in any protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from uuid import UUID

from rest_framework.exceptions import ValidationError

from agents.api.submissions import check_image_url
from common.errors import InvalidField
from gateway.reasoning_state import restore_state
from runtime.documents.loading import MAX_FILE_COUNT
from runtime.documents.sources import FileSource
from runtime.messages import (
    AssistantMessage,
    Breakpoint,
    Document,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolResults,
    UserMessage,
)
from runtime.text.strings import truncate_text

MAX_IMAGES = 100
# Counting each repetition of a document.
MAX_ATTACHMENTS = 100


@dataclass
class _UserSegment:
    """Attachments and the text that follows them. A user message is one or more segments."""

    is_continuation: bool
    is_instruction: bool = False
    text: str = ""
    images: list[Image] = field(default_factory=list)
    files: list[FileSource] = field(default_factory=list)
    cache_breakpoint: Breakpoint = None


@dataclass
class _AssistantTurn:
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    # By the index of the call.
    results: dict[int, ToolResult] = field(default_factory=dict)
    state_token: str = ""
    cache_breakpoint: Breakpoint = None


class PromptBuilder:
    """Call the `add_` methods in the order of the request. Errors name `field_name`, the field with the history."""

    def __init__(self, field_name: str) -> None:
        self.field_name = field_name
        self.layers: list[str] = []
        self.layer_breakpoints: list[Breakpoint] = []
        # Without duplicates. Each has a unique name.
        self.files: list[FileSource] = []
        # The name of the file in each attachment, with duplicates.
        self.attachment_names: list[str] = []
        self.has_breakpoints = False
        self._entries: list[_UserSegment | _AssistantTurn] = []
        self._pending_calls: dict[str, list[tuple[_AssistantTurn, int]]] = {}
        self._is_in_user_message = False
        self._image_count = 0

    def add_system_text(self, text: str) -> None:
        """Add a layer, or an instruction once the history has begun: moving that would break the cached prefix."""
        if not text.strip():
            return
        if self._entries:
            self._entries.append(_UserSegment(is_continuation=False, is_instruction=True, text=text))
            self.begin_user_message()
        else:
            self.layers.append(text)
            self.layer_breakpoints.append(None)

    def end_history(self) -> None:
        """If there is only system text, make its last part an instruction, because most providers need a message."""
        if self.layers and not self._entries:
            segment = _UserSegment(is_continuation=False, is_instruction=True, text=self.layers.pop())
            self._entries.append(replace(segment, cache_breakpoint=self.layer_breakpoints.pop()))

    def begin_user_message(self) -> None:
        self._is_in_user_message = False

    def add_user_text(self, text: str) -> None:
        if text.strip() or not self._is_in_user_message:
            self._open_segment().text = text

    def add_image(self, image: Image) -> None:
        self._check_image(image)
        self._open_segment().images.append(image)

    def add_file(self, name: str | None, url: str) -> None:
        """Attach the PDF or text file at `url`, a data URL or a web address."""
        if len(self.attachment_names) == MAX_ATTACHMENTS:
            raise InvalidField(self.field_name, f"Must have at most {MAX_ATTACHMENTS} documents, counting repetitions.")
        data, url = (url, "") if url.startswith("data:") else ("", url)
        source = next((source for source in self.files if (source.data, source.url) == (data, url)), None)
        if source is None:
            if len(self.files) == MAX_FILE_COUNT:
                raise InvalidField(self.field_name, f"Must have at most {MAX_FILE_COUNT} documents.")
            name = truncate_text(name or "document", 200)
            while any(source.name == name for source in self.files):
                name = f"({len(self.files) + 1}) {name}"
            self.files.append(source := FileSource(name, data, url))
        self.attachment_names.append(source.name)
        self._open_segment().files.append(source)

    def add_assistant_text(self, text: str) -> None:
        self._open_turn().texts.append(text)

    def add_reasoning_state(self, token: str) -> None:
        self._open_turn().state_token = token

    def add_tool_call(self, call: ToolCall) -> None:
        turn = self._open_turn()
        self._pending_calls.setdefault(call.id, []).append((turn, len(turn.calls)))
        turn.calls.append(call)

    def add_tool_result(self, call_id: str, result: ToolResult) -> None:
        if not (pending_calls := self._pending_calls.get(call_id)):
            cause = f"The tool result for '{truncate_text(call_id, 100)}' follows no tool call with that id."
            raise InvalidField(self.field_name, cause)
        for image in result.images:
            self._check_image(image)
        turn, call_index = pending_calls.pop(0)
        turn.results[call_index] = result
        self.has_breakpoints |= result.cache_breakpoint is not None
        self.begin_user_message()

    def mark_breakpoint(self, lifetime: Breakpoint) -> None:
        """Place a cache breakpoint after the block that was added last, unless `lifetime` is None."""
        if lifetime is None:
            return
        self.has_breakpoints = True
        if self._entries:
            self._entries[-1].cache_breakpoint = lifetime
        elif self.layers:
            self.layer_breakpoints[-1] = lifetime

    def build_messages(self, tenant_id: UUID, documents: Mapping[str, Document]) -> tuple[Message, ...]:
        """Return the history. `documents` holds the loaded `files` by name, and a file that it lacks is left out."""
        for call_id, pending_calls in self._pending_calls.items():
            if pending_calls:
                raise InvalidField(self.field_name, f"The tool call '{truncate_text(call_id, 100)}' has no result.")
        messages: list[Message] = []
        for entry in self._entries:
            if isinstance(entry, _UserSegment):
                messages.append(_build_user_message(entry, documents))
            else:
                messages += _build_turn_messages(entry, tenant_id)
        if not messages or isinstance(messages[-1], AssistantMessage):
            raise InvalidField(
                self.field_name, "Must end with a user message or a tool result. Prefill is not supported."
            )
        return tuple(messages)

    def _open_segment(self) -> _UserSegment:
        """Return the last segment if it can take another block, or else start one."""
        segment = self._entries[-1] if self._is_in_user_message else None
        if not isinstance(segment, _UserSegment) or segment.text or segment.cache_breakpoint:
            self._entries.append(segment := _UserSegment(is_continuation=self._is_in_user_message))
        self._is_in_user_message = True
        return segment

    def _open_turn(self) -> _AssistantTurn:
        turn = self._entries[-1] if self._entries else None
        if not isinstance(turn, _AssistantTurn) or turn.results:
            self._entries.append(turn := _AssistantTurn())
        self._is_in_user_message = False
        return turn

    def _check_image(self, image: Image) -> None:
        self._image_count += 1
        if self._image_count > MAX_IMAGES:
            raise InvalidField(self.field_name, f"Must have at most {MAX_IMAGES} images.")
        try:
            check_image_url(image.url)
        except ValidationError as error:
            raise InvalidField(self.field_name, f"Image {self._image_count}: {error.args[0]}") from None


def _build_user_message(segment: _UserSegment, documents: Mapping[str, Document]) -> UserMessage:
    return UserMessage(
        segment.text,
        tuple(segment.images),
        documents=tuple(documents[source.name] for source in segment.files if source.name in documents),
        is_continuation=segment.is_continuation,
        is_instruction=segment.is_instruction,
        cache_breakpoint=segment.cache_breakpoint,
    )


def _build_turn_messages(turn: _AssistantTurn, tenant_id: UUID) -> list[Message]:
    message = AssistantMessage("\n\n".join(filter(None, turn.texts)), tuple(turn.calls))
    message = restore_state(tenant_id, message, turn.state_token)
    if turn.cache_breakpoint:
        message = replace(message, cache_breakpoint=turn.cache_breakpoint)
    results = tuple(turn.results[index] for index in range(len(turn.calls)))
    return [message, ToolResults(results)] if results else [message]
