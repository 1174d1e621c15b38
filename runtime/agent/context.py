"""Renders a task's history as the messages that the model sees, and compacts it to fit the context budget."""

from collections.abc import Iterator
from dataclasses import replace

from runtime.agent.history import History, Round, ToolCallState
from runtime.agent.journal import ContextCompacted, ToolCallStatus
from runtime.agent.script_reports import format_edit, format_script_calls
from runtime.messages import AssistantMessage, Message, ToolResult, ToolResults, UserMessage, list_documents
from runtime.search.evidence import Evidence, build_evidence_log
from runtime.text.strings import wrap_untrusted
from runtime.text.tokens import count_tokens

# Reserved for the `<untrusted>` tags around a result.
UNTRUSTED_TAG_TOKENS = 48
_MIN_PREVIEW_TOKENS = 100
# Bounds the text that is tokenised for a metric. Text with longer tokens is undercounted.
_MAX_CHARACTERS_PER_TOKEN = 5
_MAX_SUMMARY_TOKENS = 12_000
# Compaction invalidates the provider's cache of the history, so it removes enough to be needed rarely.
_RETAINED_FRACTION = 0.125
_SUMMARY_FRACTION = 0.125

_SUMMARY_INTRODUCTION = (
    "Earlier work on this task, condensed. These calls were already made; do not repeat them. "
    "Read a full result by its evidence id."
)
_TRUNCATED_REPLY_PROMPT = (
    "Your reply hit the output limit and was not used; no tool call in it ran. Give it again, whole but shorter."
)
_EMPTY_REPLY_PROMPT = "Your reply was empty. Call a tool, or give your final answer."
_MALFORMED_CALL_PROMPT = (
    "Your tool call could not be parsed and did not run. Make it again through the tool-calling interface, "
    "with valid JSON arguments. Never write a tool call as text."
)
_EARLIER_DOCUMENTS_NOTICE = "Those files were attached earlier in this conversation."
_SCRIPT_ANSWER_NOTICE = "(That result was my answer.)"
_NOT_RUN_STATUSES = (ToolCallStatus.REFUSED, ToolCallStatus.REPEATED, ToolCallStatus.DENIED)


