"""Tool schemas as real servers write them, offered to each simulated provider."""

import pytest

from runtime.agent.outcomes import Completed
from runtime.simulator import Call
from tests.runtime.agent.harness import TaskHarness, get_sent_results

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
MODELS = ["grok-4.6", "gpt-6-astra", "kimi-k3", "claude-sonnet-5", "gemini-3.1-pro-preview"]


def build_schema(**properties):
    return {"type": "object", "properties": properties}


def run_call(task, simulator, call):
    """The model attempts `call` under its provider's grammar, then answers."""
    simulator.script(call, "Done.")
    assert task.run() == Completed("Done.")


def test_a_delegated_call_keeps_its_arguments_on_xai(router, simulator):
    task = TaskHarness(router).add_tool("product.get").add_filler_tools(80)
    run_call(task, simulator, Call("kernel_call_task_tool", {"name": "product.get", "arguments": {"id": 7}}))
    assert "kernel_call_task_tool" in simulator.requests[0].conversation.tools
    assert task.executed_calls == [("product.get", {"id": 7})]


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (build_schema(a={"type": "object"}), {"a": {"x": {"y": 1}}}),
        (build_schema(a=build_schema()), {"a": {"x": 1}}),
        (build_schema(a={"type": "object", "additionalProperties": {}}), {"a": {"x": 1}}),
        (build_schema(a=build_schema(b=STRING) | {"additionalProperties": True}), {"a": {"x": 1}}),
        (build_schema(a=build_schema(b=STRING) | {"unevaluatedProperties": True}), {"a": {"x": 1}}),
        (build_schema(a=build_schema(b=STRING) | {"required": ["x"]}), {"a": {"x": 1}}),
        (
            build_schema(a={"type": "object", "patternProperties": {"^x": INTEGER}, "additionalProperties": False}),
            {"a": {"x": 1}},
        ),
        (build_schema(a={"type": "object", "additionalProperties": {"type": "object"}}), {"a": {"x": {"y": 1}}}),
        (build_schema(a={"type": ["object", "null"]}), {"a": {"x": 1}}),
        (build_schema(a={"type": "array", "items": {"type": "object"}}), {"a": [{"x": 1}]}),
        (build_schema(a={"$ref": "#"}, x=INTEGER), {"a": {"a": {"x": 1}}}),
        ({"type": "object", "additionalProperties": True}, {"x": 1}),
        ({"type": "object"}, {"x": 1}),
        ({"additionalProperties": INTEGER}, {"x": 1}),
        ({"anyOf": [build_schema(a=STRING), build_schema(b=STRING) | {"additionalProperties": True}]}, {"x": 1}),
        (build_schema(a=STRING | {"pattern": "^https://"}), {"a": "https://example.com"}),
        (build_schema(a=STRING | {"pattern": r"\.pdf$|^file:"}), {"a": "report.pdf"}),
    ],
)
def test_valid_arguments_can_be_generated_on_xai(router, simulator, parameters, arguments):
    task = TaskHarness(router).add_tool("save", parameters=parameters)
    run_call(task, simulator, Call("save", arguments))
    assert task.executed_calls == [("save", arguments)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("parameter", "valid", "invalid"),
    [
        (STRING | {"pattern": r"^\p{L}+$"}, "Żubr", "42"),
        (STRING | {"pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".a"),
        (STRING | {"pattern": r"^(?<letter>[a-z])\k<letter>$"}, "aa", "ab"),
        (STRING | {"pattern": r"\bcat\b"}, "a cat", "cats"),
        ({"enum": ["auto", 1, 2.5, True, None]}, 2.5, 3),
        ({"type": ["string", "integer"], "enum": ["auto", 1]}, "auto", "manual"),
        ({"enum": [[1, 2], {"a": 1}]}, [1, 2], [2, 1]),
        (build_schema(b=STRING | {"required": True}, c=STRING | {"required": False}), {"b": "x"}, {"c": "x"}),
        ({"type": "array", "items": [STRING, INTEGER], "additionalItems": False}, ["x", 1], ["x", 1, 2]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ],
)
def test_every_provider_accepts_the_offer_and_the_original_is_enforced(
    router, simulator, model, parameter, valid, invalid
):
    task = TaskHarness(router, model=model).add_tool("save", parameters=build_schema(a=parameter))
    simulator.script(Call("save", {"a": invalid}), Call("save", {"a": valid}), "Done.")
    assert task.run() == Completed("Done.")
    assert {request.model for request in simulator.requests} == {model}
    assert task.executed_calls == [("save", {"a": valid})]
    assert get_sent_results(simulator)[0].startswith(("Error: a: ", "Error: a[2]: "))
