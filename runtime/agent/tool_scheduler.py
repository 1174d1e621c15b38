"""Schedules the tool calls of one reply, or those that a script awaits together.

Adjacent reads that are neither `local` nor `reusable` run concurrently. All other calls run one at a time, in order,
except that adjacent calls of client tools go to the client together.
"""

from collections.abc import Callable, Sequence
from itertools import batched

from runtime.agent.history import ToolCallState
from runtime.agent.journal import ToolCallCompleted
from runtime.agent.outcomes import Paused, PauseReason
from runtime.agent.tool_invoker import Invocation, ToolInvoker
from runtime.scripts.tool import RUN_SCRIPT
from runtime.tools.approvals import ApprovalRequest

_MAX_CONCURRENT_READS = 16


def run_tool_calls(
    calls: Sequence[ToolCallState], invoker: ToolInvoker, run_script: Callable[[Invocation], Paused | None]
) -> Paused | None:
    """Resolve each of `calls` that has no result, until the deadline passes or the task must pause."""
    pending_calls = [call for call in calls if call.result is None]
    queued_reads: list[Invocation] = []
    # If calls wait for several reasons, the task pauses for the first.
    awaited: dict[PauseReason, frozenset[str]] = dict.fromkeys(("tool_results", "approval", "children"), frozenset())

    def flush_reads() -> None:
        for batch in batched(queued_reads, _MAX_CONCURRENT_READS, strict=False):
            if invoker.get_remaining_seconds() > 0:
                invoker.invoke_concurrently(batch)
        queued_reads.clear()

    invoker.refresh_access()
    for index, call in enumerate(pending_calls):
        if awaited["tool_results"] and not _can_join_client_calls(call, pending_calls[:index], invoker):
            break
        if not (is_concurrent := invoker.allows_concurrency(call)):
            flush_reads()
        if invoker.get_remaining_seconds() <= 0:
            return None
        authorization = invoker.authorize_call(call)
        if isinstance(authorization, Invocation) and is_concurrent:
            queued_reads.append(authorization)
        elif pause := _run_call(authorization, invoker, run_script):
            awaited[pause.waits_for] |= pause.awaited
        if awaited["approval"]:
            flush_reads()
            awaited["approval"] |= _request_approvals(pending_calls[index + 1 :], invoker)
            break
    flush_reads()
    return next((Paused(reason, awaited=keys) for reason, keys in awaited.items() if keys), None)


def _can_join_client_calls(call: ToolCallState, earlier_calls: Sequence[ToolCallState], invoker: ToolInvoker) -> bool:
    """A duplicate waits for the first call's result, from which the invoker decides whether to refuse it."""
    return invoker.is_client_call(call) and all(earlier.request != call.request for earlier in earlier_calls)


def _run_call(
    authorization: Invocation | ToolCallCompleted | ApprovalRequest,
    invoker: ToolInvoker,
    run_script: Callable[[Invocation], Paused | None],
) -> Paused | None:
    match authorization:
        case ApprovalRequest(key):
            return Paused("approval", awaited=frozenset([key]))
        case Invocation(tool=tool) if tool.name == RUN_SCRIPT:
            return run_script(authorization)
        case Invocation(tool=tool, call_key=call_key) if not invoker.invoke_call(authorization):
            return Paused("tool_results" if tool.is_client else "children", awaited=frozenset([call_key]))
    return None


def _request_approvals(calls: Sequence[ToolCallState], invoker: ToolInvoker) -> frozenset[str]:
    """Request the approvals of `calls` and return the pending keys, so that an approver can decide them together."""
    return frozenset(request.key for request in map(invoker.request_approval, calls) if request)
