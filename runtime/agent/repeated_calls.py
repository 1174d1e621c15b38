"""Detects tool calls that repeat without progress, and tracks writes with an unknown outcome."""

import json

from runtime.agent.journal import ToolCallCompleted, ToolCallStatus
from runtime.agent.waits import MIN_LONG_POLL_SECONDS, is_requested_wait, is_wait_tool
from runtime.scripts.tool import RUN_SCRIPT

# A tool's name, and its arguments as canonical JSON.
_CallKey = tuple[str, str]


class RepeatedCallDetector:
    def __init__(self) -> None:
        # The hash of each call's latest result, and how many consecutive times it was returned. A new write clears it.
        self._results: dict[_CallKey, tuple[int, int]] = {}
        self._last_write: _CallKey | None = None
        self._has_new_result_since_write = False
        self._last_write_was_wait = False
        self._last_executed_tool = ""
        self._tools_with_unknown_outcome: set[str] = set()
        self._calls_with_unknown_outcome: set[_CallKey] = set()
        # The evidence id of each write that succeeded in a script which has ended.
        self._script_writes: dict[_CallKey, str] = {}

    def record_result(self, result: ToolCallCompleted, arguments: str) -> None:
        call = (result.tool, arguments)
        was_requested_wait = bool(result.wait_seconds) and is_requested_wait(json.loads(arguments), result.wait_seconds)
        # Time has passed, so polling again may give a new result. A slow tool in a loop of its own is not a wait.
        is_long_poll = was_requested_wait or result.wait_seconds >= MIN_LONG_POLL_SECONDS
        if is_long_poll or (result.wait_seconds and result.tool != self._last_executed_tool):
            self.reset_result_counts()
        if result.status in (ToolCallStatus.OK, ToolCallStatus.ERROR):
            self._last_executed_tool = result.tool
        if result.is_write and result.status is ToolCallStatus.OK:
            self._last_write_was_wait = was_requested_wait and is_wait_tool(result.tool)
            if call != self._last_write:
                self._results.clear()
            self._results.pop(call, None)
            self._last_write, self._has_new_result_since_write = call, False
            self._tools_with_unknown_outcome.discard(result.tool)
            self._calls_with_unknown_outcome.discard(call)
            self._script_writes.pop(call, None)
        elif result.status not in (ToolCallStatus.REPEATED, ToolCallStatus.UNKNOWN):
            previous_hash, count = self._results.get(call, (0, 0))
            is_same_result = call in self._results and previous_hash == hash(result.text)
            self._results[call] = (hash(result.text), count + 1 if is_same_result else 1)
            # A script's value is not a read: its own calls have been recorded already.
            is_read_result = result.status is ToolCallStatus.OK and result.tool != RUN_SCRIPT
            self._has_new_result_since_write |= is_read_result and (not is_same_result or self._last_write_was_wait)

    def reset_result_counts(self) -> None:
        """Let each call run again although it kept giving the same result. A duplicate write is still refused."""
        self._results = {key: (text_hash, 0) for key, (text_hash, _) in self._results.items()}

    def record_unknown_outcome(self, tool: str, arguments: str) -> None:
        self._tools_with_unknown_outcome.add(tool)
        self._calls_with_unknown_outcome.add((tool, arguments))

    def record_script_write(self, tool: str, arguments: str, evidence_id: str) -> None:
        self._script_writes[tool, arguments] = evidence_id

    def find_script_write(self, tool: str, arguments: str) -> str | None:
        """Return the evidence id of this write if an earlier script made it, so that a rerun would repeat it."""
        return self._script_writes.get((tool, arguments))

    def has_unknown_outcome(self, tool: str, arguments: str) -> bool:
        """True for all calls to `tool` until a write to it succeeds, since a retry may change the arguments."""
        return tool in self._tools_with_unknown_outcome or (tool, arguments) in self._calls_with_unknown_outcome

    def is_duplicate_write(self, tool: str, arguments: str) -> bool:
        """Whether this repeats the last write with no new read result since.

        After a new result, the same write can be a new step, such as turning to the next page.
        """
        return self._last_write == (tool, arguments) and not self._has_new_result_since_write

    def count_identical_results(self, tool: str, arguments: str) -> int:
        return self._results.get((tool, arguments), (0, 0))[1]
