import pytest

from agents.models import OutboxEvent, Task
from tests.service.engine import run_task

SCHEMA = {
    "type": "object",
    "properties": {"total": {"type": "number"}, "by": {"type": "string"}},
    "required": ["total"],
}


def test_the_validated_value_is_in_the_task_and_its_callback(api, simulator):
    simulator.script("It is 5.", '{"total": 5, "by": null}')
    task = run_task(api, output_schema=SCHEMA)
    assert (task["status"], task["output"], task["result"]) == ("completed", {"total": 5}, '{"total":5}')
    assert OutboxEvent.objects.get(type="task.completed").data["output"] == {"total": 5}
    assert list(simulator.requests[0].conversation.output_schema["properties"]) == ["total", "by"]


def test_a_task_without_a_valid_answer_fails(api, simulator):
    simulator.script(*['{"total": "five"}'] * 3)
    task = run_task(api, output_schema=SCHEMA)
    assert (task["status"], task["error"]["code"], task["output"]) == ("failed", "invalid_output", None)


def test_a_task_without_a_schema_has_no_output(api, simulator):
    simulator.script('{"total": 5}')
    assert run_task(api)["output"] is None


def test_a_stored_secret_is_masked_in_the_output(api, simulator):
    api.post("/api/v1/secrets", {"name": "SHOP_TOKEN", "value": 'token"0123456789'})
    simulator.script('{"total": 5, "by": "\\u0074oken\\"0123456789"}')
    assert run_task(api, output_schema=SCHEMA)["output"] == {"total": 5, "by": "[redacted]"}


@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "other.json"}, {"required": "total"}, [], "object"])
def test_an_invalid_schema_is_refused(api, schema):
    response = api.post("/api/v1/tasks", {"goal": "Go.", "output_schema": schema})
    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, ["output_schema"])
    assert not Task.objects.exists()
