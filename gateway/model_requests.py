"""Combines a client's request with its agent's routing policy into the router's request and chain."""

from dataclasses import replace

from analytics.models.ledger import GATEWAY_PHASE
from gateway.cache_metrics import build_cache_metrics
from gateway.documents import load_documents
from gateway.exchange import ClientRequest
from gateway.routing_context import RoutingContext
from runtime.catalogue import Effort
from runtime.catalogue.pricing import LongCache
from runtime.catalogue.schema import EFFORTS
from runtime.messages import AssistantMessage
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.text.strings import compute_digest

# Requests whose text starts with the same characters get the same cache key.
_KEY_CHARACTERS = 1_000


def build_prompt_request(client_request: ClientRequest, context: RoutingContext) -> ModelRequest:
    """Return the request without its cache settings. The policy's effort and output limit are upper bounds."""
    prompt, tenant_id, loop_policy = client_request.prompt, context.scope.tenant_id, context.policy.loop
    efforts: list[Effort] = list(filter(None, (client_request.effort, loop_policy.reasoning_effort)))
    effort = min(efforts, key=EFFORTS.index, default=None)
    runtime_settings = context.router.catalogue.runtime
    allows_reasoning = _allows_reasoning(client_request, runtime_settings.min_output_tokens)
    output_limits = filter(None, (client_request.max_output_tokens, loop_policy.max_output_tokens))
    return ModelRequest(
        prompt.build_messages(tenant_id, load_documents(tenant_id, prompt)),
        tuple(prompt.layers),
        client_request.tools,
        max_output_tokens=min(output_limits, default=None),
        effort=effort,
        phase=GATEWAY_PHASE,
        parameters=replace(client_request.parameters, allows_reasoning=allows_reasoning),
        rejects_malformed_calls=True,
        # A client's reply may be far longer than a task's, and no other model can take over a stream.
        max_stream_seconds=runtime_settings.task_timeout_seconds if client_request.stream else 0,
    )


def _allows_reasoning(client_request: ClientRequest, min_output_tokens: int) -> bool:
    """Reasoning counts towards the output limit, so it would use up a low limit that is meant for the answer alone."""
    if client_request.effort or client_request.enables_reasoning:
        return client_request.effort != "none"
    return (client_request.max_output_tokens or min_output_tokens) >= min_output_tokens


def build_chain(request: ModelRequest, context: RoutingContext) -> Chain:
    chain = context.policy.build_chain(context.router.catalogue, "loop", context.role)
    reply = next((message for message in reversed(request.messages) if isinstance(message, AssistantMessage)), None)
    if reply and reply.calls and reply.origin and reply.origin.model in chain.models:
        # Only this model can read the reasoning of the tool loop that is under way.
        return replace(chain, preferred=reply.origin.model)
    return chain


def add_cache_settings(
    request: ModelRequest, client_request: ClientRequest, context: RoutingContext, chain: Chain
) -> ModelRequest:
    scope, efficiency = context.scope, context.policy.efficiency
    # Providers route by these keys, so they differ between tenants and between the apps that share an agent.
    prefix_start = request.tools.digest + "".join(request.layers[:1])[:_KEY_CHARACTERS]
    cache_key = compute_digest(str(scope.agent_id), client_request.cache_key or prefix_start)
    opening_text = getattr(request.messages[0], "text", "")[:_KEY_CHARACTERS]
    conversation_key = compute_digest(cache_key, client_request.cache_key or opening_text)
    request = replace(request, cache_key=cache_key, conversation_key=conversation_key)
    if client_request.controls_cache or client_request.prompt.has_breakpoints:
        lifetime: LongCache = "all" if client_request.final_breakpoint == "long" else "none"
        request = replace(
            request,
            cache=efficiency.select_cache_mode(is_extendable=client_request.final_breakpoint is not None),
            layer_breakpoints=tuple(client_request.prompt.layer_breakpoints),
            long_cache=dict.fromkeys(chain.models, lifetime),
        )
    else:
        measured = context.measured_long_cache
        request = replace(
            request,
            cache=efficiency.select_cache_mode(is_extendable=_may_be_extended(request)),
            long_cache={model: efficiency.select_long_cache(measured.get(model, "none")) for model in chain.models},
        )
    return replace(request, cache_metrics=build_cache_metrics(request, scope.tenant_id))


def _may_be_extended(request: ModelRequest) -> bool:
    """Whether it looks like a conversation or a tool loop. A forced tool is a way to get structured output."""
    may_call_tools = bool(request.tools) and not request.parameters.required_tool
    return may_call_tools or any(message.role == "assistant" for message in request.messages)
