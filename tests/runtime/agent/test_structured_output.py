import json
from datetime import datetime, time
from typing import Literal

import httpx2
import pytest
from pydantic import BaseModel, Field, create_model

from runtime.agent.outcomes import Completed, Failed
from runtime.simulator import Call, Fail
from runtime.tools.base import Effect
from runtime.tools.output_schema import InvalidOutput, OutputSchema
from runtime.tools.schema import UnusableSchema
from tests.runtime.agent.harness import TaskHarness

LINE = {"type": "object", "properties": {"sku": {"type": "string"}, "note": {"type": "string"}}, "required": ["sku"]}
SCHEMA = {
    "$defs": {"line": LINE},
    "type": "object",
    "properties": {
        "total": {"type": "number", "minimum": 0, "description": "With tax."},
        "due": {"type": "string", "format": "date"},
        "payer": {"type": ["string", "null"]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
    },
    "required": ["total"],
}
VALID, NEGATIVE = '{"total": 5}', '{"total": -5}'
MODELS = ["claude-sonnet-5", "gpt-5.6-luna", "grok-4.7"]


def create_task(router, **options):
    return TaskHarness(router, **{"output_schema": SCHEMA} | options)


def list_formats(simulator):
    return [request.conversation.output_schema for request in simulator.requests]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (VALID, {"total": 5}),
        (f"Here it is:\r\n```json\r\n{VALID}\r\n```\r\nAnything else?", {"total": 5}),
        ('{"total": 5, "payer": "```a```"}', {"total": 5, "payer": "```a```"}),
        ('{"total": 5, "payer": "a\\u0000"}', {"total": 5, "payer": "a\ufffd"}),
        (
            '{"total": 5, "due": null, "payer": null, "lines": [{"sku": "A", "note": null}]}',
            {"total": 5, "payer": None, "lines": [{"sku": "A"}]},
        ),
    ],
)
def test_a_valid_answer_is_parsed(text, expected):
    assert json.loads(OutputSchema(SCHEMA).parse_answer(text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NEGATIVE, "total: .* minimum"),
        ('{"total": null}', "total: .*number"),
        ('{"total": 5, "due": "tomorrow"}', "due: .*date"),
        ('{"total": 5, "lines": [{}]}', r'lines\[0\]: "sku" is a required'),
        ('{"total": NaN}', "not valid JSON"),
        ('{"total": 1e999}', "not valid JSON"),
        ("The total is 5.", "not valid JSON"),
        ("[" * 100 + "]" * 100, "nests"),
    ],
)
def test_an_invalid_answer_is_rejected_with_its_cause(text, cause):
    with pytest.raises(InvalidOutput, match=cause):
        OutputSchema(SCHEMA).parse_answer(text)


class CardPayment(BaseModel):
    kind: Literal["card"]
    note: str = ""


class CashPayment(BaseModel):
    kind: Literal["cash"]
    note: str | None


class Order(BaseModel):
    payment: CardPayment | CashPayment = Field(discriminator="kind")


@pytest.mark.parametrize(("kind", "expected"), [("card", {}), ("cash", {"note": None})])
def test_a_null_is_removed_according_to_the_matching_union_member(kind, expected):
    answer = OutputSchema(Order.model_json_schema()).parse_answer(json.dumps({"payment": {"kind": kind, "note": None}}))
    assert json.loads(answer) == {"payment": {"kind": kind} | expected}


@pytest.mark.parametrize(("field_type", "text"), [(datetime, "2027-01-09T09:30:00"), (time, "09:30:00")])
def test_a_time_without_an_offset_is_rejected_with_the_required_format(field_type, text):
    schema = OutputSchema(create_model("Meeting", start=field_type).model_json_schema())
    with pytest.raises(InvalidOutput, match=r"start: .* UTC offset"):
        schema.parse_answer(json.dumps({"start": text}))
    assert schema.parse_answer(json.dumps({"start": f"{text}Z"}))


@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "#/missing"}, {"pattern": "("}])
def test_an_invalid_schema_is_refused(schema):
    with pytest.raises(UnusableSchema):
        OutputSchema(schema)


@pytest.mark.parametrize("schema", [{"name": "invoice", "schema": SCHEMA}, {"title": "string", "total": "number"}])
def test_a_wrapper_or_a_map_of_fields_is_not_accepted_as_a_schema_of_any_value(schema):
    with pytest.raises(UnusableSchema, match="but no 'type'"):
        OutputSchema(schema)


