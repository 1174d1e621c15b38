"""An openai-agents agent on the Responses API, with tracing off and no session."""

import json

from job import MAX_OUTPUT_TOKENS, MAX_ROUNDS, ConversationFactory, Job, Toolbox
from openai import AsyncOpenAI

from agents import Agent, FunctionTool, ModelSettings, OpenAIResponsesModel, Runner, set_tracing_disabled


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    set_tracing_disabled(True)

    def build_tool(tool: dict) -> FunctionTool:
        async def invoke_tool(context: object, arguments: str) -> str:
            return toolbox.call_tool(tool["name"], json.loads(arguments))

        return FunctionTool(
            tool["name"], tool["description"], tool["parameters"], invoke_tool, strict_json_schema=False
        )

    agent = Agent(
        "benchmark",
        instructions=job.instructions,
        tools=list(map(build_tool, job.tools)),
        model=OpenAIResponsesModel(job.model, AsyncOpenAI(base_url=job.base_url, api_key=job.api_key)),
        model_settings=ModelSettings(max_tokens=MAX_OUTPUT_TOKENS),
    )
    return lambda: lambda message: Runner.run_sync(agent, message, max_turns=MAX_ROUNDS).final_output
