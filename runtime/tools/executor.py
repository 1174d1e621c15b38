"""Decides whether a tool may be offered or run, and runs it. No other module does either."""

import logging
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from runtime.text.strings import clean_json, clean_text, dump_compact_json, is_number_text, truncate_text
from runtime.tools.availability import AvailabilityDiagnostic, AvailabilitySignals, diagnose_availability
from runtime.tools.base import Deferred, Effect, OutcomeUnknown, Tool, ToolContext, ToolError
from runtime.tools.policy import ApprovalRules, PolicyDenial, PolicyLayer, find_policy_denial
from runtime.tools.schema import UnusableSchema
from runtime.tools.threads import run_in_background
from runtime.toolset import build_wire_names

logger = logging.getLogger(__name__)

MAX_RESULT_CHARACTERS = 16_000_000
_MAX_ERROR_CHARACTERS = 20_000


@dataclass(frozen=True)
class Access:
    """The access rules for one task. A sub-agent's rules include those of all its ancestors."""

    layers: tuple[PolicyLayer, ...] = ()
    # The layers whose allow list must name an opt-in tool.
    agent_layers: tuple[PolicyLayer, ...] = ()
    approval: tuple[ApprovalRules, ...] = (ApprovalRules(),)
    signals: AvailabilitySignals = field(default_factory=AvailabilitySignals)
    # The signals of the ancestor tasks. A tool must be available under each of them too.
    inherited_signals: tuple[AvailabilitySignals, ...] = ()


@dataclass(frozen=True)
class AccessDecision:
    """Whether a tool may run.

    `decided_by` is `registry`, `policy`, `availability`, `schema`, `approval` or `default`.
    """

    allowed: bool
    decided_by: str
    message: str
    denial: PolicyDenial | None = None
    diagnostics: tuple[AvailabilityDiagnostic, ...] = ()

    @property
    def needs_approval(self) -> bool:
        return self.allowed and self.decided_by == "approval"


_UNKNOWN_TOOL = AccessDecision(False, "registry", "No tool has this name.")
_ALLOWED_BY_DEFAULT = AccessDecision(True, "default", "No rule stands in its way.")


@dataclass(frozen=True)
class ToolOutput:
    text: str
    failed: bool = False
    # The tool did not report whether the call took effect.
    outcome_unknown: bool = False


