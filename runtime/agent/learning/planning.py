"""Decides what an agent's cached prefix holds, by comparing costs in units of one uncached input token."""

from dataclasses import dataclass

from runtime.agent.learning.profile import AgentProfile, PrefixPlan, get_declared_type
from runtime.agent.learning.selection import MIN_TYPED_USE_SHARE
from runtime.text.tokens import count_tokens
from runtime.tools.base import Tool
from runtime.tools.families import group_by_family
from runtime.tools.ranking import SELECTED_TOOL_COUNT
from runtime.tools.tool_listing import ListingEntry, format_listing

MAX_PREFIX_LISTING_TOKENS = 8_000

# The cache rates of most providers, as multiples of the input rate.
_READ_RATE, _WRITE_RATE = 0.1, 1.25
# A search costs one more request, its output and its results.
_SEARCH_COST = 1_200
# Frequencies are shrunk towards chance, as if this many more threads had ranked tools at random.
_PRIOR_THREAD_COUNT = 2
_MIN_HORIZON_THREADS = 8
# Scripts are offered above the first share of bulk tasks and withdrawn below the second, so the decision rarely flips.
_OFFER_SCRIPTS_SHARE, _WITHDRAW_SCRIPTS_SHARE = 0.2, 0.05
# A decision changes the tool definitions, and so invalidates the whole cached prefix.
_MIN_TASKS_TO_DECIDE = 8


@dataclass(frozen=True)
class _Candidate:
    """One tool, or with focused tools one family, whose further members cost only their names."""

    # By tool name.
    result_types: dict[str, str]
    tokens: int
    # What a thread saves on average when it is in the prefix. Negative for a seldom listed tool.
    saving: float
    # How much of `saving` is lost if the prefix has other types than `result_types`.
    outdated_cost: float


def decide_script_offer(profile: AgentProfile) -> bool | None:
    bulk_share = profile.bulk_task_count / profile.task_count
    if profile.task_count < _MIN_TASKS_TO_DECIDE or _WITHDRAW_SCRIPTS_SHARE <= bulk_share < _OFFER_SCRIPTS_SHARE:
        return profile.plan.offers_scripts
    return bulk_share >= _OFFER_SCRIPTS_SHARE


def plan_prefix_tools(
    profile: AgentProfile, tools: list[Tool], *, is_focused: bool, shows_types: bool, shared_tokens: int
) -> dict[str, str]:
    """Return the new `PrefixPlan.tools`, or the current one if the saving would not repay writing the cache again.

    `shared_tokens` is the size of any other text that is cached together with the listing.
    """
    candidates = _list_candidates(profile, tools, is_focused, shows_types)
    current, horizon = profile.plan, max(2 * profile.thread_count, _MIN_HORIZON_THREADS)
    selected, total_tokens = [], 0
    for candidate in sorted(
        candidates, key=lambda candidate: (-candidate.saving / candidate.tokens, min(candidate.result_types))
    ):
        first_write_cost = (
            0 if candidate.result_types.keys() <= current.tools.keys() else _WRITE_RATE * candidate.tokens
        )
        if (
            candidate.saving * horizon > first_write_cost
            and total_tokens + candidate.tokens <= MAX_PREFIX_LISTING_TOKENS
        ):
            selected.append(candidate)
            total_tokens += candidate.tokens
    rewrite_cost = _WRITE_RATE * (total_tokens + shared_tokens)
    current_saving = sum(_compute_current_saving(candidate, current) for candidate in candidates)
    if (sum(candidate.saving for candidate in selected) - current_saving) * horizon <= rewrite_cost:
        return current.tools
    return dict(sorted(item for candidate in selected for item in candidate.result_types.items()))


def _compute_current_saving(candidate: _Candidate, plan: PrefixPlan) -> float:
    if not candidate.result_types.keys() <= plan.tools.keys():
        return 0
    is_outdated = not candidate.result_types.items() <= plan.tools.items()
    return candidate.saving - is_outdated * candidate.outdated_cost


def _list_candidates(profile: AgentProfile, tools: list[Tool], is_focused: bool, shows_types: bool) -> list[_Candidate]:
    thread_count = max(profile.thread_count, 1)
    later_request_count = max(profile.request_count / thread_count - 1, 0)
    listed_rate = _WRITE_RATE + _READ_RATE * later_request_count
    cold_share = profile.cold_thread_count / max(thread_count - 1, profile.cold_thread_count, 1)
    prefix_rate = listed_rate - (1 - cold_share) * (_WRITE_RATE - _READ_RATE)
    prior_count = _PRIOR_THREAD_COUNT * SELECTED_TOOL_COUNT / max(len(tools), SELECTED_TOOL_COUNT)
    sample_size, candidates = thread_count + _PRIOR_THREAD_COUNT, []
    for members in group_by_family(tools).values() if is_focused else ([tool] for tool in tools):
        if not (records := [profile.tools[tool.name] for tool in members if tool.name in profile.tools]):
            continue
        types = {tool.name: profile.get_result_type(tool) if shows_types else "" for tool in members}
        # How many of `members` a thread lists when they are not in the prefix, and how many it has to search for.
        if is_focused:
            missed_count = sum(record.missed_count for record in records) / sample_size
            ranked_total = sum(record.ranked_count for record in records) + prior_count * len(members)
            listed_count = ranked_total / sample_size + missed_count
        elif types[members[0].name] not in ("", get_declared_type(members[0])):
            listed_count, missed_count = float(records[0].use_count >= MIN_TYPED_USE_SHARE * profile.task_count), 0
        else:
            continue
        entries = [ListingEntry(tool, types[tool.name], is_type_only=not is_focused) for tool in members]
        tokens, first_tokens = count_tokens(format_listing(entries)), count_tokens(format_listing(entries[:1]))
        name_tokens = (tokens - first_tokens) / max(len(members) - 1, 1)
        listed_tokens = min(listed_count, 1) * first_tokens + max(listed_count - 1, 0) * name_tokens
        saving = listed_tokens * listed_rate - tokens * prefix_rate + missed_count * _SEARCH_COST
        # The changed type of a much-used tool is listed again. That of any other tool takes a request for a sample.
        outdated_cost = min(listed_count, 1) * _WRITE_RATE * count_tokens(entries[0].result_type)
        if len(members) > 1:
            outdated_cost += min(sum(record.use_count for record in records) / profile.task_count, 1) * _SEARCH_COST
        candidates.append(_Candidate(types, tokens, saving, outdated_cost))
    return candidates
