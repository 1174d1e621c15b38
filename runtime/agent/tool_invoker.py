"""The one path of a task's tool call: policy, validation, approval, write intent, execution and journal.

`authorize_call` is the only source of an `Invocation`, and only an `Invocation` can run. The caller decides the order.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from runtime.agent.history import History, ToolCallState
from runtime.agent.journal import (
    ApprovalRequested,
    ArgumentsEdited,
    Journal,
    JournalEntry,
    ToolCallCompleted,
    ToolCallStatus,
    WriteIntentRecorded,
)
from runtime.agent.result_cache import ToolResultCache
from runtime.agent.script_reports import format_script_calls
from runtime.agent.waits import is_wait
from runtime.scripts.tool import RUN_SCRIPT
from runtime.text.strings import clean_json, clean_text, dump_compact_json
from runtime.tools.approvals import ApprovalRequest, Approver, Verdict
from runtime.tools.arguments import decode_arguments
from runtime.tools.base import Deferred, Effect, Tool, ToolError
from runtime.tools.client import ClientCall, ToolClient
from runtime.tools.executor import AccessDecision, ToolExecutor, ToolOutput
from runtime.tools.kernel import CALL_TOOL, PROXY_TOOL
from runtime.tools.tool_listing import FORCE_REFRESH

MAX_CALLS_PER_ROUND = 128
# Lets a tool report its own timeout, whose message is more specific.
_GRACE_SECONDS = 0.5
_UNKNOWN_OUTCOME_NOTICE = "An earlier call to this tool got no answer, so this write may already have happened."
_RESTORED_NOTICE = "This task was restored from a backup, so this write may already have happened."
_INTERRUPTED_NOTICE = "An earlier try was interrupted, and may have taken effect."


@dataclass(frozen=True)
class Invocation:
    """A call that has passed policy and validation."""

    state: ToolCallState
    tool: Tool
    # Becomes `ToolContext.call_key`.
    call_key: str
    # None when the call needs no approval.
    approval: ApprovalRequest | None

    @property
    def arguments(self) -> dict[str, Any]:
        arguments = self.state.request[1]
        return {name: value for name, value in arguments.items() if name != FORCE_REFRESH or not self.tool.reusable}

    @property
    def is_write(self) -> bool:
        return self.tool.effect is not Effect.READ


class _Rollback(Exception):
    """Aborts the transaction of a local write that failed with `output`."""

    def __init__(self, output: ToolOutput) -> None:
        self.output = output


@dataclass
class ToolInvoker:
    history: History
    journal: Journal
    executor: ToolExecutor
    kernel_tools: dict[str, Tool]
    approver: Approver
    result_cache: ToolResultCache
    repeat_limit: int
    get_remaining_seconds: Callable[[], float]
    get_restore_id: Callable[[], str]
    tool_client: ToolClient
    find_repeat_warning: Callable[[str], str]

    def refresh_access(self) -> None:
        """Reload the tool rules, so that an edit applies to a running task."""
        self.executor.refresh_access()

    def allows_concurrency(self, state: ToolCallState) -> bool:
        """Whether the call, once authorized, may be passed to `invoke_concurrently`."""
        tool = self._find_tool(state)
        return tool is None or (tool.effect is Effect.READ and not (tool.local or tool.reusable or tool.is_client))

    def is_client_call(self, state: ToolCallState) -> bool:
        tool = self._find_tool(state)
        return tool is not None and tool.is_client

    def authorize_call(self, state: ToolCallState) -> Invocation | ToolCallCompleted | ApprovalRequest:
        """Return the call ready to run, its journaled refusal, or its pending approval request."""
        authorization = self._evaluate_call(state)
        if isinstance(authorization, ToolCallCompleted):
            self.record_results((state, authorization))
        return authorization

    def request_approval(self, state: ToolCallState) -> ApprovalRequest | None:
        """Create the approval request of a call that will be authorized later, and return it if it is pending."""
        authorization = self._evaluate_call(state)
        return authorization if isinstance(authorization, ApprovalRequest) else None

    def invoke_call(self, invocation: Invocation) -> ToolCallCompleted | None:
        """Run the call and journal its result. Return None if it waits for sub-agents or for the client."""
        tool = invocation.tool
        self.journal.checkpoint()
        if invocation.is_write or not (tool.reusable or tool.name in self.kernel_tools):
            self.result_cache.clear()
        try:
            if tool.is_client:
                self._run_client_call(invocation)
            elif not invocation.is_write:
                self._run_read(invocation)
            elif tool.local:
                self._run_local_write(invocation)
            else:
                self._run_external_write(invocation)
        except Deferred:
            return None
        return invocation.state.result

    def invoke_concurrently(self, invocations: Sequence[Invocation]) -> None:
        """Run each read on its own thread, and journal all results in one append."""
        self.journal.checkpoint()
        self.result_cache.clear()
        running = [(invocation.state, self._start_call(invocation)) for invocation in invocations]
        self.record_results(*((state, wait_for_result()) for state, wait_for_result in running))

    def _find_tool(self, state: ToolCallState) -> Tool | None:
        name = state.request[0]
        return self.kernel_tools.get(name) or self.executor.find_tool(name)

    def _evaluate_call(self, state: ToolCallState) -> Invocation | ToolCallCompleted | ApprovalRequest:
        if state.intent_count and (tool := self._find_tool(state)) and tool.is_client:
            # The client already has this write, so its result is needed whatever the rules are now.
            return Invocation(state, tool, self._build_call_key(state), None)
        invocation = self._validate_call(state)
        if isinstance(invocation, ToolCallCompleted) or invocation.approval is None:
            return invocation
        if state.edit and state.edit.approval_key == invocation.approval.key:
            return invocation
        if not state.is_approval_requested:
            self.record_entries(ApprovalRequested(state.id.index, state.id.script_index))
        verdict = self.approver(invocation.approval)
        if verdict.state == "denied":
            message = _format_denial(invocation.approval, verdict)
            return ToolCallCompleted(state.id.index, invocation.tool.name, ToolCallStatus.DENIED, message)
        if verdict.state == "pending":
            return invocation.approval
        arguments = None if verdict.arguments is None else clean_json(dict(verdict.arguments))
        if arguments is None or (text := dump_compact_json(arguments, sort_keys=True)) == state.canonical_arguments:
            return invocation
        self.record_entries(ArgumentsEdited(state.id.index, text, invocation.approval.key, state.id.script_index))
        return self._evaluate_call(state)

    def _build_call_key(self, state: ToolCallState) -> str:
        """A retry has another `task_id` in its context, but must have the same keys."""
        return f"{self.history.started.task_id or self.executor.context.task_id}.{state.id}"

    def _validate_call(self, state: ToolCallState) -> Invocation | ToolCallCompleted:
        """Apply the tool policy, the schema and the limits on repeated calls."""
        tool = self._find_tool(state)
        name = tool.name if tool else state.request[0]

        def build_refusal(status: ToolCallStatus, reason: str) -> ToolCallCompleted:
            if state.intent_count:
                reason = f"{reason} {_INTERRUPTED_NOTICE}"
            elif state.children:
                reason = f"{reason}\n{format_script_calls(state)}"
            return ToolCallCompleted(state.id.index, name, status, reason)

        if state.call.name == CALL_TOOL and not (proxy_decision := self.executor.check_access(PROXY_TOOL)).allowed:
            return build_refusal(ToolCallStatus.REFUSED, f"{CALL_TOOL} cannot be used. {proxy_decision.message}")
        decision = self.executor.check_access(tool)
        if tool is None or not decision.allowed:
            return build_refusal(ToolCallStatus.REFUSED, f"{name} cannot be used. {decision.message}")
        if state.id.script_index is not None and name == RUN_SCRIPT:
            return build_refusal(ToolCallStatus.REFUSED, "Not run: a script cannot run another script.")
        if state.id.script_index is None and state.id.index >= MAX_CALLS_PER_ROUND:
            return build_refusal(
                ToolCallStatus.REFUSED, f"Not run: a reply may hold at most {MAX_CALLS_PER_ROUND} calls."
            )
        if not state.edit and (decoded := decode_arguments(state.request[1], tool.schema.portable)) != state.request[1]:
            state.decoded_arguments = decoded
        invocation = Invocation(state, tool, self._build_call_key(state), None)
        if problem := state.call.problem or tool.schema.find_argument_error(invocation.arguments):
            return build_refusal(ToolCallStatus.REFUSED, problem)
        if approval := self._build_approval_request(invocation, decision):
            invocation = replace(invocation, approval=approval)
        if message := self._check_repetition(invocation):
            return build_refusal(ToolCallStatus.REPEATED, message)
        return invocation

    def _build_approval_request(self, invocation: Invocation, decision: AccessDecision) -> ApprovalRequest | None:
        """`decision` was made without the arguments, so it has not evaluated the rules' conditions."""
        state, tool = invocation.state, invocation.tool
        key, arguments = f"{state.id}.{state.intent_count}", state.canonical_arguments
        if invocation.is_write and not tool.local and (restore_id := self.get_restore_id()):
            # The key differs, because an approval from before the backup may have been used since.
            return ApprovalRequest(f"{key}-{restore_id}", tool.name, arguments, _RESTORED_NOTICE, True, tool.parameters)
        if state.has_unknown_outcome or self.history.repeat_detector.has_unknown_outcome(tool.name, arguments):
            return ApprovalRequest(key, tool.name, arguments, _UNKNOWN_OUTCOME_NOTICE, True, tool.parameters)
        if invocation.is_write and not tool.repeatable and (warning := self.find_repeat_warning(tool.name)):
            return ApprovalRequest(key, tool.name, arguments, warning, True, tool.parameters)
        if decision.needs_approval:
            decision = self.executor.check_access(tool, invocation.arguments)
        if decision.needs_approval or state.is_approval_requested:
            return ApprovalRequest(key, tool.name, arguments, decision.message, False, tool.parameters)
        return None

    def _check_repetition(self, invocation: Invocation) -> str | None:
        """Return the refusal message if the call repeats earlier ones without progress."""
        state, is_from_script = invocation.state, invocation.state.id.script_index is not None
        detector, call = self.history.repeat_detector, (invocation.tool.name, state.canonical_arguments)
        if is_from_script and (evidence_id := detector.find_script_write(*call)):
            return (
                f"Not run again: this write succeeded in an earlier script; its result is {evidence_id}. "
                "Leave it out. To repeat it on purpose, call the tool outside a script."
            )
        if state.children or (invocation.tool.repeatable and self._has_completed_duplicate(state)):
            return None
        if detector.is_duplicate_write(*call) and invocation.approval is None and not invocation.tool.repeatable:
            return "Not run again: this very write has just succeeded. Go on, or give your final answer."
        # A loop in a script may well read one record many times, and its number of calls is limited.
        if not is_from_script and detector.count_identical_results(*call) >= self.repeat_limit:
            return "Not run again: this very call keeps giving the same result. Go on, or give your final answer."
        return None

    def _has_completed_duplicate(self, state: ToolCallState) -> bool:
        """Whether an identical call in the round of `state` has a result other than `REPEATED`.

        This occurs when a deferred call is validated again on resume.
        """
        return any(
            sibling.result and sibling.result.status is not ToolCallStatus.REPEATED and sibling.request == state.request
            for sibling in self.history.rounds[state.id.round_number - 1].calls
        )

    def _run_read(self, invocation: Invocation) -> None:
        state, tool, arguments = invocation.state, invocation.tool, invocation.arguments
        is_cacheable = tool.reusable and invocation.approval is None
        may_reuse = is_cacheable and not state.request[1].get(FORCE_REFRESH)
        if may_reuse and (text := self.result_cache.get(tool.name, arguments)) is not None:
            self.record_results(
                (state, ToolCallCompleted(state.id.index, tool.name, ToolCallStatus.OK, text, reused=True))
            )
            return
        if tool.local:
            started_at = monotonic()
            result = _build_result(invocation, self._run_inline(invocation), started_at)
        else:
            result = self._start_call(invocation)()
        if is_cacheable:
            self.result_cache.put(tool.name, arguments, result.text if result.status is ToolCallStatus.OK else None)
        self.record_results((state, result))

    def _run_local_write(self, invocation: Invocation) -> None:
        """Commit the tool's changes in one transaction with its result, which makes a write intent unnecessary."""
        try:
            with self.journal.atomic():
                try:
                    output = self._run_inline(invocation)
                except Deferred:
                    # The changes, such as a new sub-agent, commit without a result if this run still owns the task.
                    self.journal.append()
                    return
                if output.failed:
                    raise _Rollback(output)
                self.record_results((invocation.state, _build_result(invocation, output)))
        except _Rollback as rollback:
            result = _build_result(invocation, ToolOutput(rollback.output.text, failed=True))
            self.record_results((invocation.state, result))

    def _run_external_write(self, invocation: Invocation) -> None:
        state, tool = invocation.state, invocation.tool
        self.journal.record_trace_event("tool_started", _build_trace_data(state, tool.name))
        self.record_entries(WriteIntentRecorded(state.id.index, tool.name, state.id.script_index))
        self.record_results((state, self._start_call(invocation)()))

    def _run_client_call(self, invocation: Invocation) -> None:
        """Give the call to the client, and journal its result if it has one. A write commits with its intent."""
        state, tool = invocation.state, invocation.tool
        try:
            if not state.intent_count:
                with self.journal.atomic():
                    self.journal.append()
                    self.tool_client.send_call(
                        ClientCall(invocation.call_key, tool.name, deepcopy(invocation.arguments))
                    )
                    if invocation.is_write:
                        self.record_entries(WriteIntentRecorded(state.id.index, tool.name, state.id.script_index))
            output = self.tool_client.get_result(invocation.call_key)
        except ToolError as error:
            output = ToolOutput(clean_text(str(error)), failed=True)
        except KeyError:
            output = ToolOutput("The client's result was lost.", failed=True, outcome_unknown=True)
        if output:
            self.record_results((state, _build_result(invocation, output)))

    def _run_inline(self, invocation: Invocation) -> ToolOutput:
        return self.executor.run_call(*self._build_executor_arguments(invocation))

    def _start_call(self, invocation: Invocation) -> Callable[[], ToolCallCompleted]:
        """Start the tool on another thread, and return a function that waits for its result."""
        self.journal.release_pooled_resources()
        tool, arguments, call_key, timeout, is_script_call = self._build_executor_arguments(invocation)
        started_at, future = monotonic(), self.executor.start_call(tool, arguments, call_key, timeout, is_script_call)
        return lambda: _build_result(invocation, _wait_for_output(future, started_at, timeout), started_at)

    def _build_executor_arguments(self, invocation: Invocation) -> tuple[Tool, dict[str, Any], str, float, bool]:
        timeout = max(min(invocation.tool.timeout_seconds, self.get_remaining_seconds()), 0.001)
        is_script_call = invocation.state.id.script_index is not None
        # A copy, because a tool may mutate its arguments and the history must not change with them.
        return invocation.tool, deepcopy(invocation.arguments), invocation.call_key, timeout, is_script_call

    def record_results(self, *results: tuple[ToolCallState, ToolCallCompleted]) -> None:
        entries = []
        for state, result in results:
            outcome = {"status": result.status, "result": result.text, "reused": result.reused}
            self.journal.record_trace_event("tool_call", _build_trace_data(state, result.tool) | outcome)
            if state.decoded_arguments:
                # Decoding depends on the tool's schema, which a replay of the journal does not have.
                result = replace(result, decoded_arguments=state.canonical_arguments)
            script_index = state.id.script_index
            entries.append(result if script_index is None else replace(result, script_index=script_index))
        self.record_entries(*entries)

    def record_entries(self, *entries: JournalEntry) -> None:
        self.journal.append(*entries)
        for entry in entries:
            self.history.apply(entry)


