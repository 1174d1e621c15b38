"""LangChain's `create_agent`, storing nothing, with prompt caching on."""

from job import MAX_OUTPUT_TOKENS, MAX_ROUNDS, ConversationFactory, Job, Toolbox
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI


def build_tools(job: Job, build_function) -> list[StructuredTool]:
    return [
        StructuredTool(
            name=tool["name"],
            description=tool["description"],
            args_schema=tool["parameters"],
            func=build_function(tool["name"]),
        )
        for tool in job.tools
    ]


def make_agent(job: Job, tools: list[StructuredTool], middleware=(), **options):
    settings = {"model": job.model, "base_url": job.base_url, "api_key": job.api_key, "max_tokens": MAX_OUTPUT_TOKENS}
    system = {"type": "text", "text": job.instructions}
    if job.provider == "anthropic":
        model, caching = ChatAnthropic(**settings), [AnthropicPromptCachingMiddleware()]
    else:
        model, caching = ChatOpenAI(**settings, use_responses_api=True), []
        # Its OpenAI middleware only sets a routing key. This is what lets tasks share their tools and instructions.
        system["prompt_cache_breakpoint"] = {"mode": "explicit"}
    return create_agent(
        model, tools, system_prompt=SystemMessage([system]), middleware=[*middleware, *caching], **options
    )


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    return build_conversation_factory(make_agent(job, build_tools(job, toolbox.build_function)))


def build_conversation_factory(agent) -> ConversationFactory:
    def start_conversation():
        history = []

        def answer_message(message: str) -> str:
            state = agent.invoke({"messages": [*history, HumanMessage(message)]}, {"recursion_limit": 2 * MAX_ROUNDS})
            history[:] = state["messages"]
            return str(history[-1].text)

        return answer_message

    return start_conversation
