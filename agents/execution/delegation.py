"""The `agent.*` tools, with which a model delegates work to the tenant's other agents."""

import uuid
from collections.abc import Sequence
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q

from agents import round_sql
from agents.execution.answers import read_unredacted_answer
from agents.lifecycle import transitions
from agents.lifecycle.access import build_task_filter, get_root_key
from agents.lifecycle.retry_chain import IS_RETRIED, get_latest_retry, list_chain_ids
from agents.lifecycle.submission import MAX_GOAL_CHARACTERS, MAX_TIMEOUT_SECONDS, Submission, create_task
from agents.models import Agent, Task
from agents.models.tasks import TaskStatus
from agents.records.memory_scope import SUBAGENT_CONVERSATION_PREFIX
from common.errors import ApiError
from common.sql import fetch_rows
from runtime.text.strings import dump_compact_json, truncate_text
from runtime.tools.base import Deferred, Effect, Tool, ToolContext, ToolError
from runtime.tools.schema import build_object_schema
from tenants.audit import Actor

# The agent list costs tokens in every request, so these limit the agents listed with a description and in total.
_MAX_DESCRIBED_AGENTS = 20
_MAX_NAMED_AGENTS = 100
_MAX_DESCRIPTION_CHARACTERS = 200

_ID_SCHEMA = {"type": "string"}
_SPAWN_OPTIONS = {
    "goal": {"type": "string", "minLength": 1, "maxLength": MAX_GOAL_CHARACTERS},
    "fork": {"type": "boolean", "description": "Share this conversation. Otherwise it sees only the goal."},
    "keep": {"type": "boolean", "description": "Allow follow-up goals."},
    "follow_up": {"type": "string", "description": "Id of a kept sub-agent to continue."},
    "timeout_seconds": {"type": "integer", "minimum": 1, "maximum": MAX_TIMEOUT_SECONDS},
    "wait": {"type": "boolean", "description": "False returns its id at once."},
}


def load_delegation_tools(agent: Agent) -> list[Tool]:
    """Return the delegation tools of `agent`. They do not vary by task, so its tasks share a cached prefix."""
    agent_descriptions = fetch_rows(round_sql.select_other_agents(agent.tenant_id, agent.pk, _MAX_NAMED_AGENTS + 1))
    return build_delegation_tools(agent_descriptions) if agent_descriptions else []


def build_delegation_tools(agent_descriptions: Sequence[tuple[str, str]]) -> list[Tool]:
    # No enum: a deferred call is validated again on resume, by which time the agent may have been renamed.
    parameters = _build_strict_schema(
        {"agent": {"type": "string", "description": _describe_agents(agent_descriptions)}, **_SPAWN_OPTIONS},
        "agent",
        "goal",
    )
    description = "Give a goal to another agent and get its answer. Several calls in one reply run in parallel."
    return [
        Tool("agent.spawn", description, parameters, _run_spawn_tool, Effect.WRITE, local=True, repeatable=True),
        _GET_TOOL,
        _CANCEL_TOOL,
    ]


