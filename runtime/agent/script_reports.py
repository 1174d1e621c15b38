"""Tells the model which calls a script made, since their results do not enter its context."""

from collections import Counter

from runtime.agent.history import ToolCallState
from runtime.agent.journal import ToolCallStatus

# Longer arguments are omitted and never truncated, because redaction would not recognise a truncated secret.
_MAX_ARGUMENT_CHARACTERS = 200
_MAX_LISTED_READ_COUNT = 10


def format_script_calls(script: ToolCallState) -> str:
    """List the calls of a script that did not finish: every write and failure, and the first successful reads."""
    if not script.children:
        return "No tool was called."
    unlisted_ids = [child.evidence_id for child in script.children if child.is_successful_read][_MAX_LISTED_READ_COUNT:]
    lines = [
        "Calls so far. Do not repeat a write; `await kernel_read_task_evidence(id=...)` returns a result:",
        *(_format_call(child) for child in script.children if child.evidence_id not in unlisted_ids),
    ]
    if unlisted_ids:
        lines.append(f"And {len(unlisted_ids)} more reads, up to {unlisted_ids[-1]}.")
    return "\n".join(lines)


def format_successful_writes(script: ToolCallState) -> str:
    """Count the writes of each tool, so that the model does not take a script without a value for a failed one."""
    counts = Counter(child.request[0] for child in script.children if child.is_successful_write)
    return "Writes done: " + ", ".join(f"{tool} ({count})" for tool, count in counts.items()) if counts else ""


def format_failed_writes(script: ToolCallState) -> str:
    """List the failed writes and the calls that were not run. The script caught their errors, and may hide them."""
    lines = [
        _format_call(child)
        for child in script.children
        if child.result
        and child.result.status is not ToolCallStatus.OK
        and (child.result.is_write or child.result.status is not ToolCallStatus.ERROR)
    ]
    return "\n".join(["Calls that did not succeed:", *lines]) if lines else ""


def format_edit(call: ToolCallState) -> str:
    return f"An approver changed the arguments of {call.request[0]} to {call.canonical_arguments}."


def _format_call(call: ToolCallState) -> str:
    arguments = call.canonical_arguments if len(call.canonical_arguments) <= _MAX_ARGUMENT_CHARACTERS else "{…}"
    status = call.result.status if call.result else "not run"
    outcome = "may or may not have taken effect" if call.has_unknown_outcome else status
    return f"{call.evidence_id} {call.request[0]} {arguments}: {outcome}"
