import pytest

from runtime.simulator import Raw
from tests.runtime.model_calls import RESPONSES, TOOLS, call_model


@pytest.mark.parametrize(("status", "dispatched"), [("completed", 2), ("incomplete", 0), ("in_progress", 0)])
def test_one_unfinished_call_drops_all_calls_of_a_completed_response(router, simulator, status, dispatched):
    call = {"type": "function_call", "name": "product_get", "arguments": '{"id": 7}'}
    output = [call | {"call_id": "call_1", "status": "completed"}, call | {"call_id": "call_2", "status": status}]
    simulator.script(Raw(200, {"status": "completed", "output": output}))
    reply = call_model(router, RESPONSES, tools=TOOLS).reply
    assert (len(reply.message.calls), reply.complete) == (dispatched, bool(dispatched))


def test_a_reasoning_model_is_asked_for_its_encrypted_reasoning(router, simulator):
    call_model(router, "gpt-6-astra")
    assert simulator.requests[0].body["include"] == ["reasoning.encrypted_content"]
