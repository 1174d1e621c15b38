import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.simulator import Call, calls
from runtime.toolset import ToolSchema, ToolSet, build_wire_names
from tests.runtime.model_calls import GOAL, ID_SCHEMA, ONE_PER_API, build_round_messages, call_model

NAMES = ["crm.find", "crm_find", "crm/find", "x" * 70, "x" * 71, "größe", "product.get"]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_illegal_and_colliding_names_round_trip(router, simulator, model):
    tools = ToolSet.of(ToolSchema.of(name, "A tool.", ID_SCHEMA) for name in NAMES)
    simulator.script(calls(*(Call(tools.get_wire_name(name)) for name in NAMES)))
    first = call_model(router, model, tools=tools)
    assert [call.name for call in first.reply.message.calls] == NAMES
    assert call_model(router, model, GOAL, *build_round_messages(first), tools=tools).success
    assert {"crm_find", "product_get"} < simulator.requests[-1].conversation.tools.keys()


@given(st.lists(st.text("a._é", max_size=4) | st.text("a.", min_size=63, max_size=66), unique=True))
def test_wire_names_are_legal_distinct_and_independent_of_order(names):
    mapped = build_wire_names(names)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in mapped.values())
    assert len(set(mapped.values())) == len(names)
    assert build_wire_names(names[::-1]) == mapped


@pytest.mark.parametrize("model", ONE_PER_API)
def test_the_order_of_tools_and_of_schema_keys_does_not_affect_the_request(router, simulator, model):
    schema = {"type": "object", "required": ["b", "a"], "properties": {"b": {"type": "string"}, "a": {}}}
    for names, parameters in (("xy", schema), ("yx", dict(reversed(schema.items())))):
        call_model(router, model, tools=ToolSet.of(ToolSchema.of(name, "A tool.", parameters) for name in names))
    first, second = simulator.requests
    assert first.raw == second.raw
    assert b'"required":["b","a"]' in first.raw
