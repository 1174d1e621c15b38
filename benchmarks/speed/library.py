"""Drivers for Kernova's runtime alone, with no Django and no database."""

from benchmarks.peers.job import MAX_OUTPUT_TOKENS, ConversationFactory, Job
from benchmarks.peers.timed import generate_earlier_turns, generate_text
from benchmarks.speed.workload import POLICY, TOOLS
from runtime.agent.loop import Resources, run_agent
from runtime.agent.prompt import Assignment
from runtime.messages import AssistantMessage, UserMessage
from runtime.policy import Chain, RoutingPolicy
from runtime.requests import ModelRequest
from runtime.router import Router
from runtime.tools.executor import ToolExecutor
from runtime.toolset import ToolSchema, ToolSet


def _build_router(job: Job) -> Router:
    prefix = job.provider.upper()
    return Router(environ={f"{prefix}_API_KEY": job.api_key, f"{prefix}_BASE_URL": job.base_url})


def build_router_driver(job: Job, _: object) -> ConversationFactory:
    """Build a driver that makes one routed call. A job with tools selects the large request."""
    router, chain = _build_router(job), Chain((job.model,))
    message_classes = {"user": UserMessage, "assistant": AssistantMessage}
    earlier_messages = [message_classes[role](text) for role, text in generate_earlier_turns()] if job.tools else []
    tools = ToolSet.of(ToolSchema.of(**tool) for tool in job.tools)

    def answer_message(message: str) -> str:
        messages = (*earlier_messages, UserMessage(generate_text() if job.tools else message))
        completion = router.complete(ModelRequest(messages, tools=tools, max_output_tokens=MAX_OUTPUT_TOKENS), chain)
        return completion.reply.message.text if completion.reply else repr(completion)

    return lambda: answer_message


def build_agent_driver(job: Job, _: object) -> ConversationFactory:
    router, policy = _build_router(job), RoutingPolicy.parse(POLICY)

    def answer_message(message: str) -> str:
        # No peer makes a closing call to a second model, so every framework makes the same 11.
        assignment = Assignment(message, job.instructions, policy=policy, synthesize=False)
        outcome = run_agent(assignment, Resources(router, ToolExecutor(TOOLS)))
        return getattr(outcome, "answer", repr(outcome))

    return lambda: answer_message
