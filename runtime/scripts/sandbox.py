"""Executes one script in a sandbox process of its own, with no files, network or environment.

Execution is deterministic: the clock and the random seed are fixed, and results are delivered in the order in which
their calls were awaited. So a script resumes by running again and receiving the same results.
"""

import keyword
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pydantic_monty as monty

from runtime.catalogue.schema import ScriptLimits
from runtime.scripts.static_checks import find_unawaited_call
from runtime.scripts.values import MAX_VALUE_CHARACTERS, dump_value, parse_result
from runtime.text.strings import clean_text

logger = logging.getLogger(__name__)

_TIME_LIMIT_MESSAGE = "The script exceeded its time limit."
_NICENESS = 10
_MAX_TIMEOUT_SECONDS = 600
# A call takes two suspensions, and one more delivers its result. The rest are for refused imports and name lookups.
_SUSPENSIONS_PER_CALL = 4
_EXTRA_SUSPENSIONS = 100
# The file name that Monty gives to the second feed, which is the script. The first is the prelude.
_SCRIPT_FILENAME = "<python-input-1>"
# Monty hands a host function's call over at once, awaited or not. The coroutine gives it Python's semantics: a call
# runs only when it is awaited. Monty's generator expressions are lists, which its own `next` rejects.
_PRELUDE = """
import asyncio, json, math, re
async def _run_call(index):
    return await _await_call(index)
_next_item = next
def next(iterable, *default):
    return _next_item(iter(iterable), *default)
def final_answer(answer):
    _end_with_answer(answer)
def _bind_function(name):
    return lambda *positional, **arguments: _run_call(_create_call(name, positional, arguments))
"""


@dataclass(frozen=True)
class Script:
    code: str
    function_names: Collection[str]
    # The Unix time that the script's clock shows throughout.
    started_at: float
    random_seed: str


@dataclass(frozen=True)
class FunctionCall:
    name: str
    # The text of a JSON object.
    arguments: str


@dataclass(frozen=True)
class CallFailure:
    """The result of a call that raises `RuntimeError` in the script."""

    message: str


@dataclass(frozen=True)
class ScriptOutput:
    """What the script printed, and its value or its error."""

    text: str
    failed: bool = False
    # The script ended with `final_answer`, and `text` is only its argument.
    is_answer: bool = False


class ScriptAborted(Exception):
    """Ends a script with this message. The script cannot catch it."""


class SandboxCrashed(Exception):
    """The sandbox process did not start, or ended for a reason other than a limit, such as a signal."""


# Runs the first one or more of the given calls, and returns a result text or a `CallFailure` for each of those.
type CallRunner = Callable[[Sequence[FunctionCall]], Sequence[str | CallFailure]]


def execute_script(script: Script, run_calls: CallRunner, limits: ScriptLimits, timeout_seconds: float) -> ScriptOutput:
    """Run `script`. `timeout_seconds` is the wall-clock limit between two calls. Exceptions of `run_calls` other than
    `ScriptAborted` propagate.
    """
    if line_number := find_unawaited_call(script.code, script.function_names):
        return ScriptOutput(f"Line {line_number}: this call lacks await, so the script was not run.", failed=True)
    printed = monty.CollectString(MAX_VALUE_CHARACTERS)
    try:
        with _open_session(script, limits, timeout_seconds) as session:
            session.feed_run(_build_prelude(script))
            first_snapshot = session.feed_start(script.code, print_callback=printed)
            output = _Execution(script, run_calls, limits).run_to_completion(first_snapshot)
            if output.is_answer:
                return output
            text, failed = output.text, False
    except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
        text, failed = _format_error(error), True
    except monty.MontyCrashedError as error:
        if not error.timed_out:
            raise SandboxCrashed from error
        text, failed = _TIME_LIMIT_MESSAGE, True
    except (ScriptAborted, monty.MontyError) as error:
        text, failed = str(error), True
    printed_text = printed.output.rstrip("\n")
    # An error comes first, because an excerpt of a long result always includes its start.
    parts = [text, printed_text and f"Printed:\n{printed_text}"] if failed else [printed_text, text]
    return ScriptOutput(clean_text("\n".join(filter(None, parts))), failed)


@contextmanager
def _open_session(script: Script, limits: ScriptLimits, timeout_seconds: float) -> Iterator[monty.MontySession]:
    """Start a process for this script alone, so that no script waits for another's or shares memory with it."""
    resource_limits = monty.ResourceLimits(
        max_feed_duration_secs=limits.cpu_seconds,
        max_memory=limits.memory_mb * 2**20,
        max_suspensions=limits.calls * _SUSPENSIONS_PER_CALL + _EXTRA_SUSPENSIONS,
    )
    os_policy = monty.OSPolicy(
        datetime=datetime.fromtimestamp(script.started_at, UTC), random_start={"seed": script.random_seed}, sleep="zero"
    )
    with ExitStack() as stack:
        try:
            pool = monty.Monty(
                min_processes=0,
                request_timeout=min(max(timeout_seconds, 1), _MAX_TIMEOUT_SECONDS),
                # Monty measures CPU time only on Linux.
                execution_clock="cpu" if sys.platform == "linux" else "wall",
            )
            session = stack.enter_context(
                stack.enter_context(pool).checkout(limits=resource_limits, os_policy=os_policy)
            )
        except (OSError, RuntimeError) as error:
            logger.error("The script sandbox did not start: %s", error)
            raise SandboxCrashed from error
        if process_id := session.worker_pid:
            _lower_priority(process_id)
        yield session


