"""Models that send an object or array parameter as JSON text."""

import json

import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Paused
from runtime.simulator import Call
from runtime.tools.base import Effect
from tests.runtime.agent.harness import TaskHarness

ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}, "lines": {"type": "array"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "address": {"$ref": "#/$defs/address"},
        "stops": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/address"}}, {"type": "null"}]},
        "labels": {"type": "object", "additionalProperties": {"type": "array"}},
        "note": {"type": "string"},
        "either": {"type": ["string", "object"]},
        "anything": {},
    },
    "$defs": {"address": ADDRESS},
}
OSLO = {"city": "Oslo"}
OSLO_TEXT = json.dumps(OSLO)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"address": OSLO_TEXT}, {"address": OSLO}),
        ({"address": json.dumps(OSLO_TEXT)}, {"address": OSLO}),
        ({"address": '{"lines": "[1]"}'}, {"address": {"lines": [1]}}),
        ({"address": r'{"city": "\u0000"}'}, {"address": {"city": "\ufffd"}}),
        ({"stops": f"[{OSLO_TEXT}]"}, {"stops": [OSLO]}),
        ({"stops": [OSLO_TEXT, OSLO]}, {"stops": [OSLO, OSLO]}),
        ({"labels": {"a": "[]"}}, {"labels": {"a": []}}),
        (
            {"address": "{}", "note": "{}", "either": "{}", "anything": "{}"},
            {"address": {}, "note": "{}", "either": "{}", "anything": "{}"},
        ),
    ],
)
def test_json_text_is_decoded_only_where_the_schema_expects_an_object_or_array(router, simulator, sent, expected):
    task = TaskHarness(router).add_tool("ship", parameters=PARAMETERS)
    simulator.script(Call("ship", sent), "Done.")
    assert task.run() == Completed("Done.")
    assert task.executed_calls == [("ship", expected)]


@pytest.mark.parametrize(
    "text",
    ["Oslo", '{"city": ', "[]", '{"city": 1}', '{"x": NaN}', '{"x": 1e999}', '{"x":' + "[" * 900 + "]" * 900 + "}"],
)
def test_text_that_does_not_decode_to_a_valid_value_is_refused(router, simulator, text):
    task = TaskHarness(router).add_tool("ship", parameters=PARAMETERS)
    simulator.script(Call("ship", {"address": text}), "Done.")
    assert task.run() == Completed("Done.")
    assert (task.executed_calls, task.statuses) == ([], [ToolCallStatus.REFUSED])
    assert task.results[0].text.startswith("address")


def test_arguments_that_are_encoded_twice_as_a_whole_are_decoded(router, simulator):
    task = TaskHarness(router).add_tool("ship", parameters=PARAMETERS)
    simulator.script(Call("ship", json.dumps(json.dumps({"address": OSLO}))), "Done.")
    task.run()
    assert task.executed_calls == [("ship", {"address": OSLO})]


def test_the_arguments_of_a_delegated_call_are_decoded(router, simulator):
    task = TaskHarness(router).add_tool("ship", parameters=PARAMETERS).add_filler_tools(80)
    arguments = {"name": "ship", "arguments": json.dumps({"address": OSLO_TEXT})}
    simulator.script(Call("kernel_call_task_tool", arguments), "Done.")
    task.run()
    assert task.executed_calls == [("ship", {"address": OSLO})]


def test_the_approver_sees_the_decoded_arguments(router, simulator):
    task = TaskHarness(router).add_tool("ship", effect=Effect.DESTRUCTIVE, parameters=PARAMETERS)
    simulator.script(Call("ship", {"address": OSLO_TEXT}), "Done.")
    assert task.run() == Paused("approval")
    assert [json.loads(request.arguments) for request in task.approval_requests.values()] == [{"address": OSLO}]
    assert task.decide_approvals("approved").run() == Completed("Done.")
    assert task.executed_calls == [("ship", {"address": OSLO})]


def test_a_write_is_not_repeated_in_another_encoding_after_a_resume(router, simulator):
    task = (
        TaskHarness(router)
        .add_tool("ship", effect=Effect.WRITE, parameters=PARAMETERS)
        .add_tool("wipe", effect=Effect.DESTRUCTIVE)
    )
    simulator.script(Call("ship", {"address": OSLO_TEXT}), Call("wipe"), Call("ship", {"address": OSLO}), "Done.")
    assert task.run() == Paused("approval")
    assert task.decide_approvals("denied").run() == Completed("Done.")
    assert task.statuses == [ToolCallStatus.OK, ToolCallStatus.DENIED, ToolCallStatus.REPEATED]