@pytest.mark.parametrize("model", MODELS)
def test_the_format_is_the_same_in_every_round_so_the_cache_holds(router, simulator, model):
    simulator.script(Call("product_get"), NEGATIVE, VALID)
    task = create_task(router, model=model, instructions="Be exact. " * 1_500).add_tool("product.get")
    assert task.run().output == {"total": 5}
    first, *later = list_formats(simulator)
    assert (list(first["properties"]), later) == (["total", "due", "payer", "lines"], [first, first])
    assert all(request.usage.cache_read > 3_000 for request in simulator.requests[1:])
    assert "minimum of 0" in simulator.requests[-1].conversation.last_user_text


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"type": "array", "items": {"type": "integer"}}, "[1]"),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, '{"a":1}'),
        ({"type": "object", "properties": {"child": {"$ref": "#"}}}, '{"child":{"child":{}}}'),
        ({"type": "object", "properties": {"value": {}}}, '{"value":null}'),
        ({}, "null"),
    ],
)
def test_a_schema_outside_the_strict_subset_is_only_in_the_prompt(router, simulator, schema, answer):
    simulator.script(answer)
    assert create_task(router, model="gpt-5.6-luna", output_schema=schema).run() == Completed(answer)
    assert list_formats(simulator) == [None]
    assert json.dumps(schema, separators=(",", ":")) in simulator.requests[0].conversation.last_user_text


def test_the_task_fails_after_two_more_invalid_answers(router, simulator):
    simulator.script("Five.", Call("product_get"), NEGATIVE, NEGATIVE)
    task = create_task(router).add_tool("product.get")
    outcome = task.run()
    assert isinstance(outcome, Failed)
    assert (outcome.code, "minimum" in outcome.message) == ("invalid_output", True)
    assert (task.run(), len(simulator.requests)) == (outcome, 4)


def test_a_fallback_without_the_format_is_still_validated(router, simulator):
    simulator.script(Fail("overloaded"), NEGATIVE, VALID)
    policy = {"loop": {"model": "claude-sonnet-5", "fallbacks": ["kimi-k3"]}}
    assert create_task(router, policy=policy).add_tool("product.get").run() == Completed(VALID)
    assert [schema is None for schema in list_formats(simulator)] == [False, True, True]


def test_a_request_whose_format_is_rejected_is_sent_without_it(router, simulator):
    simulator.script(Fail("invalid_request"), Call("product_get"), VALID)
    policy = {"loop": {"model": "claude-sonnet-5", "use_tier_fallbacks": False}}
    assert create_task(router, policy=policy).add_tool("product.get").run() == Completed(VALID)
    assert [schema is None for schema in list_formats(simulator)] == [False, True, True]


@pytest.mark.parametrize(("synthesis", "expected"), [('{"total": 6}', '{"total": 6}'), ("It is 6.", VALID)])
def test_synthesis_is_used_only_if_it_is_valid(router, simulator, synthesis, expected):
    simulator.script(Call("product_get"), VALID, synthesis)
    task = create_task(router, synthesize=True, policy={"efficiency": {"synthesis": "always"}})
    assert task.add_tool("product.get").run() == Completed(expected)
    assert list_formats(simulator)[-1]
    assert "With tax." in simulator.requests[-1].conversation.last_user_text


def test_a_write_is_not_answered_by_an_acknowledgement(router, simulator):
    simulator.script(Call("product_archive", {"id": 7}), VALID, VALID)
    task = create_task(router, goal="Archive product 7.", synthesize=True)
    task.add_tool("product.archive", {"status": "archived", "id": 7}, Effect.WRITE)
    assert task.run() == Completed(VALID)


@pytest.mark.parametrize("model", MODELS)
def test_the_answer_of_a_script_is_validated(router, simulator, model):
    simulator.script(*(Call("kernel_run_script", {"code": f"final_answer({text})"}) for text in (NEGATIVE, VALID)))
    task = create_task(router, model=model, policy={"efficiency": {"scripts": "always"}}).add_tool("product.get")
    assert (task.run().output, len(simulator.requests)) == ({"total": 5}, 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "anthropic/v1/messages",
            {
                "model": "claude-sonnet-5",
                "max_tokens": 99,
                "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            },
        ),
        (
            "openai/v1/responses",
            {
                "model": "gpt-5.6-luna",
                "text": {"format": {"type": "json_schema", "name": "a", "strict": True, "schema": SCHEMA}},
            },
        ),
    ],
)
def test_the_simulator_rejects_a_schema_outside_the_subset(simulator, path, body):
    key = f"sim-{path.partition('/')[0]}-key"
    response = httpx2.post(f"{simulator.url}/{path}", json=body, headers={"Authorization": f"Bearer {key}"})
    assert (response.status_code, "'additionalProperties' must be false" in response.text) == (400, True)
    simulator.reset()
