"""The generation parameters that each provider rejects."""

import pytest

from tests.runtime.simulator.clients import build_chat_tool, build_messages_tool, build_user_message
from tests.runtime.simulator.test_rejections import assert_rejected

SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}
USER_MESSAGE = build_user_message("Hi")
OPEN_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("provider", "cause", "options"),
    [
        ("openai", "'stop' is not supported", {"model": "gpt-6-luna", "stop": "END"}),
        ("openai", "'presence_penalty' is not supported", {"model": "gpt-6-luna", "presence_penalty": 1}),
        ("openai", "array too long", {"model": "gpt-4o", "stop": list("abcde")}),
        ("openai", "verbosity", {"model": "gpt-4o", "verbosity": "low"}),
        ("openai", "from 0 to 2", {"model": "gpt-4o", "temperature": 3}),
        ("openai", "the word 'json'", {"response_format": {"type": "json_object"}}),
        ("xai", "'stop' is not supported", {"stop": "END"}),
        ("xai", "'frequency_penalty' is not supported", {"frequency_penalty": 1}),
        (
            "xai",
            "tool_choice.name",
            {"tools": [build_chat_tool()], "tool_choice": {"type": "function", "function": {"name": "other"}}},
        ),
        ("gemini", "'seed' is not supported", {"seed": 1}),
        ("moonshot", "only 0.95 is allowed", {"top_p": 1}),
        ("anthropic", "non-whitespace", {"stop_sequences": ["\n"]}),
        ("anthropic", "only allowed when 'tools'", {"tool_choice": {"type": "any"}}),
        ("anthropic", "disable_parallel", {"tool_choice": {"type": "none", "disable_parallel_tool_use": True}}),
        (
            "anthropic",
            "additionalProperties",
            {"tools": [build_messages_tool() | {"input_schema": OPEN_SCHEMA, "strict": True}]},
        ),
        ("anthropic", "not supported on this model", {"messages": [USER_MESSAGE, SYSTEM_MESSAGE]}),
        (
            "anthropic",
            "must follow a user message",
            {"model": "claude-opus-5", "messages": [USER_MESSAGE, SYSTEM_MESSAGE, USER_MESSAGE]},
        ),
    ],
)
def test_an_unsupported_parameter_is_rejected(api, provider, cause, options):
    assert assert_rejected(cause, api.send_request, provider, **options) == 400
