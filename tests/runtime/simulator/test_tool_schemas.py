import json

import pytest

from runtime.simulator import Call
from tests.runtime.simulator.clients import STATUS_ERRORS, build_chat_tool, build_messages_tool


@pytest.mark.parametrize(
    ("provider", "parameter", "message"),
    [
        ("openai", {"type": "string", "pattern": r"\p{L}"}, "is not a 'regex'"),
        ("openai", {"type": "string", "pattern": "^(?!x)"}, "lookaround"),
        ("xai", {"type": "string", "pattern": r"\bx"}, "unsupported escape"),
        ("xai", {"type": "string", "enum": []}, "at least one entry"),
        ("xai", {"type": "array", "items": [{"type": "string"}]}, "'items'"),
        ("moonshot", {"type": "string", "enum": ["a", 1]}, "does not match any type"),
        ("anthropic", {"type": "string", "required": True}, "'required'"),
    ],
)
def test_an_unsupported_tool_schema_is_rejected_with_its_path(api, simulator, provider, parameter, message):
    build_tool = build_messages_tool if provider == "anthropic" else build_chat_tool
    with pytest.raises(STATUS_ERRORS):
        api.send_request(provider, tools=[build_tool(schema={"type": "object", "properties": {"a": parameter}})])
    [rejection] = simulator.rejections
    assert message in rejection.error
    assert "parameters.properties.a" in rejection.error


@pytest.mark.parametrize(("provider", "closed"), [("xai", {}), ("openai", {"x": 1})])
def test_only_xai_closes_objects_by_default(api, simulator, provider, closed):
    properties = {"closed": {"type": "object"}, "open": {"type": "object", "additionalProperties": True}}
    simulator.script(Call("save", {"closed": {"x": 1}, "open": {"x": 1}}))
    reply = api.send_chat(provider, tools=[build_chat_tool("save", {"type": "object", "properties": properties})])
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"closed": closed, "open": {"x": 1}}
