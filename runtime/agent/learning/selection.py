"""Selects the tools that a task shows to its model: defined natively, listed in the prefix, or listed after it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cachetools import LRUCache, cached

from runtime.agent.journal import Prefix
from runtime.agent.learning.profile import AgentProfile, get_declared_type
from runtime.policy import RoutingPolicy
from runtime.scripts.tool import RUN_SCRIPT, SCRIPT_TOOL
from runtime.text.tokens import count_tokens
from runtime.tools.base import Tool
from runtime.tools.executor import ToolExecutor
from runtime.tools.kernel import DEFAULT_TOOL_COUNT, PROXY_TOOL, SEARCH_TOOL
from runtime.tools.ranking import SELECTED_TOOL_COUNT, get_tool_index
from runtime.tools.tool_listing import ListingEntry, ParsedListing, filter_listing, format_listing

MAX_NATIVE_TOOLS = 40
# A learned type is shown for a tool that is not being listed if at least this share of tasks use the tool.
MIN_TYPED_USE_SHARE = 0.1

_MAX_PREFIX_LISTING_FRACTION = 0.25


def is_focused(policy: RoutingPolicy, executor: ToolExecutor, permitted_tools: Sequence[Tool]) -> bool:
    """Whether tools are listed as text and searched for, instead of all being defined natively."""
    return (
        len(permitted_tools) > MAX_NATIVE_TOOLS
        and policy.efficiency.tool_schemas == "focused"
        and all(executor.check_access(tool).allowed for tool in (SEARCH_TOOL, PROXY_TOOL))
    )


def should_offer_scripts(
    policy: RoutingPolicy, learned_offer: bool | None, permitted_tools: Sequence[Tool], is_conversation: bool
) -> bool:
    """Without `learned_offer`, `auto` expects bulk work from a task with external tools, but not from a chat."""
    if policy.efficiency.scripts != "auto":
        return policy.efficiency.scripts == "always"
    if learned_offer is None:
        return not is_conversation and not all(tool.local or tool.is_client for tool in permitted_tools)
    return learned_offer


@dataclass
class ToolSelector:
    """`earlier_prefix` is the prefix of the conversation's previous task.

    A conversation keeps that prefix's listing and its offer of scripts whatever `profile` has learned since, because a
    changed prefix would invalidate its cached history.
    """

    executor: ToolExecutor
    policy: RoutingPolicy
    profile: AgentProfile
    is_conversation: bool
    earlier_prefix: Prefix | None
    # A script can read such a document whole, which the model cannot.
    has_paged_document: bool = False

    @cached_property
    def permitted_tools(self) -> list[Tool]:
        return self.executor.get_permitted_tools()

    @cached_property
    def client_tools(self) -> list[Tool]:
        """The task declared these, so they are defined natively even when the other tools are focused."""
        return [tool for tool in self.permitted_tools if tool.is_client]

    @cached_property
    def is_focused(self) -> bool:
        return is_focused(self.policy, self.executor, self.permitted_tools)

    @cached_property
    def offers_scripts(self) -> bool:
        earlier = self.earlier_prefix
        offer = earlier.tools.has_tool(RUN_SCRIPT) if earlier else self.profile.plan.offers_scripts
        offer = self.has_paged_document or offer
        return (
            should_offer_scripts(self.policy, offer, self.permitted_tools, self.is_conversation)
            and self.executor.check_access(SCRIPT_TOOL).allowed
        )

    @cached_property
    def prefix_listing(self) -> str:
        """The lines for the prefix: signatures if the tools are focused, and otherwise learned result types."""
        if self.earlier_prefix:
            return filter_listing(self.earlier_prefix.tool_listing, self.permitted_tools, self.is_focused)
        planned_types, efficiency = self.profile.plan.tools, self.policy.efficiency
        entries = [
            ListingEntry(tool, planned_types[tool.name] if self.offers_scripts else "", not self.is_focused)
            for tool in sorted(self.permitted_tools, key=lambda tool: tool.name)
            if tool.name in planned_types and not (self.is_focused and tool.is_client)
        ]
        entries = [
            entry
            for entry in entries
            if self.is_focused or entry.result_type not in ("", get_declared_type(entry.tool))
        ]
        if not entries or efficiency.prompt_cache == "off":
            return ""
        listing = _format_cached_listing(self.executor.context.tenant_id, entries)
        return listing if count_tokens(listing) <= _MAX_PREFIX_LISTING_FRACTION * efficiency.context_tokens else ""

    def select_for_goal(self, goal: str, earlier_listings: Sequence[str]) -> tuple[str, tuple[str, ...]]:
        """Return the lines for the opening message, and the names of the best tools if the task starts a thread.

        No tool that the prefix or `earlier_listings` holds is listed again.
        """
        visible = ParsedListing.parse([self.prefix_listing, *earlier_listings])
        is_first = not (self.earlier_prefix or earlier_listings)
        ranked_tools = self._rank_tools(goal, visible, is_first=is_first) if self.is_focused else []
        new_tools = [tool for tool in ranked_tools if not (tool.is_client or visible.has_signature(tool))]
        entries = [ListingEntry(tool, self._get_result_type(tool)) for tool in new_tools]
        if self.offers_scripts:
            entries += self._list_new_types(visible, is_first=is_first)
        # Compaction drops the earlier messages, so only the prefix's aliases can be relied on.
        alias_numbers = ParsedListing.parse([self.prefix_listing]).alias_numbers
        listing = format_listing(entries, alias_numbers, visible.last_alias_number)
        return listing, tuple(tool.name for tool in ranked_tools) if is_first else ()

    def _rank_tools(self, goal: str, visible: ParsedListing, *, is_first: bool) -> list[Tool]:
        """Return the best tools. Once a conversation shows enough tools, a turn adds only as many as a search would."""
        context = self.executor.context
        index = get_tool_index(context.tenant_id, self.permitted_tools, self.profile.compute_use_shares())
        visible_count = sum(map(visible.has_signature, self.permitted_tools))
        is_short = visible_count >= SELECTED_TOOL_COUNT and not is_first
        return index.select_for_goal(goal, DEFAULT_TOOL_COUNT if is_short else SELECTED_TOOL_COUNT, context.embedder)

    def _list_new_types(self, visible: ParsedListing, *, is_first: bool) -> list[ListingEntry]:
        """Return what has been learned about the much-used tools since their definitions were shown."""
        use_shares, entries = self.profile.compute_use_shares(), []
        for tool in self.permitted_tools:
            if use_shares.get(tool.name, 0) < MIN_TYPED_USE_SHARE or (
                self.is_focused and not visible.has_signature(tool)
            ):
                continue
            if not visible.has_result_type(tool):
                shown_type = "" if self.is_focused else get_declared_type(tool)
            elif is_first:
                shown_type = self.profile.plan.tools[tool.name]
            else:
                continue
            if (result_type := self.profile.get_result_type(tool)) not in ("", shown_type):
                entries.append(ListingEntry(tool, result_type, is_type_only=True))
        return entries

    def _get_result_type(self, tool: Tool) -> str:
        return self.profile.get_result_type(tool) if self.offers_scripts else ""


def _build_listing_key(tenant_id: str, entries: Sequence[ListingEntry]) -> tuple[str, int]:
    parts = ((entry.tool.fingerprint, entry.tool.effect, entry.result_type, entry.is_type_only) for entry in entries)
    return tenant_id, hash(tuple(parts))


@cached(LRUCache(256), key=_build_listing_key, lock=threading.Lock())
def _format_cached_listing(tenant_id: str, entries: Sequence[ListingEntry]) -> str:
    return format_listing(entries)
