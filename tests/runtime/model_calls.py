"""Helpers and constants for making model calls in tests."""

from dataclasses import replace

from runtime.messages import ToolResult, ToolResults, UserMessage
from runtime.policy import Chain
from runtime.requests import ModelRequest
from runtime.router import Router
from runtime.toolset import ToolSchema, ToolSet

GOAL = UserMessage("What does product 7 cost?")
ID_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
TOOLS = ToolSet.of([ToolSchema.of("product.get", "Read one product.", ID_SCHEMA)])

RESPONSES, MESSAGES, CHAT = ONE_PER_API = ("gpt-5.6-terra", "claude-sonnet-5", "grok-4.6")
ONE_PER_PROVIDER = (*ONE_PER_API, "kimi-k3", "gemini-3.1-pro-preview", "llama3.1")


def call_model(router, chain, *messages, terms=None, **settings):
    """Complete a request. `chain` is a `Chain`, a model id or a list of model ids."""
    if not isinstance(chain, Chain):
        chain = Chain((chain,) if isinstance(chain, str) else tuple(chain))
    return router.complete(ModelRequest(messages or (GOAL,), **settings), chain, terms)


def build_round_messages(completion, text="It costs $12."):
    """Return the reply's message, and a result of `text` for each of its calls."""
    assert completion.success, completion.attempts
    message = completion.reply.message
    return [message, ToolResults(tuple(ToolResult(text) for _ in message.calls))]


def get_attempt_reasons(completion):
    return [attempt.reason for attempt in completion.attempts]


def generate_prose(topic, sentence_count=300):
    """Generate text about `topic`, at about ten tokens per sentence."""
    return " ".join(f"Rule {number} about {topic} applies to every order." for number in range(sentence_count))


def add_model(router, model_id, base_model_id, **changes):
    """Add a copy of `base_model_id` to the router's catalogue as `model_id`."""
    model = router.catalogue.models[base_model_id].model_copy(
        update={"id": model_id, "provider_model": base_model_id, **changes}
    )
    router.catalogue = router.catalogue.with_models([model])
    return model_id


def copy_router(router, simulator, **variables):
    """Build a router that shares the cooldowns and clock of `router`, with `variables` overridden."""
    return Router(router.catalogue, simulator.environ() | variables, router.cooldowns, router.clock)


def set_simulated_dialect(monkeypatch, simulator, model_id, **changes):
    """Change the simulator's entry for `model_id` until the test ends."""
    key = next(key for key in simulator.models if key[1] == model_id)
    monkeypatch.setitem(simulator.models, key, replace(simulator.models[key], **changes))
