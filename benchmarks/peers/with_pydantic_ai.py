"""A pydantic-ai agent with `cache=True`."""

from job import MAX_OUTPUT_TOKENS, MAX_ROUNDS, ConversationFactory, Job, Toolbox
from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    return build_conversation_factory(job, toolbox.build_function)


def build_conversation_factory(job: Job, build_function, capabilities=()) -> ConversationFactory:
    if job.provider == "anthropic":
        model = AnthropicModel(job.model, provider=AnthropicProvider(base_url=job.base_url, api_key=job.api_key))
    else:
        model = OpenAIResponsesModel(job.model, provider=OpenAIProvider(base_url=job.base_url, api_key=job.api_key))
    tools = [
        Tool.from_schema(build_function(tool["name"]), tool["name"], tool["description"], tool["parameters"])
        for tool in job.tools
    ]
    settings = {"cache": True, "max_tokens": MAX_OUTPUT_TOKENS}
    agent = Agent(model, instructions=job.instructions, tools=tools, model_settings=settings, capabilities=capabilities)

    def start_conversation():
        history = []

        def answer_message(message: str) -> str:
            run = agent.run_sync(message, message_history=history, usage_limits=UsageLimits(request_limit=MAX_ROUNDS))
            history[:] = run.all_messages()
            return run.output

        return answer_message

    return start_conversation
