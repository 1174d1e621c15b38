"""How each framework names its tools for search, dispatch, scripts and stored results. No strategy belongs here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime.simulator import Call, Conversation
from runtime.text.strings import dump_compact_json

# Kernova prefixes the name of a plugin's tool with the plugin's id.
PLUGIN_ID = "app"


@dataclass(frozen=True)
class Script:
    """One program in both languages. It calls `tools` by their plain names, and its last line is its result."""

    tools: Sequence[str]
    python: str
    javascript: str


class Dialect:
    """The view of one request that depends on its framework. A subclass returns None for a feature that is off."""

    script_tool: str
    # Tools that only find other tools or read stored results.
    auxiliary_tools: tuple[str, ...]

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.text = conversation.text
        calls = [call for turn in conversation.turns for call in turn.calls]
        results = [result for turn in conversation.turns for result in turn.results]
        self.exchanges = list(zip(calls, results, strict=True))

    @property
    def has_scripts(self) -> bool:
        return self.script_tool in self.conversation.tools

    def get_wire_name(self, tool: str) -> str:
        return tool

    def get_function_name(self, tool: str) -> str:
        """Return the name of `tool` inside a script."""
        return self.get_wire_name(tool)

    def is_listed(self, tool: str) -> bool:
        """Return whether the request shows the parameters of `tool` outside the native definitions."""
        raise NotImplementedError

    def get_result_type(self, tool: str) -> str:
        """Return the declared result type of `tool`. No workload declares one, so only a learned type can appear."""
        return ""

    def build_search_calls(self, tools: list[str]) -> list[Call]:
        raise NotImplementedError

    def build_indirect_call(self, tool: str, arguments: dict[str, Any]) -> Call:
        """Return a call of `tool`, which has no native definition."""
        raise NotImplementedError

    def build_script_call(self, script: Script, *, is_answer: bool = False) -> Call:
        return Call(self.script_tool, {"code": self._rename_functions(script.python, script.tools)})

    def build_result_search(self, result: str, pattern: str) -> Call | None:
        """Return a call that searches the stored original of `result` for `pattern`, if `result` is a preview."""
        raise NotImplementedError

    def _rename_functions(self, code: str, tools: Sequence[str]) -> str:
        return re.sub(rf"\b({'|'.join(tools)})(?=\()", lambda match: self.get_function_name(match[1]), code)

    def _has_result_naming(self, auxiliary_tool: str, tool: str) -> bool:
        return any(call.name == auxiliary_tool and re.search(rf"\b{tool}\b", text) for call, text in self.exchanges)


class KernovaDialect(Dialect):
    READ_EVIDENCE, FIND_TOOLS = "kernel_read_task_evidence", "kernel_find_task_tools"
    script_tool = "kernel_run_script"
    auxiliary_tools = (READ_EVIDENCE, FIND_TOOLS)

    def get_wire_name(self, tool: str) -> str:
        return f"{PLUGIN_ID}_{tool}"

    def is_listed(self, tool: str) -> bool:
        # A line `name(...) -> RESULT` gives only the type.
        return any("(...) -> " not in signature for signature in self._find_signatures(tool))

    def get_result_type(self, tool: str) -> str:
        description = self.conversation.tool_descriptions.get(self.get_wire_name(tool), "")
        types = [signature.partition(" -> ")[2] for signature in self._find_signatures(tool)]
        text = "\n".join([*types, *re.findall(r"\bReturns ((?:Array<|Record<|\{).*)", description)])
        aliases = dict(re.findall(r"^type (T\d+) = (.*)", self._listing_text, re.M))
        return re.sub(r"\bT\d+\b", lambda match: aliases.get(match[0], match[0]), text)

    def build_search_calls(self, tools: list[str]) -> list[Call]:
        return [Call(self.FIND_TOOLS, {"query": _build_query(tool)}) for tool in tools]

    def build_indirect_call(self, tool: str, arguments: dict[str, Any]) -> Call:
        if "kernel_call_task_tool" not in self.conversation.tools:
            return self.build_script_call(_build_single_call_script(tool, arguments))
        return Call("kernel_call_task_tool", {"name": self.get_wire_name(tool), "arguments": arguments})

    def build_script_call(self, script: Script, *, is_answer: bool = False) -> Call:
        *lines, result = script.python.split("\n")
        if is_answer and "final_answer(" in self.conversation.tool_descriptions.get(self.script_tool, ""):
            result = f"final_answer({result})"
        return super().build_script_call(replace(script, python="\n".join([*lines, result])))

    def build_result_search(self, result: str, pattern: str) -> Call | None:
        # An omission marker, or a line of the compaction summary.
        marker = re.search(r"evidence (e\d+):", result) or re.match(r"(e\d+) ", result)
        return marker and Call(self.READ_EVIDENCE, {"id": marker[1], "search": pattern})

    @cached_property
    def _listing_text(self) -> str:
        """Tools may be listed in a system layer, a message, a result or another tool's description."""
        return "\n".join([self.text, *self.conversation.tool_descriptions.values()])

    def _find_signatures(self, tool: str) -> list[str]:
        """Return the lines of `tool`, and those that the next line says it shares."""
        name = rf"{PLUGIN_ID}[._]{tool}"
        return [
            *re.findall(rf"^{name}\(.*", self._listing_text, re.M),
            *re.findall(rf"^(.*)\nSame signature.* {name}(?!\S)", self._listing_text, re.M),
        ]