def _build_strict_schema(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return build_object_schema(properties, *required) | {"additionalProperties": False}


def _describe_agents(agent_descriptions: Sequence[tuple[str, str]]) -> str:
    lines = ["One of these names:"]
    for index, (name, description) in enumerate(agent_descriptions[:_MAX_NAMED_AGENTS]):
        summary = (
            truncate_text(" ".join(description.split()), _MAX_DESCRIPTION_CHARACTERS)
            if index < _MAX_DESCRIBED_AGENTS
            else ""
        )
        lines.append(f"{name}: {summary}" if summary else name)
    return "\n".join(lines + ["(There are more.)"] * (len(agent_descriptions) > _MAX_NAMED_AGENTS))


def _run_spawn_tool(arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    # The id depends only on `call_key`, so a resumed or retried call finds the child that it started.
    child_id = uuid.uuid5(uuid.UUID(context.call_key.partition(".")[0]), context.call_key)
    child = get_latest_retry(Task.objects.filter(pk=child_id).first() or _start_child(child_id, arguments, context))
    if arguments.get("wait") is False:
        return {"id": str(child.pk), "status": child.status}
    if not child.is_final:
        raise Deferred
    if child.status != TaskStatus.COMPLETED:
        raise ToolError(dump_compact_json(_build_child_report(child)))
    return _build_child_report(child)


def _start_child(child_id: uuid.UUID, arguments: dict[str, Any], context: ToolContext) -> Task:
    parent = Task.objects.select_related("tenant").get(pk=context.task_id)
    agent = _get_agent_by_name(parent, arguments["agent"])
    if not arguments["goal"].strip():
        raise ToolError("The goal is blank.")
    conversation_id = f"{SUBAGENT_CONVERSATION_PREFIX}{child_id}" if arguments.get("keep") else ""
    if follow_up := arguments.get("follow_up"):
        conversation_id = _get_follow_up_conversation_id(parent, follow_up, agent)
    timeout_seconds = arguments.get("timeout_seconds")
    submission = Submission(
        arguments["goal"],
        agent,
        timeout_seconds=int(timeout_seconds) if timeout_seconds else None,
        conversation_id=conversation_id,
        parent=parent,
        # A follow-up continues the kept history, which already includes the forked messages.
        fork=bool(arguments.get("fork")) and not follow_up,
    )
    try:
        return create_task(parent.tenant, submission, id=child_id, source="agent")
    except ApiError as error:
        raise ToolError(error.message) from None


def _get_agent_by_name(parent: Task, name: str) -> Agent:
    other_agents = Agent.objects.filter(tenant=parent.tenant_id).exclude(pk=parent.agent_id)
    agent = other_agents.filter(name=name).first()
    if agent is None:
        names = other_agents.order_by("name").values_list("name", flat=True)[:_MAX_NAMED_AGENTS]
        raise ToolError(f"No other agent has this name. Choose from: {', '.join(names)}.")
    if agent.paused:
        raise ToolError("That agent is paused.")
    return agent


def _get_follow_up_conversation_id(parent: Task, child_id: str, agent: Agent) -> str:
    child = _get_child(parent, child_id)
    if not child.conversation_id:
        raise ToolError("That sub-agent was not kept. Start a new one, with keep.")
    if child.agent_id != agent.pk:
        raise ToolError(f"That sub-agent is {child.agent.name}.")
    return child.conversation_id


def _get_child(parent: Task, child_id: str) -> Task:
    """Return the child `child_id` of `parent` or of an earlier task in its conversation, or raise `ToolError`.

    If the child was retried, return its retry.
    """
    child_filter = Q(parent__in=list_chain_ids(parent))
    if parent.conversation_id:
        child_filter |= Q(parent__conversation_id=parent.conversation_id) & build_task_filter(get_root_key(parent))
    try:
        return get_latest_retry(Task.objects.get(child_filter, tenant=parent.tenant_id, pk=child_id))
    except Task.DoesNotExist, ValidationError:
        raise ToolError("This task has no sub-agent with that id.") from None


def _run_get_tool(arguments: dict[str, Any], context: ToolContext) -> Any:
    parent, child_id = Task.objects.get(pk=context.task_id), arguments.get("id")
    own_children = Task.objects.filter(~IS_RETRIED, parent__in=list_chain_ids(parent))
    own_children = own_children.select_related("agent").order_by("created_at")
    children = [_get_child(parent, child_id)] if child_id else list(own_children)
    # Only a task's own children wake it.
    if arguments.get("wait") and any(not child.is_final and child.parent_id == parent.pk for child in children):
        raise Deferred
    return _build_child_report(children[0]) if child_id else list(map(_build_child_report, children))


def _run_cancel_tool(arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    parent = transitions.lock_lineage(Task.objects.get(pk=context.task_id))
    child = _get_child(parent, arguments["id"])
    if child.parent_id != parent.pk:
        raise ToolError("An earlier task started that sub-agent, so this one cannot cancel it.")
    try:
        child = transitions.cancel_task(Actor.from_tool("agent.cancel", context.task_id), child)
    except ApiError as error:
        raise ToolError(error.message) from None
    return {"id": str(child.pk), "status": child.status}


def _build_child_report(child: Task) -> dict[str, Any]:
    report = {"id": str(child.pk), "agent": child.agent.name, "status": child.status}
    if child.error_code:
        report["error"] = f"{child.error_code}: {child.error_message}"
    return report | {"result": read_unredacted_answer(child)} if child.result else report


_GET_TOOL = Tool(
    "agent.get",
    "Status and answer of a sub-agent, or of all without an id. With wait, returns once they have ended.",
    _build_strict_schema({"id": _ID_SCHEMA, "wait": {"type": "boolean"}}),
    _run_get_tool,
    Effect.READ,
    local=True,
)
_CANCEL_TOOL = Tool(
    "agent.cancel",
    "Stop a sub-agent.",
    _build_strict_schema({"id": _ID_SCHEMA}, "id"),
    _run_cancel_tool,
    Effect.WRITE,
    local=True,
)
