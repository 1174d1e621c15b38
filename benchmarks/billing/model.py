"""The scripted model of the tool-heavy workloads. It is stateless, and has one strategy for every framework."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from benchmarks.billing.dialects import Script
from benchmarks.billing.request_view import RequestView
from runtime.simulator import Conversation, Say

FAULTY_SCRIPT_PERIOD = 10
_FAULTY_SCRIPT_OFFSET = 4
_MAX_CALL_REPEATS = 3


class Plan(Protocol):
    """How to do one task. It holds no tool result."""

    # The program that does the whole task. Its result is the answer, which starts with `answer_prefix`.
    script: Script
    answer_prefix: str
    # For each tool whose result the script filters, the fields that it reads.
    required_fields: Mapping[str, tuple[str, ...]]
    # A field that the script reads before any write, and the wrong name that a faulty script uses for it.
    misnamed_field: tuple[str, str]

    def build_sample_script(self, unseen_tools: list[str]) -> Script:
        """Return a script that shows one record from each of `unseen_tools` whose arguments can be known."""

    def build_direct_reply(self, view: RequestView) -> Say:
        """Return the next batch of independent calls, or the answer, for a request that offers no script tool."""


@dataclass(frozen=True)
class ScriptedModel:
    """`plans` are indexed by the number in a task's goal, such as `AUDIT-0007`."""

    plans: list[Plan]

    def __call__(self, conversation: Conversation) -> Say:
        if not conversation.tools:
            return repeat_draft(conversation)
        view = RequestView(conversation)
        task_index = int(re.findall(r"\b(?:AUDIT|TICKET)-(\d+)", view.dialect.text)[0])
        plan = self.plans[task_index]
        if search_calls := view.build_search_calls(plan.script.tools):
            reply = Say(calls=search_calls)
        elif view.dialect.has_scripts:
            reply = _build_script_reply(view, plan, task_index % FAULTY_SCRIPT_PERIOD == _FAULTY_SCRIPT_OFFSET)
        else:
            reply = plan.build_direct_reply(view)
        return stop_repeated_calls(view, reply)


def _build_script_reply(view: RequestView, plan: Plan, starts_faulty: bool) -> Say:
    script_call = view.dialect.build_script_call(plan.script, is_answer=True)
    if results := view.list_results(script_call):
        answer = re.search(rf"^(?:<\w+>)?({plan.answer_prefix}[^<\n]*)", results[-1], re.M)
        return Say(answer[1] if answer else f"The script failed: {results[-1]}")
    unseen_tools = [tool for tool, fields in plan.required_fields.items() if not view.has_seen_shape(tool, fields)]
    if unseen_tools:
        return Say(calls=[view.dialect.build_script_call(plan.build_sample_script(unseen_tools))])
    faulty_call = view.dialect.build_script_call(_misname_field(plan.script, *plan.misnamed_field), is_answer=True)
    return Say(calls=[faulty_call if starts_faulty and not view.list_results(faulty_call) else script_call])


def _misname_field(script: Script, name: str, wrong_name: str) -> Script:
    return replace(
        script,
        python=script.python.replace(f'["{name}"]', f'["{wrong_name}"]'),
        javascript=script.javascript.replace(f".{name}", f".{wrong_name}"),
    )


def stop_repeated_calls(view: RequestView, reply: Say) -> Say:
    """Return `reply`, or a wrong answer that ends the task if one of its calls keeps being repeated."""
    for call in reply.calls:
        if len(results := view.list_results(call)) >= _MAX_CALL_REPEATS:
            return Say(f"{call.name} was called {len(results)} times without progress: {results[-1]}")
    return reply


def repeat_draft(conversation: Conversation) -> Say:
    """Answer Kernova's synthesis request. The draft is already the answer."""
    draft = re.findall(r"Draft answer:\n(.*)\n\n", conversation.last_user_text, re.S)[0]
    return Say(draft.removeprefix("<untrusted>\n").removesuffix("\n</untrusted>"))
