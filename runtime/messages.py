"""The provider-neutral message format. Each adapter renders it into its own wire format for every request."""

import json
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from runtime.text.images import read_image_size
from runtime.text.stored_keys import stored_keys, unstored_field
from runtime.text.strings import split_untrusted_tags
from runtime.text.tokens import count_tokens

# The token overhead that providers add to each message, tool call and tool result.
FRAMING_TOKENS = 8
# For the context budget. A reservation uses each model's own bound instead.
IMAGE_TOKENS = 1_600
PDF_MEDIA_TYPE = "application/pdf"
PDF_URL_PREFIX = f"data:{PDF_MEDIA_TYPE};base64,"
# For the messages that carry a tool result's image on Chat Completions.
_RESULT_IMAGE_FRAMING_TOKENS = 64

# The lifetime of a cache breakpoint that the caller has placed after a block, or None for no breakpoint.
type Breakpoint = Literal["short", "long"] | None


@stored_keys("url")
@dataclass(frozen=True)
class Image:
    """`url` is a base64 `data:` URL, or a remote URL for the provider to fetch."""

    url: str
    # Replaces the model's `image_detail`, where the protocol has such a setting.
    detail: Literal["low"] | None = unstored_field(None)

    @property
    def is_inline(self) -> bool:
        return self.url.startswith("data:")

    @cached_property
    def size(self) -> tuple[int, int] | None:
        return read_image_size(self.url)


@stored_keys(
    "name", "media_type", "size", "text", "page_count", "is_scan", "pdf_base64", "scanned_page_numbers", "id",
    "excerpt", "is_paged",
)  # fmt: skip
@dataclass(frozen=True)
class Document:
    """A PDF or a text file, from `runtime.documents.loading.load_document`. `size` is in bytes."""

    name: str
    media_type: str
    size: int
    # A PDF's text has a marker before each page.
    text: str = field(repr=False)
    page_count: int = 0
    # Whether so many of its pages are images that `text` cannot replace the PDF.
    is_scan: bool = False
    pdf_base64: str = field(default="", repr=False)
    # The pages whose content is an image, and so is missing from `text`. The first page is 1.
    scanned_page_numbers: tuple[int, ...] = ()
    # A task's snapshot sets the rest. `id` is the evidence id of `text`.
    id: str = "file"
    # Empty if `text` is no longer than an excerpt.
    excerpt: str = field(default="", repr=False)
    # Whether `text` is too long for the task's requests, so that they hold `excerpt` instead.
    is_paged: bool = False
    # Whether it is attached to a task, whose tools can read `text` and whose result warns of unread pages.
    is_evidence: bool = unstored_field(True)

    @property
    def requires_pdf(self) -> bool:
        """Whether `text` must not be sent instead of the PDF."""
        return self.is_scan or bool(self.scanned_page_numbers and not self.is_evidence)

    @property
    def filename(self) -> str:
        """The name of the PDF in a wire format. `name` is untrusted, so it is sent only inside `<untrusted>` tags."""
        return f"{self.id}.pdf"

    @property
    def tokens(self) -> int:
        return count_tokens(self.text)


@stored_keys("provider", "model", "credential", "api")
@dataclass(frozen=True)
class Origin:
    """The model that wrote a reply. Only the same model, under the same credential, can read its opaque state."""

    provider: str
    model: str
    credential: str
    api: str


@stored_keys("id", "name", "arguments", "problem")
@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    # Always the text of a JSON object, so that it can always be replayed.
    arguments: str = "{}"
    # Why the model's arguments could not be parsed. A call with a problem is never run.
    problem: str = ""

    def parsed_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(self.arguments)
        return arguments


@stored_keys("text", "images", "role", "documents")
@dataclass(frozen=True)
class UserMessage:
    text: str
    images: tuple[Image, ...] = ()
    role: Literal["user"] = "user"
    # An adapter sees only the PDFs that `runtime.documents.forms` leaves here.
    documents: Annotated[tuple[Document, ...], Field(exclude_if=operator.not_)] = ()
    # Whether these are further blocks of the preceding user message. A message has its attachments before its text.
    is_continuation: bool = unstored_field(False)
    # Whether it is a system message in the middle of the history.
    is_instruction: bool = unstored_field(False)
    cache_breakpoint: Breakpoint = unstored_field(None)

    @cached_property
    def tokens(self) -> int:
        """Excludes `documents`, whose size depends on the model."""
        return FRAMING_TOKENS + count_tokens(self.text) + IMAGE_TOKENS * len(self.images)


@stored_keys("text", "calls", "origin", "native", "reasoning_tokens", "role", "defect")
@dataclass(frozen=True)
class AssistantMessage:
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    origin: Origin | None = None
    # Provider-specific state, such as signed or encrypted reasoning, in the format of the adapter that received it.
    native: Any = None
    reasoning_tokens: int = 0
    role: Literal["assistant"] = "assistant"
    # Why the reply must be requested again: its tool call could not be parsed, or reasoning displaced its output.
    defect: Literal["malformed_call", "excess_reasoning"] | None = None
    cache_breakpoint: Breakpoint = unstored_field(None)

    @cached_property
    def tokens(self) -> int:
        calls = sum(2 * FRAMING_TOKENS + count_tokens(call.name + call.arguments) for call in self.calls)
        return FRAMING_TOKENS + count_tokens(self.text) + calls + self.reasoning_tokens


MALFORMED_CALL = AssistantMessage(defect="malformed_call")


@stored_keys("text", "is_error")
@dataclass(frozen=True)
class ToolResult:
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = unstored_field(())
    cache_breakpoint: Breakpoint = unstored_field(None)


@stored_keys("results", "role")
@dataclass(frozen=True)
class ToolResults:
    """The results of the preceding message's calls, matched by index because some servers repeat or omit call ids."""

    results: tuple[ToolResult, ...]
    role: Literal["tool"] = "tool"

    @cached_property
    def tokens(self) -> int:
        # The content of the `<untrusted>` tags is counted separately, because its count may already be cached.
        parts = (part for result in self.results for part in split_untrusted_tags(result.text))
        image_tokens = (IMAGE_TOKENS + _RESULT_IMAGE_FRAMING_TOKENS) * len(self.images)
        return 2 * FRAMING_TOKENS * len(self.results) + sum(map(count_tokens, parts)) + image_tokens

    @cached_property
    def images(self) -> list[Image]:
        return [image for result in self.results for image in result.images]


Message = UserMessage | AssistantMessage | ToolResults


def list_documents(messages: Iterable[Message]) -> list[Document]:
    return [document for message in messages if isinstance(message, UserMessage) for document in message.documents]


def validate_message_sequence(messages: tuple[Message, ...]) -> None:
    """Raise `ValueError` unless each tool call has a result, each result has a call, and no reply comes last.

    Every provider rejects unpaired calls and results.
    """
    expected_count = 0
    for index, message in enumerate(messages):
        result_count = len(message.results) if isinstance(message, ToolResults) else 0
        if result_count != expected_count:
            raise ValueError(f"Message {index} has {result_count} tool results, but {expected_count} are expected.")
        expected_count = len(message.calls) if isinstance(message, AssistantMessage) else 0
    if not messages or isinstance(messages[-1], AssistantMessage):
        raise ValueError("A request must end with a user message or with tool results.")
