"""LangChain with prompt caching, and the middleware of LangChain and deepagents that a job's options select.

- `scripts`: `CodeInterpreterMiddleware`, with the tools callable only from scripts.
- `search`: the matches for each query, from `ToolSearchMiddleware`.
- `result_characters`: `FilesystemMiddleware` stores a larger result and shows a preview.
- `history_tokens`: `ContextEditingMiddleware` clears old results from a longer history.

`create_deep_agent` is not used, because its planning and sub-agent prompts would only add tokens.
"""

import warnings
from functools import partial

from deepagents.middleware import FilesystemMiddleware
from job import ConversationFactory, Job, Toolbox, run_driver
from langchain.agents.middleware import (
    BM25ToolRetriever,
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    ToolSearchMiddleware,
    wrap_model_call,
)
from langchain_core.messages import SystemMessage
from langchain_core.tools import StructuredTool
from langchain_quickjs import CodeInterpreterMiddleware
from pydantic import Field, create_model
from with_langchain import build_conversation_factory, build_tools, make_agent

_CHARACTERS_PER_TOKEN = 4
# The default of 5 can expire on a busy machine while the interpreter starts.
_SCRIPT_TIMEOUT_SECONDS = 300
_SIGNATURES_START = "```typescript\n/**"
_PARAMETER_TYPES = {"string": str, "array": list[str]}


@wrap_model_call
def _remove_signatures(request, handler):
    """Remove the interpreter's list of every tool from the system prompt, since a search returns their schemas."""
    blocks = [block | {"text": block["text"].split(_SIGNATURES_START)[0]} for block in request.system_message.content]
    return handler(request.override(system_message=SystemMessage(blocks)))


def _convert_to_script_tool(tool: StructuredTool) -> StructuredTool:
    """Replace the JSON Schema of `tool` with a pydantic model, without which the interpreter lists no parameters."""
    schema = tool.args_schema
    fields = {
        name: (
            _PARAMETER_TYPES[parameter["type"]],
            Field(... if name in schema["required"] else None, description=parameter.get("description")),
        )
        for name, parameter in schema["properties"].items()
    }

    def call_tool(**arguments):
        return tool.func(**{name: value for name, value in arguments.items() if value is not None})

    return tool.model_copy(update={"args_schema": create_model(tool.name, **fields), "func": call_tool})


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    options, middleware = job.options, []
    search = partial(ToolSearchMiddleware, retriever=BM25ToolRetriever(k=options.get("search", 1)))
    if options.get("scripts"):
        tools, script_tools = [], build_tools(job, toolbox.build_function)
        exposed_tools = list(map(_convert_to_script_tool, script_tools))
        middleware.append(CodeInterpreterMiddleware(ptc=exposed_tools, mode="call", timeout=_SCRIPT_TIMEOUT_SECONDS))
        if options.get("search"):
            middleware += [_remove_signatures, search(searchable_tools=lambda *_: script_tools, loading=None)]
    else:
        # With JSON Lines, `grep` returns one row of a stored result.
        tools = build_tools(job, partial(toolbox.build_text_function, use_json_lines="result_characters" in options))
        if options.get("search"):
            middleware.append(search(searchable_tools=tools, loading="dispatch"))
    if max_characters := options.get("result_characters"):
        max_tokens = max_characters // _CHARACTERS_PER_TOKEN
        middleware.append(FilesystemMiddleware(tool_token_limit_before_evict=max_tokens, tools=["read_file", "grep"]))
    if max_tokens := options.get("history_tokens"):
        middleware.append(ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=max_tokens)]))
    return build_conversation_factory(make_agent(job, tools, middleware))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".* is in beta")
    run_driver(build_driver)