def _build_result(invocation: Invocation, output: ToolOutput, started_at: float | None = None) -> ToolCallCompleted:
    status, text = ToolCallStatus.ERROR if output.failed else ToolCallStatus.OK, output.text
    if output.outcome_unknown and invocation.is_write:
        status, text = (
            ToolCallStatus.UNKNOWN,
            f"{text} The write may or may not have happened; check before repeating it.",
        )
    result = ToolCallCompleted(invocation.state.id.index, invocation.tool.name, status, text, invocation.is_write)
    seconds = 0 if started_at is None or output.failed else round(monotonic() - started_at, 3)
    return replace(result, wait_seconds=seconds) if is_wait(invocation.arguments, seconds) else result


def _build_trace_data(state: ToolCallState, tool_name: str) -> dict[str, Any]:
    arguments = state.request[1]
    data = {"round": state.id.round_number, "tool": tool_name, "arguments": arguments, "evidence": state.evidence_id}
    return data if state.id.script_index is None else data | {"script": state.evidence_id.partition(".")[0]}


def _wait_for_output(future: Future[ToolOutput], started_at: float, timeout: float) -> ToolOutput:
    try:
        return future.result(max(started_at + timeout + _GRACE_SECONDS - monotonic(), 0))
    except TimeoutError:
        return ToolOutput(f"The tool did not answer within {timeout:g} seconds.", failed=True, outcome_unknown=True)


def _format_denial(request: ApprovalRequest, verdict: Verdict) -> str:
    sentences = [
        "The call was not approved.",
        clean_text(verdict.note),
        request.reason if request.in_doubt else "",
    ]
    return " ".join(filter(None, sentences))
