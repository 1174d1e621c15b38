"""Searches a task's tools, and finds the listings that its model can already see, so that none is repeated."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from runtime.agent.context import UNTRUSTED_TAG_TOKENS
from runtime.agent.history import History
from runtime.agent.journal import Prefix
from runtime.agent.learning.profile import AgentProfile
from runtime.messages import AssistantMessage, Message, ToolResults, UserMessage
from runtime.scripts.tool import RUN_SCRIPT
from runtime.search.evidence import remove_truncated_lines
from runtime.text.tokens import fits_token_limit
from runtime.tools.base import ToolContext
from runtime.tools.executor import ToolExecutor
from runtime.tools.kernel import DEFAULT_TOOL_COUNT, FIND_TOOLS
from runtime.tools.ranking import get_tool_index
from runtime.tools.tool_listing import ListingEntry, ParsedListing, format_listing

SIGNATURES_HEADING = (
    "Tools that may help. Run one with kernel_call_task_tool; search for others with kernel_find_task_tools."
)
TYPES_HEADING = "What tools return to a script:"
GOAL_HEADING = "Task:"

_UNTRUSTED_BLOCK = re.compile(r"<(untrusted[-\w]*)>\n.*?(?:\n</\1>|\Z)", re.DOTALL)


def find_listings(messages: Sequence[Message]) -> list[str]:
    """Return the tool listings in `messages`: those of opening messages, and the results of searches."""
    listings = []
    for previous, message in pairwise((None, *messages)):
        if isinstance(message, UserMessage):
            # A goal, a memory or an attachment may imitate a listing.
            text = _UNTRUSTED_BLOCK.sub("", message.text).partition(f"\n\n{GOAL_HEADING}\n")[0]
            listings += [part for part in text.split("\n\n") if part.startswith((SIGNATURES_HEADING, TYPES_HEADING))]
        elif isinstance(message, ToolResults) and isinstance(previous, AssistantMessage):
            exchanges = zip(previous.calls, message.results, strict=False)
            listings += [
                remove_truncated_lines(result.text)
                for call, result in exchanges
                if call.name == FIND_TOOLS and not result.is_error
            ]
    return listings


@dataclass(frozen=True)
class ToolSearch:
    """Implements `kernel.find_task_tools` for one task."""

    prefix: Prefix
    history: History
    executor: ToolExecutor
    profile: AgentProfile

    def find_tools(self, arguments: dict[str, Any], context: ToolContext) -> str:
        query, limit = arguments["query"], int(arguments.get("limit") or DEFAULT_TOOL_COUNT)
        index = get_tool_index(
            context.tenant_id, self.executor.get_permitted_tools(), self.profile.compute_use_shares()
        )
        # Compaction keeps these two, so a result may use their aliases.
        permanent_listings = [self.prefix.tool_listing, *find_listings([self.history.started.opening_message])]
        visible = ParsedListing.parse([*permanent_listings, *self._iterate_compactable_listings()])
        shows_types, entries, listed_names = self.prefix.tools.has_tool(RUN_SCRIPT), [], []
        for tool in index.search(query, limit, context.embedder):
            is_named = query.strip() in (*tool.names, tool.default_wire_name)
            is_listed = visible.has_whole_signature(tool) if is_named else visible.has_signature(tool)
            if is_listed or self.prefix.tools.has_tool(tool.name):
                listed_names.append(tool.name)
            else:
                result_type = self.profile.get_result_type(tool) if shows_types else ""
                entries.append(ListingEntry(tool, result_type, is_whole=is_named))
        alias_numbers = ParsedListing.parse(permanent_listings).alias_numbers
        parts = [
            format_listing(entries, alias_numbers, visible.last_alias_number),
            f"Already listed: {', '.join(listed_names)}" if listed_names else "",
        ]
        return "\n".join(filter(None, parts)) or "No tool matches. Try other words."

    def _iterate_compactable_listings(self) -> Iterator[str]:
        """Yield the listings of earlier turns and of searches, unless compaction has dropped or shortened them."""
        history, compaction = self.history, self.history.compaction
        if compaction is None:
            yield from find_listings(history.started.earlier_messages)
        for round_ in history.rounds[compaction.summarized_rounds if compaction else 0 :]:
            max_tokens = history.started.policy.efficiency.result_tokens
            if compaction and round_.number <= history.compacted_at_round:
                max_tokens = compaction.preview_tokens
            for result in (state.result for state in round_.calls if state.is_successful_read):
                if (
                    result
                    and result.tool == FIND_TOOLS
                    and fits_token_limit(result.text, max_tokens - UNTRUSTED_TAG_TOKENS)
                ):
                    yield result.text