class ToolExecutor:
    """Holds one task's tools, checks access to them and runs them.

    `access` is called again before each round of tool calls, so that a changed rule applies to a running task.
    `is_outage` identifies a local tool's database errors, which stop the run and are not shown to the model.
    `after_call` runs on an external tool's thread after each call.
    """

    def __init__(
        self,
        tools: Iterable[Tool],
        access: Callable[[], Access] = Access,
        context: ToolContext | None = None,
        is_outage: Callable[[BaseException], bool] = lambda _: False,
        after_call: Callable[[], None] = lambda: None,
    ) -> None:
        self._is_outage, self._after_call = is_outage, after_call
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            # The first tool with a name wins, so that an external server cannot replace a built-in tool.
            if not _is_kernel_tool(tool):
                self.tools.setdefault(tool.name, tool)
        self.context = context or ToolContext()
        self._read_access = access
        self._access = access()

    def refresh_access(self) -> None:
        self._access = self._read_access()

    def find_tool(self, name: str) -> Tool | None:
        return self.tools.get(name) or self._tools_by_wire_name.get(name)

    def get_wire_names(self, tool: Tool) -> tuple[str, ...]:
        """Return the names, other than `tool.name`, that a model may see, depending on the other tools offered."""
        if tool.default_wire_name == tool.name:
            return ()
        return tool.default_wire_name, self._wire_names.get(tool.name, tool.default_wire_name)

    @cached_property
    def _wire_names(self) -> dict[str, str]:
        return build_wire_names(list(self.tools))

    @cached_property
    def _tools_by_wire_name(self) -> dict[str, Tool]:
        return {wire: self.tools[name] for name, wire in self._wire_names.items()}

    def get_permitted_tools(self) -> list[Tool]:
        return [tool for tool in self.tools.values() if self.check_access(tool).allowed]

    def check_access(self, tool: Tool | None, arguments: Mapping[str, Any] | None = None) -> AccessDecision:
        """Without `arguments`, the decision is `approval` if some call of `tool` could need it."""
        if tool is None:
            return _UNKNOWN_TOOL
        access = self._access
        if refusal := self._find_policy_denial(tool):
            return AccessDecision(False, "policy", refusal.message, refusal)
        for signals in (access.signals, *access.inherited_signals):
            if diagnostics := diagnose_availability(tool.availability, signals):
                return AccessDecision(
                    False, "availability", " ".join(diagnostic.message for diagnostic in diagnostics), None, diagnostics
                )
        try:
            _ = tool.schema
        except UnusableSchema as error:
            return AccessDecision(False, "schema", f"Its parameters cannot be offered to a model: {error}")
        is_destructive = tool.effect is Effect.DESTRUCTIVE
        affects_other_users = tool.changes_shared_data and bool(self.context.user)
        for rules in () if _is_kernel_tool(tool) else access.approval:
            if rule := rules.find_approval_reason(
                tool.names,
                is_destructive,
                self.get_wire_names(tool),
                tool.changes_instructions,
                arguments,
                affects_other_users,
            ):
                return AccessDecision(True, "approval", rule)
        return _ALLOWED_BY_DEFAULT

    def _find_policy_denial(self, tool: Tool) -> PolicyDenial | None:
        layers = self._access.layers
        if _is_kernel_tool(tool):
            refusals = (find_policy_denial(tool.names, [layer], self.get_wire_names(tool)) for layer in layers)
            return next((refusal for refusal in refusals if refusal and refusal.pattern), None)
        if tool.opt_in:
            for layer in self._access.agent_layers or (None,):
                if layer is None or tool.name not in (layer.policy.allow or ()):
                    return PolicyDenial(layer.name if layer else "agent")
        return find_policy_denial(tool.names, layers, self.get_wire_names(tool))

    def start_call(
        self, tool: Tool, arguments: dict[str, Any], call_key: str, timeout_seconds: float, is_script_call: bool = False
    ) -> Future[ToolOutput]:
        """Run an external tool on another thread, so that the caller can abandon it if it hangs."""
        future: Future[ToolOutput] = Future()

        def run_job() -> None:
            try:
                try:
                    output = self.run_call(tool, arguments, call_key, timeout_seconds, is_script_call)
                finally:
                    self._after_call()
            except BaseException as error:
                output = _report_exception(tool, error)
            future.set_result(output)

        # Copy the caller's context variables, which hold the ids for log lines.
        run_in_background(partial(copy_context().run, run_job))
        return future

    def run_call(
        self, tool: Tool, arguments: dict[str, Any], call_key: str, timeout_seconds: float, is_script_call: bool = False
    ) -> ToolOutput:
        context = replace(
            self.context, call_key=call_key, timeout_seconds=timeout_seconds, is_script_call=is_script_call
        )
        try:
            value = tool.run(arguments, context)
            # A script parses the text as JSON, which would turn a postcode or the version "1.10" into a number.
            if is_script_call and isinstance(value, str) and is_number_text(value):
                value = dump_compact_json(value)
            return build_tool_output(value)
        except ToolError as error:
            text = truncate_text(clean_text(str(error)), _MAX_ERROR_CHARACTERS) or "The tool failed."
            return ToolOutput(text, failed=True, outcome_unknown=isinstance(error, OutcomeUnknown))
        except Deferred:
            raise
        except (Exception, SystemExit) as error:
            if tool.local and self._is_outage(error):
                raise
            return _report_exception(tool, error)


def _is_kernel_tool(tool: Tool) -> bool:
    """Return whether `tool` is a kernel tool.

    Kernel tools access only the task's own results and permitted tools, so only a deny pattern blocks them.
    """
    return tool.name.startswith("kernel.")


def _report_exception(tool: Tool, error: BaseException) -> ToolOutput:
    """Log `error` and return a failed output. Its message may contain a secret, so it is omitted from both."""
    stack_trace = "".join(traceback.format_tb(error.__traceback__, limit=-3))
    logger.warning("The tool %s raised %s at:\n%s", tool.name, type(error).__name__, stack_trace)
    return ToolOutput(f"The tool failed with {type(error).__name__}.", failed=True, outcome_unknown=not tool.local)


def build_tool_output(value: Any, *, failed: bool = False) -> ToolOutput:
    if isinstance(value, bytes | bytearray | memoryview):
        return ToolOutput(
            f"The tool ran, but returned {len(value)} bytes of binary data.", failed=True, outcome_unknown=True
        )
    try:
        text = value if isinstance(value, str) else dump_compact_json(clean_json(value))
    except TypeError, ValueError, RecursionError:
        return ToolOutput("The tool ran, but its result cannot be written as JSON.", failed=True, outcome_unknown=True)
    if len(text) > MAX_RESULT_CHARACTERS:
        message = f"The tool ran, but its result is over the limit of {MAX_RESULT_CHARACTERS} characters."
        return ToolOutput(message, failed=True, outcome_unknown=True)
    return ToolOutput(clean_text(text), failed)
