"""Reports a run's answer to its text listener while a model writes it."""

from collections.abc import Callable

from runtime.agent.outcomes import Completed, Failed, Outcome
from runtime.messages import AssistantMessage
from runtime.text.streaming import TextListener, TextTracker


class AnswerStream:
    """Each reply's text replaces the previous one's. `is_resumed` means that `listener` may hold an earlier run's."""

    def __init__(
        self,
        listener: TextListener | None,
        should_stream: Callable[[], bool],
        *,
        is_resumed: bool,
        streams_drafts: bool = True,
    ) -> None:
        self._tracker = TextTracker(listener, has_earlier_text=is_resumed) if listener else None
        self._should_stream, self._streams_drafts = should_stream, streams_drafts
        self._is_reply_hidden = False

    def begin_reply(self, *, is_draft: bool) -> TextListener | None:
        """Return the listener for the next model call, or None if its text is not needed before it is complete.

        `is_draft` means that synthesis may replace the reply.
        """
        self._is_reply_hidden = is_draft and not self._streams_drafts
        if not self._tracker or self._is_reply_hidden:
            return None
        self._tracker.schedule_reset()
        return self._tracker if self._should_stream() else None

    def end_reply(self, message: AssistantMessage) -> None:
        """`message` is the reply as journalled, so a tool call that was written as text is reset here."""
        if not self._tracker or self._is_reply_hidden:
            return
        if message.calls and not self._streams_drafts:
            self._tracker.reset_text()
        elif message.text or message.defect:
            self._tracker.replace_text(message.text)

    def end_run(self, outcome: Outcome) -> None:
        """Leave the listener with the answer, or the partial answer of a failed run, whoever wrote it."""
        if self._tracker and isinstance(outcome, Completed | Failed):
            self._tracker.replace_text(outcome.answer if isinstance(outcome, Completed) else outcome.partial_answer)