def _lower_priority(process_id: int) -> None:
    """Make the process yield the CPU to the worker, and make Linux end it first when memory runs out."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process_id, _NICENESS)
    with suppress(OSError):
        Path(f"/proc/{process_id}/oom_score_adj").write_text("1000")


def _build_prelude(script: Script) -> str:
    names = sorted(set(re.findall(r"\w+", script.code)).intersection(script.function_names))
    bindings = (
        f"{name} = _bind_function({name!r})" for name in names if name.isidentifier() and not keyword.iskeyword(name)
    )
    return _PRELUDE + "\n".join(bindings)


class _Execution:
    """Answers the suspensions of one running script."""

    def __init__(self, script: Script, run_calls: CallRunner, limits: ScriptLimits) -> None:
        self._function_names = script.function_names
        self._run_calls = run_calls
        self._limits = limits
        self._created_count = 0
        self._character_count = 0
        # Bounds this thread's CPU time for converting the script's values. Time in `run_calls` moves it forward.
        self._cpu_deadline = time.thread_time() + limits.cpu_seconds
        # By the index that `_create_call` returned.
        self._unawaited_calls: dict[int, FunctionCall] = {}
        # Both by Monty's call id.
        self._awaited_calls: dict[int, FunctionCall] = {}
        self._undelivered_results: dict[int, str | CallFailure] = {}

    def run_to_completion(self, snapshot: monty.SyncSnapshot) -> ScriptOutput:
        while not isinstance(snapshot, monty.MontyComplete):
            if time.thread_time() > self._cpu_deadline:
                raise ScriptAborted(_TIME_LIMIT_MESSAGE)
            match snapshot:
                case monty.FutureSnapshot():
                    snapshot = snapshot.resume(self._take_oldest_result(sorted(snapshot.pending_call_ids)))
                case monty.FunctionSnapshot(function_name="_create_call", args=(str(name), positional, dict(keywords))):
                    snapshot = snapshot.resume(self._create_call(name, positional, keywords))
                case monty.FunctionSnapshot(function_name="_await_call", args=(int(index),)) if (
                    index in self._unawaited_calls
                ):
                    self._awaited_calls[snapshot.call_id] = self._unawaited_calls.pop(index)
                    snapshot = snapshot.resume({"future": ...})
                case monty.FunctionSnapshot(function_name="_end_with_answer", args=(answer,)):
                    return ScriptOutput(clean_text(self._format_value(answer)), is_answer=True)
                case _:
                    # With no mounts and no handlers, this raises the matching error in the script.
                    snapshot = snapshot.resume_auto()
        return ScriptOutput(self._format_value(snapshot.output))

    def _create_call(self, name: str, positional: Any, keywords: dict[str, Any]) -> monty.ExternalResult:
        if name not in self._function_names:
            return {"exc_type": "NameError", "message": "No tool has this name."}
        if positional:
            return {"exc_type": "TypeError", "message": f"{name}() takes keyword arguments only."}
        try:
            arguments = dump_value(keywords)
        except ValueError as error:
            return {"exc_type": "TypeError", "message": f"The arguments of {name}() cannot be sent: {error}."}
        self._created_count += 1
        self._character_count += len(arguments)
        check_usage(self._created_count, self._character_count, self._limits)
        self._unawaited_calls[self._created_count] = FunctionCall(name, arguments)
        return {"return_value": self._created_count}

    def _take_oldest_result(self, pending_ids: list[int]) -> dict[int, monty.ExternalSettledResult]:
        """Deliver one result at a time, so that the order in which coroutines continue never varies."""
        oldest_id = pending_ids[0]
        if oldest_id not in self._undelivered_results:
            call_ids = [call_id for call_id in pending_ids if call_id in self._awaited_calls]
            started_at = time.thread_time()
            results = self._run_calls([self._awaited_calls[call_id] for call_id in call_ids])
            self._cpu_deadline += time.thread_time() - started_at
            for call_id, result in zip(call_ids, results, strict=False):
                del self._awaited_calls[call_id]
                self._undelivered_results[call_id] = result
        result = self._undelivered_results.pop(oldest_id)
        if isinstance(result, CallFailure):
            return {oldest_id: {"exc_type": "RuntimeError", "message": result.message}}
        # Counted here, because a read of evidence returns far more text than the journal stores for it.
        self._character_count += len(result)
        check_usage(self._created_count, self._character_count, self._limits)
        return {oldest_id: {"return_value": parse_result(result)}}

    def _format_value(self, value: Any) -> str:
        if skipped_calls := [*self._unawaited_calls.values(), *self._awaited_calls.values()]:
            names = ", ".join(dict.fromkeys(call.name for call in skipped_calls))
            raise ScriptAborted(
                f"The script ended without awaiting {len(skipped_calls)} calls, which did not run: {names}."
            )
        try:
            text = dump_value(value)
        except ValueError as error:
            raise ScriptAborted(f"The script ran to its end, but its value cannot be returned: {error}.") from None
        return "" if value is None else value if isinstance(value, str) else text


def check_usage(call_count: int, character_count: int, limits: ScriptLimits) -> None:
    """Raise `ScriptAborted` if the calls, or the characters of their arguments and results, exceed `limits`."""
    if call_count > limits.calls:
        raise ScriptAborted(f"The scripts of a task may make at most {limits.calls} calls.")
    if character_count > limits.characters:
        raise ScriptAborted(f"The scripts of a task may send and receive at most {limits.characters} characters.")


def _format_error(error: monty.MontySyntaxError | monty.MontyRuntimeError) -> str:
    cause = error.display("type-msg")
    if len(cause) > MAX_VALUE_CHARACTERS:
        cause = f"{type(error.exception()).__name__}, with a message of over {MAX_VALUE_CHARACTERS} characters"
    frames = [frame for frame in error.traceback() if frame.filename == _SCRIPT_FILENAME]
    return f"Line {frames[-1].line}: {(frames[-1].source_line or '').strip()}\n{cause}" if frames else cause
