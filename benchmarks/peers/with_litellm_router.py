"""One call through LiteLLM's `Router`, on Chat Completions."""

import litellm
from job import MAX_OUTPUT_TOKENS, ConversationFactory, Job, Toolbox
from timed import generate_earlier_turns, generate_text


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    """Build a driver that makes one routed call. A job with tools selects the large request."""
    litellm.telemetry = False
    deployment = {"model": f"openai/{job.model}", "api_base": job.base_url, "api_key": job.api_key}
    router = litellm.Router([{"model_name": "benchmark", "litellm_params": deployment}])
    earlier_messages = [{"role": role, "content": text} for role, text in generate_earlier_turns()] if job.tools else []
    tools = {"tools": [{"type": "function", "function": tool} for tool in job.tools]} if job.tools else {}

    def answer_message(message: str) -> str:
        messages = [*earlier_messages, {"role": "user", "content": generate_text() if job.tools else message}]
        return (
            router.completion("benchmark", messages, max_tokens=MAX_OUTPUT_TOKENS, **tools).choices[0].message.content
        )

    return lambda: answer_message