class Context:
    """The model's view of `history`. `prefix_tokens` is the size of the tools and system layers."""

    def __init__(self, history: History, prefix_tokens: int = 0) -> None:
        self._history = history
        self._prefix_tokens = prefix_tokens
        self._limits = history.started.policy.efficiency
        self._max_result_tokens = self._limits.result_tokens - UNTRUSTED_TAG_TOKENS
        # Each round is rendered and counted once for each preview size.
        self._round_cache: dict[tuple[int, int], tuple[Message, ...]] = {}
        self._summary_cache: dict[tuple[int, int], UserMessage] = {}

    def build_messages(self) -> tuple[Message, ...]:
        return self._render_messages(self._history.compaction, self._history.compacted_at_round)

    def exceeds_context_tokens(self, messages: tuple[Message, ...]) -> bool:
        return self._count_tokens(messages) > self._limits.context_tokens

    def plan_compaction(self) -> ContextCompacted | None:
        """Return the compaction that brings the context within its budget, or None if none can."""
        history = self._history
        available_tokens = self._limits.context_tokens - self._count_tokens((history.started.opening_message,))
        if available_tokens <= 0:
            return None
        summarized_rounds = self._count_rounds_to_summarize(int(available_tokens * _RETAINED_FRACTION))
        summary_tokens = min(int(available_tokens * _SUMMARY_FRACTION), _MAX_SUMMARY_TOKENS)
        plan = ContextCompacted(summarized_rounds, summary_tokens, self._limits.result_tokens)
        while self.exceeds_context_tokens(messages := self._render_messages(plan, len(history.rounds))):
            if plan.preview_tokens <= _MIN_PREVIEW_TOKENS:
                return None
            plan = replace(plan, preview_tokens=max(plan.preview_tokens // 2, _MIN_PREVIEW_TOKENS))
        return replace(
            plan, saved_tokens=max(self._count_tokens(self.build_messages()) - self._count_tokens(messages), 0)
        )

    def count_omitted_tokens(self, round_: Round) -> int:
        """Count the tokens of the results of `round_` that `result_tokens` hides from the model."""
        return sum(
            evidence.tokens - self._max_result_tokens
            for evidence in self._iter_evidence(round_)
            if evidence.get_whole_text(self._max_result_tokens) is None
        )

    def count_encoded_tokens(self, round_: Round) -> int:
        """Count the tokens that `result_encoding` removed from the results of `round_`. None of them is omitted."""
        return sum(
            max(count_tokens(evidence.text) - count_tokens(text), 0)
            for evidence in self._iter_evidence(round_)
            if (text := evidence.get_whole_text(self._max_result_tokens)) and text != evidence.text
        )

    def is_result_shown_whole(self, state: ToolCallState) -> bool:
        """Whether the result of `state` is in the context in full, and no compaction has occurred."""
        evidence = self._history.evidence[state.evidence_id]
        return not self._history.compaction and evidence.get_whole_text(self._max_result_tokens) is not None

    def count_script_tokens(self, round_: Round) -> int:
        """Count the tokens that the scripts of `round_` kept out of the context.

        That is what their calls' results would have taken as direct calls, less the scripts' own results.
        """
        max_tokens = self._limits.result_tokens

        def count_shown_tokens(state: ToolCallState) -> int:
            text = state.result.text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN] if state.result else ""
            return min(count_tokens(text), max_tokens)

        scripts = [state for state in round_.calls if state.children]
        return sum(
            max(sum(map(count_shown_tokens, script.children)) - count_shown_tokens(script), 0) for script in scripts
        )

    def handed_on(self, answer: str) -> tuple[Message, ...]:
        """Return the messages that the conversation's next task inherits: the last request's, followed by `answer`."""
        rounds = self._history.rounds
        # A script's answer stays inside its result's untrusted tags.
        is_script_answer = bool(rounds) and answer == rounds[-1].script_answer
        return (*self.build_messages(), AssistantMessage(_SCRIPT_ANSWER_NOTICE if is_script_answer else answer))

    def _iter_evidence(self, round_: Round) -> Iterator[Evidence]:
        return (self._history.evidence[state.evidence_id] for state in round_.calls if state.result)

    def _count_tokens(self, messages: tuple[Message, ...]) -> int:
        return self._prefix_tokens + sum(message.tokens for message in messages)

    def _count_rounds_to_summarize(self, retained_tokens: int) -> int:
        """Count the rounds to summarise. The newest is always retained, and earlier ones within `retained_tokens`."""
        history = self._history
        summarized_rounds = history.compaction.summarized_rounds if history.compaction else 0
        for round_ in reversed(history.rounds[summarized_rounds:]):
            retained_tokens -= sum(message.tokens for message in self._render_round(round_, self._limits.result_tokens))
            if retained_tokens < 0:
                return min(round_.number, len(history.rounds) - 1)
        return summarized_rounds

    def _render_messages(self, compaction: ContextCompacted | None, compacted_at: int) -> tuple[Message, ...]:
        started = self._history.started
        messages = (
            [*self._carry_earlier_documents(), started.opening_message, *self._build_compaction_summary(compaction)]
            if compaction
            else [*started.earlier_messages, started.opening_message]
        )
        for round_ in self._history.rounds[compaction.summarized_rounds if compaction else 0 :]:
            preview_tokens = compaction.preview_tokens if compaction and round_.number <= compacted_at else None
            messages += self._render_round(round_, preview_tokens or self._limits.result_tokens)
        return tuple(messages)

    def _carry_earlier_documents(self) -> tuple[Message, ...]:
        """Return a message with the documents of the earlier messages, which compaction removes."""
        documents = tuple(list_documents(self._history.started.earlier_messages))
        return (UserMessage(_EARLIER_DOCUMENTS_NOTICE, documents=documents),) if documents else ()

    def _build_compaction_summary(self, compaction: ContextCompacted) -> tuple[Message, ...]:
        if not (compaction.summarized_rounds or self._history.started.earlier_messages):
            return ()
        key = (compaction.summarized_rounds, compaction.summary_tokens)
        if key not in self._summary_cache:
            evidence_items = self._history.list_evidence(compaction.summarized_rounds)
            log = build_evidence_log(evidence_items, self._history.started.goal, compaction.summary_tokens)
            self._summary_cache = {key: UserMessage(f"{_SUMMARY_INTRODUCTION}\n{wrap_untrusted(log)}")}
        return (self._summary_cache[key],)

    def _render_round(self, round_: Round, preview_tokens: int) -> tuple[Message, ...]:
        key = (round_.number, preview_tokens)
        if key not in self._round_cache:
            messages: list[Message] = [round_.reply]
            if round_.calls:
                messages.append(
                    ToolResults(tuple(self._render_result(state, preview_tokens) for state in round_.calls))
                )
            if prompt := _build_retry_prompt(round_):
                messages.append(UserMessage(prompt))
            self._round_cache[key] = tuple(messages) if len(messages) > 1 else ()
        return self._round_cache[key]

    def _render_result(self, state: ToolCallState, preview_tokens: int) -> ToolResult:
        if state.result is None and state.children:
            return ToolResult(
                f"Error: the task ended before this script did. {format_script_calls(state)}", is_error=True
            )
        if state.result is None:
            outcome = "may or may not have taken effect" if state.intent_count else "was not run"
            return ToolResult(f"Error: the task ended, and this call {outcome}.", is_error=True)
        evidence = self._history.evidence[state.evidence_id]
        text = evidence.build_excerpt(preview_tokens - UNTRUSTED_TAG_TOKENS, self._history.started.goal)
        if state.result.status not in _NOT_RUN_STATUSES:
            text = wrap_untrusted(text)
        if state.edit:
            text = f"{format_edit(state)}\n{text}"
        return (
            ToolResult(text)
            if state.result.status is ToolCallStatus.OK
            else ToolResult(f"Error: {text}", is_error=True)
        )


def _build_retry_prompt(round_: Round) -> str:
    """Return the message that asks the model to reply again, or "" if the reply of `round_` was usable."""
    if round_.rejection:
        return f"Your answer was rejected. {round_.rejection}\nGive the whole answer again, as only the JSON value."
    if round_.calls or round_.is_answer:
        return ""
    if round_.reply.defect == "malformed_call":
        return _MALFORMED_CALL_PROMPT
    return _EMPTY_REPLY_PROMPT if round_.complete else _TRUNCATED_REPLY_PROMPT
