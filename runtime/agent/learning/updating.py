"""Updates an agent's profile from a finished task."""

from collections import defaultdict
from dataclasses import replace

from runtime.agent.history import History, ToolCallState
from runtime.agent.journal import Prefix
from runtime.agent.learning.family_types import infer_family_types
from runtime.agent.learning.field_names import build_vocabulary
from runtime.agent.learning.planning import decide_script_offer, plan_prefix_tools
from runtime.agent.learning.profile import AgentProfile, PrefixPlan, ToolRecord
from runtime.agent.learning.selection import is_focused, should_offer_scripts
from runtime.agent.learning.shapes import Shape, ShapeLearner, Source, count_nodes
from runtime.scripts.tool import RUN_SCRIPT
from runtime.scripts.values import parse_result
from runtime.text.strings import compute_digest, is_number_text
from runtime.text.tokens import count_tokens
from runtime.tools.base import Tool
from runtime.tools.executor import ToolExecutor

MAX_TOOLS = 300
MAX_TOTAL_NODES = 3_000
# On reaching this count, every count is halved.
MAX_TASK_COUNT = 256

_MAX_RESULTS_PER_TOOL = 8
_MAX_PARSED_CHARACTERS = 2_000_000
# The shortest default and long cache lifetimes of the shipped models.
_SHORT_CACHE_SECONDS, _LONG_CACHE_SECONDS = 300, 3_600
# A task is bulk work from this many calls or result characters. A conversation needs more, because its later turns
# often use results that a script would have kept from the model.
_BULK_TASK_LIMITS, _BULK_TURN_LIMITS = (3, 8_000), (10, 32_000)


def update_profile(
    profile: AgentProfile, prefix: Prefix, history: History, executor: ToolExecutor, now: float
) -> AgentProfile:
    """Return `profile` with what the task of `history` shows. The prefix is reviewed after 1, 2, 4, 8... tasks."""
    calls_by_tool: defaultdict[str, list[ToolCallState]] = defaultdict(list)
    for call in history.calls:
        if call.result and call.result.tool in executor.tools and (call.is_successful_read or call.is_successful_write):
            calls_by_tool[call.result.tool].append(call)
    starts_thread = not history.started.earlier_messages
    has_long_cache = history.started.policy.efficiency.cache_ttl == "long" or history.started.long_cache.get("loop")
    cache_seconds = _LONG_CACHE_SECONDS if has_long_cache else _SHORT_CACHE_SECONDS
    is_cold = profile.task_count > 0 and now - profile.updated_at > cache_seconds
    profile = replace(
        profile,
        task_count=profile.task_count + 1,
        thread_count=profile.thread_count + starts_thread,
        cold_thread_count=profile.cold_thread_count + (starts_thread and is_cold),
        request_count=profile.request_count + len(history.rounds),
        bulk_task_count=profile.bulk_task_count + _is_bulk_work(history, calls_by_tool),
        tools=_limit_records(_update_records(profile.tools, history, calls_by_tool, executor)),
        updated_at=now,
    )
    tools, earlier_family_types = executor.get_permitted_tools(), profile.family_types
    profile = replace(profile, family_types=infer_family_types(profile, tools))
    if not earlier_family_types.items() <= profile.family_types.items():
        profile = _correct_planned_types(profile, tools)
    if profile.task_count.bit_count() == 1:
        profile = _review_prefix(profile, prefix, history, executor)
    return _halve_counts(profile) if profile.task_count >= MAX_TASK_COUNT else profile


def _correct_planned_types(profile: AgentProfile, tools: list[Tool]) -> AgentProfile:
    """Replace the types in the prefix at once, because one that was inferred for a family has turned out wrong."""
    current_types = {tool.name: profile.get_result_type(tool) for tool in tools}
    planned_types = {name: current_types.get(name, "") for name in profile.plan.tools}
    return replace(profile, plan=replace(profile.plan, tools=planned_types))


def _is_bulk_work(history: History, calls_by_tool: dict[str, list[ToolCallState]]) -> bool:
    min_calls, min_characters = _BULK_TURN_LIMITS if history.started.is_conversation else _BULK_TASK_LIMITS
    sizes = [len(_get_text(call)) for calls in calls_by_tool.values() for call in calls]
    has_script = any(call.call.name == RUN_SCRIPT and len(call.children) > 1 for call in history.calls)
    return has_script or len(sizes) >= min_calls or sum(sizes) + len(history.started.attachment) >= min_characters


