"""The runtime's own tools, with which a model retrieves the results and tools omitted from its context."""

import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from cachetools import cached

from runtime.search.evidence import Evidence
from runtime.tools.arguments import parse_container
from runtime.tools.base import Effect, Tool, ToolContext, ToolError
from runtime.tools.schema import build_object_schema
from runtime.tools.tool_listing import get_offered_parameters
from runtime.toolset import ToolSchema

READ_EVIDENCE = "kernel.read_task_evidence"
FIND_TOOLS = "kernel.find_task_tools"
CALL_TOOL = "kernel.call_task_tool"
DEFAULT_TOOL_COUNT = 5

_DEFAULT_SEARCH_TOKENS = 600
# Reserved for a page's heading, so that the page itself is never truncated.
_HEADING_TOKENS = 100


@cached(WeakKeyDictionary(), key=lambda tool: tool, lock=threading.Lock())
def get_offered_schema(tool: Tool) -> ToolSchema:
    return ToolSchema.of(tool.name, tool.description, get_offered_parameters(tool))


def build_evidence_tool(evidence: Mapping[str, Evidence], result_tokens: int) -> Tool:
    max_page_tokens = max(result_tokens - _HEADING_TOKENS, result_tokens // 5)

    def read_evidence(arguments: dict[str, Any], context: ToolContext) -> str:
        stored_result = evidence.get(arguments["id"])
        if stored_result is None:
            raise ToolError("This task has no evidence with that id. Results of earlier tasks must be fetched again.")
        offset, limit = int(arguments.get("offset") or 0), int(arguments.get("limit") or 0)
        if search := arguments.get("search"):
            return _format_matches(
                stored_result, search, offset, min(limit or _DEFAULT_SEARCH_TOKENS, max_page_tokens * 3 // 4)
            )
        page = stored_result.read_page(offset, min(limit or max_page_tokens, max_page_tokens))
        continuation = "the end" if page.next_offset is None else f"next offset {page.next_offset}"
        return f"[{stored_result.id}: from token {page.offset} of {page.total}; {continuation}]\n{page.text}"

    fields = {
        "id": {"type": "string"},
        "search": {"type": "string", "description": "Jump to this text; cheaper than paging."},
        "offset": {"type": "integer", "minimum": 0, "description": "In tokens."},
        "limit": {"type": "integer", "minimum": 1},
    }
    description = "Read what was omitted from a result of this task, by its evidence id."
    return Tool(READ_EVIDENCE, description, build_object_schema(fields, "id"), read_evidence, Effect.READ, local=True)


def _format_matches(evidence: Evidence, search: str, offset: int, limit: int) -> str:
    matches = evidence.find_matches(search, offset, limit)
    heading = f"{matches.count} matches" if matches.literal else f"no exact match; {matches.count} related passages"
    continuation = "" if matches.next_offset is None else f"; more from offset {matches.next_offset}"
    windows = "".join(f"\n[at token {window.offset}]\n{window.text}" for window in matches.windows)
    return f"[{evidence.id}: {heading}{continuation}]{windows}"


def _reject_unbound_search(arguments: dict[str, Any], context: ToolContext) -> None:
    raise NotImplementedError(
        "A search needs a task's history, so the loop replaces `run` with `ToolSearch.find_tools`."
    )


SEARCH_TOOL = Tool(
    FIND_TOOLS,
    "Search all the tools that this task may use by what they do, or by exact name for a whole description.",
    build_object_schema(
        {"query": {"type": "string"}, "limit": {"type": "integer", "minimum": 1, "maximum": 20}}, "query"
    ),
    _reject_unbound_search,
    Effect.READ,
    local=True,
)


def unwrap_tool_call(arguments: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the tool name and arguments inside a `kernel.call_task_tool` call, or None if it is malformed.

    The inner call is then handled like a direct call.
    """
    name, inner_arguments = arguments.get("name"), arguments.get("arguments")
    inner_arguments = (
        {}
        if inner_arguments is None
        else parse_container(inner_arguments)
        if isinstance(inner_arguments, str)
        else inner_arguments
    )
    # Keys other than `name` and `arguments` were meant for the tool, which must not run without them.
    is_valid = isinstance(name, str) and isinstance(inner_arguments, dict) and arguments.keys() <= {"name", "arguments"}
    return (str(name), inner_arguments) if is_valid else None


def _reject_malformed_call(arguments: dict[str, Any], context: ToolContext) -> None:
    raise ToolError('Give exactly {"name": "<another tool>", "arguments": {...}}.')


PROXY_TOOL = Tool(
    CALL_TOOL,
    "Call a tool that the task lists or that a search found.",
    build_object_schema(
        {"name": {"type": "string"}, "arguments": {"type": "object", "additionalProperties": True}}, "name"
    ),
    _reject_malformed_call,
    Effect.READ,
    local=True,
)