class PydanticAiDialect(Dialect):
    script_tool = "run_code"
    auxiliary_tools = ("search_tools", "tool_search", "tool_describe", "grep_tool_result")

    def is_listed(self, tool: str) -> bool:
        return self._has_function(tool) or self._has_result_naming("tool_describe", tool)

    def build_search_calls(self, tools: list[str]) -> list[Call]:
        if self.has_scripts:
            return [Call("search_tools", {"queries": list(map(_build_query, tools))})]
        # The bridge's search returns no parameters, so a tool that it found must also be described.
        if missing_tools := [tool for tool in tools if not self._has_result_naming("tool_search", tool)]:
            return [Call("tool_search", {"queries": list(map(_build_query, missing_tools))})]
        return [Call("tool_describe", {"name": tool}) for tool in tools]

    def build_indirect_call(self, tool: str, arguments: dict[str, Any]) -> Call:
        if self.has_scripts:
            return self.build_script_call(_build_single_call_script(tool, arguments))
        return Call("tool_call", {"name": tool, "args_json": dump_compact_json(arguments)})

    def build_script_call(self, script: Script, *, is_answer: bool = False) -> Call:
        *lines, result = script.python.split("\n")
        if is_answer and self._has_function("final_result"):
            result = f"final_result(response={result})"
        return Call(self.script_tool, {"code": "\n".join([*lines, result])})

    def build_result_search(self, result: str, pattern: str) -> Call | None:
        handle = re.search(r"handle[= ]['\"]([^'\"]+)", result)
        return handle and Call("grep_tool_result", {"handle": handle[1], "pattern": pattern, "context": 0})

    def _has_function(self, name: str) -> bool:
        return f"def {name}(" in self.text + self.conversation.tool_descriptions.get(self.script_tool, "")


class LangChainDialect(Dialect):
    script_tool = "eval"
    auxiliary_tools = ("tool_search", "grep")

    def get_function_name(self, tool: str) -> str:
        return "tools." + re.sub(r"_(\w)", lambda match: match[1].upper(), tool)

    def is_listed(self, tool: str) -> bool:
        return f"\n{self.get_function_name(tool)}(input" in self.text or self._has_result_naming("tool_search", tool)

    def build_search_calls(self, tools: list[str]) -> list[Call]:
        return [Call("tool_search", {"query": _build_query(tool)}) for tool in tools]

    def build_indirect_call(self, tool: str, arguments: dict[str, Any]) -> Call:
        return Call("call_tool", {"name": tool, "arguments": arguments})

    def build_script_call(self, script: Script, *, is_answer: bool = False) -> Call:
        return Call(self.script_tool, {"code": self._rename_functions(script.javascript, script.tools)})

    def build_result_search(self, result: str, pattern: str) -> Call | None:
        path = re.search(r"/large_tool_results/[\w-]+", result)
        return path and Call("grep", {"pattern": pattern, "path": path[0], "output_mode": "content"})


def select_dialect(conversation: Conversation) -> Dialect:
    """Recognise the framework by its own tools. Native definitions alone read the same in both peers' dialects."""
    names = conversation.tools.keys()
    if any(name.startswith(("kernel_", f"{PLUGIN_ID}_")) for name in names):
        return KernovaDialect(conversation)
    if names & {"eval", "call_tool", "grep"}:
        return LangChainDialect(conversation)
    return PydanticAiDialect(conversation)


def _build_query(tool: str) -> str:
    return tool.replace("_", " ")


def _build_single_call_script(tool: str, arguments: dict[str, Any]) -> Script:
    keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return Script([tool], f"await {tool}({keywords})", f"await {tool}({dump_compact_json(arguments)})")
