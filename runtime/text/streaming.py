"""The interface that receives text while a model writes it."""

from typing import Protocol


class TextListener(Protocol):
    """When a call or a run succeeds, the text written since the last reset is its result. Called on its thread."""

    def write_text(self, text: str) -> None: ...

    def reset_text(self) -> None:
        """Discard the text so far: its attempt failed, or a later reply replaces it."""


class TextTracker:
    """Forwards text to `listener` and records it, so that the listener gets no empty write and no needless reset.

    `has_earlier_text` means that `listener` may already hold text, which is reset before the first write.
    """

    def __init__(self, listener: TextListener, *, has_earlier_text: bool = False) -> None:
        self._listener = listener
        self._chunks: list[str] = []
        self._is_reset_pending = has_earlier_text

    def write_text(self, text: str) -> None:
        if text:
            if self._is_reset_pending:
                self.reset_text()
            self._chunks.append(text)
            self._listener.write_text(text)

    def reset_text(self) -> None:
        if self._chunks or self._is_reset_pending:
            self._chunks, self._is_reset_pending = [], False
            self._listener.reset_text()

    def schedule_reset(self) -> None:
        """Reset just before the next write. Until then the listener keeps its text."""
        self._is_reset_pending |= bool(self._chunks)

    def replace_text(self, text: str) -> None:
        """Make `text` the listener's whole text, without a reset if it extends what was written."""
        written_text = "".join(self._chunks)
        if not (written_text and text.startswith(written_text)):
            self.reset_text()
            written_text = ""
        self._is_reset_pending = False
        self.write_text(text[len(written_text) :])
