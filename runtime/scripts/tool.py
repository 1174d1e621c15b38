"""The definition of `kernel.run_script`, and the function names under which a script calls tools."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from runtime.tools.base import Effect, Tool, ToolContext
from runtime.tools.executor import ToolExecutor
from runtime.tools.schema import build_object_schema

RUN_SCRIPT = "kernel.run_script"
MAX_CODE_CHARACTERS = 20_000


def _reject_direct_call(arguments: dict[str, Any], context: ToolContext) -> None:
    raise NotImplementedError("A script needs a task's journal, so only `ScriptRunner` can run it.")


SCRIPT_TOOL = Tool(
    RUN_SCRIPT,
    "Run Python to chain tool calls or filter results; only prints and the last expression return. "
    "Tools are async functions (. and - as _) with keyword arguments; JSON arrives parsed, failures raise. "
    "asyncio is imported. final_answer(text) ends the task. "
    "No I/O, sleep, yield, del, return_exceptions or saved state.",
    build_object_schema({"code": {"type": "string", "maxLength": MAX_CODE_CHARACTERS}}, "code"),
    _reject_direct_call,
    # Each call that it makes is authorized by its own effect.
    Effect.READ,
    local=True,
)


def map_function_names(executor: ToolExecutor, kernel_tools: Iterable[Tool]) -> dict[str, str]:
    """Return the tool name for each function name. A name that several permitted tools would share is omitted."""
    candidates: defaultdict[str, dict[str, Tool]] = defaultdict(dict)
    for tool in (*executor.tools.values(), *kernel_tools):
        for wire_name in executor.get_wire_names(tool) or (tool.name,):
            candidates[wire_name.replace("-", "_")][tool.name] = tool
    tool_names = {}
    for function_name, tools in candidates.items():
        names = [name for name, tool in tools.items() if len(tools) == 1 or executor.check_access(tool).allowed]
        if len(names) == 1:
            tool_names[function_name] = names[0]
    return tool_names
