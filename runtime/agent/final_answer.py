"""The step that ends a run: it produces the answer, validates it and journals it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from runtime.agent.acknowledgement import build_acknowledgement
from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.journal import AnswerProduced, Journal, OutputRejected, ToolCallStatus
from runtime.agent.model_calls import OUT_OF_BUDGET, ModelCaller
from runtime.agent.outcomes import Completed, Failed, Outcome, Paused
from runtime.agent.single_read import MAX_DRAFT_TOKENS, is_single_read
from runtime.text.tokens import fits_token_limit
from runtime.tools.output_schema import InvalidOutput

# After these failures the task has evidence to summarise, and a model is still reachable.
_SHORT_ANSWER_CODES = ("budget_exceeded", "round_limit", "repeated_calls")


@dataclass
class FinalAnswerStep:
    history: History
    context: Context
    journal: Journal
    model_caller: ModelCaller

    def validate_draft(self) -> bool:
        """Return whether the latest round ends the loop. A draft that fails the output schema is journalled as such."""
        history = self.history
        if not (history.rounds and history.rounds[-1].is_answer):
            return False
        try:
            _normalize_answer(history, history.rounds[-1].draft)
        except InvalidOutput as error:
            self.journal.record_trace_event("output_rejected", {"round": len(history.rounds), "message": str(error)})
            self.journal.append(rejection := OutputRejected(str(error)))
            history.apply(rejection)
        return history.rounds[-1].is_answer

    def finish_run(self, failure: Failed | None) -> Outcome:
        """Complete the task from the latest round's draft, or add a partial answer to `failure`.

        Returns `Paused` if synthesis has to wait for a provider or for the budget.
        """
        outcome = self._produce_partial_answer(failure) if failure else self._produce_answer()
        match outcome:
            case Completed(answer):
                self._record_answer(AnswerProduced(answer, final=True))
            case Failed(partial_answer=answer) if answer:
                self._record_answer(AnswerProduced(answer, complete=False, final=True))
        return outcome

    def _produce_answer(self) -> Outcome:
        history, started = self.history, self.history.started
        if history.final_answer and history.final_answer.complete:
            return Completed(history.final_answer.text)
        draft, policy = _normalize_answer(history, history.rounds[-1].draft), started.policy
        if not self.model_caller.may_synthesize():
            return Completed(draft)
        may_acknowledge = policy.efficiency.synthesis == "adaptive" and not started.output_schema
        if may_acknowledge and (answer := build_acknowledgement(history)):
            self.journal.record_trace_event(
                "synthesis_skipped", {"reason": "One simple write needs only an acknowledgement."}
            )
            return Completed(answer)
        if self._is_answered_by_single_read(draft):
            self.journal.record_trace_event("synthesis_skipped", {"reason": "One read needs only the short draft."})
            return Completed(draft)
        return self._synthesize_answer(draft)

    def _is_answered_by_single_read(self, draft: str) -> bool:
        history = self.history
        return (
            history.started.policy.skips_synthesis_after_read
            # A version 1 task may have paid for a synthesis before it was resumed.
            and not history.answer_call_reply
            and is_single_read(history, self.context)
            and fits_token_limit(draft, MAX_DRAFT_TOKENS)
        )

    def _synthesize_answer(self, draft: str) -> Outcome:
        history = self.history
        error = None if history.answer_call_reply else self.model_caller.request_synthesis(draft)
        if history.answer_call_reply and history.answer_call_reply.out_of_budget:
            error = OUT_OF_BUDGET
        if isinstance(error, Paused):
            return error
        if error and error.code == "budget_exceeded":
            return replace(error, partial_answer=draft)
        if not _get_valid_synthesis(history):
            cause = error.message if error else "Its reply was empty, cut off or off-schema."
            message = f"The answer is the execution model's own, because synthesis failed. {cause}"
            self.journal.record_trace_event("warning", {"code": "synthesis_failed", "message": message})
        return Completed(select_model_answer(history))

    def _produce_partial_answer(self, failure: Failed) -> Failed:
        history = self.history
        allows_short_answer = history.started.synthesize and failure.code in _SHORT_ANSWER_CODES
        if allows_short_answer and history.has_tool_calls and not history.answer_call_reply:
            self.model_caller.request_short_answer()
        return replace(failure, partial_answer=_build_progress_report(history))

    def _record_answer(self, entry: AnswerProduced) -> None:
        """A run that resumes a finished task appends nothing."""
        if entry != self.history.final_answer:
            self.journal.append(entry)
            self.history.apply(entry)


def select_model_answer(history: History) -> str:
    """Return the synthesis if it is valid, and otherwise the latest round's draft."""
    return _get_valid_synthesis(history) or _normalize_answer(history, history.rounds[-1].draft)


def _normalize_answer(history: History, text: str) -> str:
    """Return `text`, or its JSON value if the task has an output schema. Raises `InvalidOutput`."""
    return history.output_schema.parse_answer(text) if history.output_schema else text


def _get_valid_synthesis(history: History) -> str | None:
    reply = history.answer_call_reply
    if reply and reply.complete and reply.text.strip():
        with suppress(InvalidOutput):
            return _normalize_answer(history, reply.text)
    return None


def _build_progress_report(history: History) -> str:
    """Return the short answer if there is one, and otherwise the model's last text and the successful calls."""
    if history.answer_call_reply and history.answer_call_reply.text.strip():
        return history.answer_call_reply.text
    last_text = next((round_.reply.text for round_ in reversed(history.rounds) if round_.reply.text.strip()), "")
    counts = Counter(
        call.result.tool for call in history.calls if call.result and call.result.status is ToolCallStatus.OK
    )
    tools = ", ".join(f"{tool} ({count} times)" if count > 1 else tool for tool, count in counts.items())
    return "\n\n".join(filter(None, [last_text, tools and f"Calls that succeeded before the task stopped: {tools}."]))