def _update_records(
    known: dict[str, ToolRecord],
    history: History,
    calls_by_tool: dict[str, list[ToolCallState]],
    executor: ToolExecutor,
) -> dict[str, ToolRecord]:
    records, ranked_names = defaultdict(ToolRecord, known), history.started.ranked_tools
    context = executor.context
    # All conversations of one user are one source.
    origin = (
        compute_digest(context.tenant_id, context.agent_id, context.user)
        if context.user
        else history.started.thread_key
    )
    for name in ranked_names:
        records[name] = replace(records[name], ranked_count=records[name].ranked_count + 1)
    for name, calls in calls_by_tool.items():
        record = records[name]
        records[name] = replace(
            record,
            use_count=record.use_count + 1,
            missed_count=record.missed_count + (bool(ranked_names) and name not in ranked_names),
            result_shape=_update_shape(record.result_shape, executor.tools[name], calls, origin),
        )
    return records


def _update_shape(shape: Shape | None, tool: Tool, calls: list[ToolCallState], origin: str) -> Shape | None:
    calls = calls[:: len(calls) // (_MAX_RESULTS_PER_TOOL + 1) + 1]
    calls = [call for call in calls if len(_get_text(call)) <= _MAX_PARSED_CHARACTERS]
    # Outside a script, a number cannot be told from a string of digits.
    calls = [call for call in calls if call.id.script_index is not None or not is_number_text(_get_text(call))]
    # An opt-in tool, such as the HTTP fetch tool, returns whatever its target sends.
    if tool.opt_in or not calls:
        return shape

    def find_source(key: str) -> Source:
        call = next((call for call in calls if f'"{key}"' in _get_text(call)), calls[0])
        return origin[:8], compute_digest(call.canonical_arguments, length=8) if call.request[1] else ""

    learner = ShapeLearner(build_vocabulary(tool), find_source)
    return learner.add_results(shape, [parse_result(_get_text(call)) for call in calls])


def _get_text(call: ToolCallState) -> str:
    return call.result.text if call.result else ""


def _limit_records(records: dict[str, ToolRecord]) -> dict[str, ToolRecord]:
    """Keep the most used tools, and the shapes of as many of them as `MAX_TOTAL_NODES` allows."""
    names = sorted(records, key=lambda name: (-records[name].use_count, -records[name].ranked_count, name))
    limited, node_count = {}, 0
    for name in names[:MAX_TOOLS]:
        node_count += count_nodes(records[name].result_shape)
        limited[name] = records[name] if node_count <= MAX_TOTAL_NODES else replace(records[name], result_shape=None)
    return limited


def _review_prefix(profile: AgentProfile, prefix: Prefix, history: History, executor: ToolExecutor) -> AgentProfile:
    started, tools = history.started, executor.get_permitted_tools()
    offers_scripts = decide_script_offer(profile)
    planned_tools = plan_prefix_tools(
        profile,
        tools,
        is_focused=is_focused(started.policy, executor, tools),
        shows_types=should_offer_scripts(started.policy, offers_scripts, tools, started.is_conversation),
        shared_tokens=count_tokens(prefix.shared_layer),
    )
    # A key with a narrower tool policy must not remove what the agent's other tasks use.
    forbidden_names = executor.tools.keys() - {tool.name for tool in tools}
    kept_tools = {name: result_type for name, result_type in profile.plan.tools.items() if name in forbidden_names}
    return replace(profile, plan=PrefixPlan(kept_tools | planned_tools, offers_scripts))


def _halve_counts(profile: AgentProfile) -> AgentProfile:
    records = {
        name: ToolRecord(record.use_count / 2, record.ranked_count / 2, record.missed_count / 2, record.result_shape)
        for name, record in profile.tools.items()
        if record.use_count + record.ranked_count >= 1 or name in profile.plan.tools
    }
    return replace(
        profile,
        task_count=profile.task_count // 2,
        thread_count=profile.thread_count / 2,
        cold_thread_count=profile.cold_thread_count / 2,
        request_count=profile.request_count / 2,
        bulk_task_count=profile.bulk_task_count / 2,
        tools=records,
    )
