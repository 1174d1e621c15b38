"""Runs a `kernel.run_script` call. The script's own calls go through the tool invoker, and are journalled.

No sandbox state is stored. A resumed script runs again from its start, and takes each journalled result in place of
the call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runtime.agent.history import ToolCallState
from runtime.agent.journal import ScriptCall, ScriptCallsAwaited, ToolCallCompleted, ToolCallStatus
from runtime.agent.outcomes import Paused
from runtime.agent.script_reports import (
    format_edit,
    format_failed_writes,
    format_script_calls,
    format_successful_writes,
)
from runtime.agent.tool_invoker import MAX_CALLS_PER_ROUND, Invocation, ToolInvoker
from runtime.agent.tool_scheduler import run_tool_calls
from runtime.catalogue.schema import ScriptLimits
from runtime.fallback.clock import Clock
from runtime.scripts.sandbox import (
    CallFailure,
    FunctionCall,
    SandboxCrashed,
    Script,
    ScriptAborted,
    ScriptOutput,
    check_usage,
    execute_script,
)
from runtime.scripts.tool import RUN_SCRIPT, map_function_names
from runtime.tools.kernel import READ_EVIDENCE

_MAX_EXECUTION_COUNT = 2
# About the length of a model's own longest reply, by default.
_MAX_ANSWER_CHARACTERS = 32_000
_DIVERGENCE_MESSAGE = "The script was resumed, but did not repeat its earlier calls exactly, so it was stopped."


class _ScriptSuspended(Exception):
    """A call of the script has no result yet. `pause` is None if the task's deadline has passed."""

    def __init__(self, pause: Paused | None) -> None:
        self.pause = pause


@dataclass
class ScriptRunner:
    invoker: ToolInvoker
    limits: ScriptLimits
    clock: Clock

    def run_script(self, invocation: Invocation) -> Paused | None:
        """Run or resume the script, and journal its result unless it has to wait or the deadline passes."""
        state, invoker = invocation.state, self.invoker
        if not state.children:
            event = {"round": state.id.round_number, "tool": RUN_SCRIPT, "evidence": state.evidence_id}
            invoker.journal.record_trace_event("script_started", event | {"code": invocation.arguments["code"]})
        try:
            # Before the replay, so that a script which must wait again starts no sandbox.
            self.resolve_calls(state.children)
            output = self._execute_with_retry(invocation)
        except _ScriptSuspended as suspension:
            return suspension.pause
        invoker.record_results((state, self._build_result(state, output)))
        return None

    def _build_result(self, state: ToolCallState, output: ScriptOutput) -> ToolCallCompleted:
        if output.failed:
            text = f"{output.text}\n{format_script_calls(state)}"
            return ToolCallCompleted(state.id.index, RUN_SCRIPT, ToolCallStatus.ERROR, text)
        failures = format_failed_writes(state)
        # The model must first read any failed write, and the result of any other call in its reply.
        is_answer = (
            output.is_answer
            and not failures
            and len(self.invoker.history.rounds[-1].calls) == 1
            and 0 < len(output.text.strip()) <= _MAX_ANSWER_CHARACTERS
        )
        parts = [output.text] if is_answer else [output.text, format_successful_writes(state), failures]
        text = "\n".join(filter(None, parts)) or "The script returned nothing."
        return ToolCallCompleted(state.id.index, RUN_SCRIPT, ToolCallStatus.OK, text, is_answer=is_answer)

    def resolve_calls(self, calls: Sequence[ToolCallState]) -> None:
        """Run those of a script's `calls` that have no result. Raise `_ScriptSuspended` if one still has none."""
        if any(call.result is None for call in calls):
            pause = run_tool_calls(calls, self.invoker, self.run_script)
            if any(call.result is None for call in calls):
                raise _ScriptSuspended(pause)

    def _execute_with_retry(self, invocation: Invocation) -> ScriptOutput:
        """Replay once after a crash, because a signal that stops the worker may also end the sandbox process."""
        for _ in range(_MAX_EXECUTION_COUNT):
            self.invoker.journal.checkpoint()
            try:
                return self._execute_once(invocation)
            except SandboxCrashed:
                continue
        return ScriptOutput("The script's sandbox crashed, or could not start.", failed=True)

    def _execute_once(self, invocation: Invocation) -> ScriptOutput:
        state, invoker = invocation.state, self.invoker
        # The journal takes precedence, because a tool may have been removed since the script called it.
        tool_names = map_function_names(invoker.executor, invoker.kernel_tools.values()) | {
            call.function: call.tool for call in state.script_calls
        }
        started_at = state.script_started_at or self.clock.now()
        call_source = _ScriptCallSource(state, invoker, tool_names, started_at, self.limits, self.resolve_calls)
        invoker.journal.release_pooled_resources()
        output = execute_script(
            Script(invocation.arguments["code"], tool_names, started_at, invocation.call_key),
            call_source.run_calls,
            self.limits,
            invoker.get_remaining_seconds(),
        )
        has_diverged = not output.failed and call_source.next_index < len(state.children)
        return ScriptOutput(_DIVERGENCE_MESSAGE, failed=True) if has_diverged else output


@dataclass
class _ScriptCallSource:
    """Provides the results for one execution of a script: from the journal, or else by making the calls."""

    state: ToolCallState
    invoker: ToolInvoker
    tool_names: dict[str, str]
    started_at: float
    limits: ScriptLimits
    resolve_calls: Callable[[Sequence[ToolCallState]], None]
    next_index: int = 0

    def run_calls(self, function_calls: Sequence[FunctionCall]) -> list[str | CallFailure]:
        state, history = self.state, self.invoker.history
        calls = [
            ScriptCall(call.name, self.tool_names[call.name], call.arguments)
            for call in function_calls[:MAX_CALLS_PER_ROUND]
        ]
        batch = slice(self.next_index, self.next_index + len(calls))
        if self.next_index == len(state.children):
            check_usage(history.script_call_count + len(calls), history.script_character_count, self.limits)
            self.invoker.record_entries(ScriptCallsAwaited(state.id.index, tuple(calls), self.started_at))
            self.resolve_calls(state.children[batch])
            self.invoker.journal.release_pooled_resources()
        elif calls != state.script_calls[batch]:
            raise ScriptAborted(_DIVERGENCE_MESSAGE)
        self.next_index = batch.stop
        if edits := [format_edit(child) for child in state.children[batch] if child.edit]:
            # The rest of the script would act on the arguments that it had passed.
            raise ScriptAborted(f"The script was stopped. {' '.join(edits)}")
        return [self._get_result_text(child) for child in state.children[batch]]

    def _get_result_text(self, child: ToolCallState) -> str | CallFailure:
        result, arguments = child.result, child.request[1]
        assert result is not None
        if result.status is not ToolCallStatus.OK:
            return CallFailure(result.text)
        if result.tool == READ_EVIDENCE and arguments.keys() == {"id"}:
            # The tool's own result is only the first page.
            return self.invoker.history.evidence[arguments["id"]].text
        return result.text
