import json
from contextlib import suppress

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.text.strings import dump_compact_json
from runtime.tools.schema import MAX_PORTABLE_CHARACTERS, ParameterSchema, UnusableSchema

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
OPEN_OBJECT = {"type": "object", "properties": {}, "additionalProperties": True}


def build_object(**properties):
    return {"type": "object", "properties": properties}


def build_ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    "parameters", [{}, build_object(), {"type": ["object", "null"], "additionalProperties": False}]
)
def test_a_tool_without_properties_gets_an_empty_object(parameters):
    assert ParameterSchema(parameters).portable == build_object()


def test_unneeded_keywords_are_removed_but_properties_and_values_of_the_same_name_are_kept():
    title = {"type": "object", "title": "Title", "x-order": 1, "default": {"title": "kept"}}
    parameters = build_object(title=title) | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Arguments",
    }
    assert ParameterSchema(parameters).portable == build_object(title=OPEN_OBJECT | {"default": {"title": "kept"}})


def test_keys_are_sorted_and_arrays_keep_their_order():
    parameters = build_object(b={"type": "string", "enum": ["z", "a"]}, a=STRING) | {"required": ["b", "a"]}
    assert dump_compact_json(ParameterSchema(parameters).portable) == (
        '{"properties":{"a":{"type":"string"},"b":{"enum":["z","a"],"type":"string"}},'
        '"required":["b","a"],"type":"object"}'
    )


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"const": "x"}, {"type": "string", "enum": ["x"]}),
        ({"type": ["string", "null"], "maxLength": 3}, {"anyOf": [STRING | {"maxLength": 3}, {"type": "null"}]}),
        ({"oneOf": [STRING, INTEGER], "description": "d"}, {"anyOf": [STRING, INTEGER], "description": "d"}),
        ({"type": "array", "prefixItems": [STRING, INTEGER]}, {"type": "array", "items": {"anyOf": [STRING, INTEGER]}}),
        ({"allOf": [build_ref("name")], "description": "d"}, STRING | {"description": "d"}),
        (
            {"type": "object", "additionalProperties": build_ref("name")},
            build_object() | {"additionalProperties": STRING},
        ),
        (True, {}),
        (build_object(b=STRING), build_object(b=STRING)),
        ({"type": "object", "additionalProperties": False}, build_object()),
        ({"enum": ["a", 1, None]}, {"anyOf": [STRING | {"enum": ["a"]}, INTEGER | {"enum": [1]}, {"type": "null"}]}),
        ({"enum": [1, 2.5]}, {"type": "number", "enum": [1, 2.5]}),
        ({"type": ["string", "integer"], "enum": ["a"]}, STRING | {"enum": ["a"]}),
    ],
)
def test_a_parameter_is_offered_in_its_portable_form(original, expected):
    assert ParameterSchema(build_object(a=original) | {"$defs": {"name": STRING}}).portable == build_object(a=expected)


@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        (build_object(a=STRING | {"required": True}) | {"required": True}, {"a": "x"}, {}),
        (
            build_object(a=STRING | {"required": True}) | {"$schema": "http://json-schema.org/draft-03/schema#"},
            {"a": ""},
            {},
        ),
        (
            build_object(a=STRING | {"required": True}) | {"$schema": "http://json-schema.org/draft-07/schema#"},
            {"a": ""},
            {},
        ),
        (build_object(required=STRING | {"required": True}), {"required": "x"}, {}),
        (build_object(a={"type": "any"}, b={"divisibleBy": 2}), {"a": [], "b": 4}, {"b": 3}),
        (build_object(a={"extends": STRING, "required": False}), {"a": "x"}, {"a": 1}),
        (build_object(a={"items": [STRING], "additionalItems": INTEGER}), {"a": ["x", 1]}, {"a": ["x", "y"]}),
        (build_object(a={"maximum": 5, "exclusiveMaximum": True}), {"a": 4}, {"a": 5}),
        (build_object(a={"maximum": 5, "exclusiveMaximum": False}), {"a": 5}, {"a": 6}),
        (build_object(a=STRING | {"$id": "#/properties/a"}), {"a": "x"}, {"a": 1}),
        (build_object(a=STRING | {"description": None}) | {"required": None}, {}, {"a": 1}),
        ({"type": "object", "properties": [], "additionalProperties": False}, {}, {"a": 1}),
    ],
)
def test_keywords_of_older_drafts_are_enforced(parameters, valid, invalid):
    schema = ParameterSchema(parameters)
    assert jsonschema_rs.meta.is_valid(schema.portable)
    assert schema.find_argument_error(valid) is None
    assert schema.find_argument_error(invalid)


def test_alternatives_at_the_top_become_one_object_and_are_still_enforced():
    by_id = build_object(kind={"const": "id"}, id=INTEGER) | {"required": ["kind", "id"]}
    by_name = build_object(kind={"const": "name"}, name=STRING) | {"required": ["kind", "name"]}
    schema = ParameterSchema({"oneOf": [by_id, by_name]})
    assert set(schema.portable) == {"type", "properties", "required"}
    assert (list(schema.portable["properties"]), schema.portable["required"]) == (["id", "kind", "name"], ["kind"])
    assert schema.find_argument_error({"kind": "id", "id": 1}) is None
    assert schema.find_argument_error({"kind": "id", "name": "x"})


def test_a_reference_cycle_is_truncated_in_the_portable_schema_and_followed_in_validation():
    schema = ParameterSchema(
        build_object(tree=build_ref("node")) | {"$defs": {"node": build_object(size=INTEGER, next=build_ref("node"))}}
    )
    assert schema.portable == build_object(tree=build_object(size=INTEGER, next=OPEN_OBJECT))
    assert schema.find_argument_error({"tree": {"next": {"next": {"size": "x"}}}}).startswith("tree.next.next.size: ")


def test_definitions_that_all_refer_to_each_other_stay_small():
    names = [f"d{index}" for index in range(25)]
    definitions = {name: build_object(**{target: build_ref(target) for target in names}) for name in names}
    schema = ParameterSchema(build_object(root=build_ref("d0")) | {"$defs": definitions})
    text = dump_compact_json(schema.portable)
    assert "$ref" not in text
    assert len(text) <= MAX_PORTABLE_CHARACTERS
    assert schema.find_argument_error({"root": {"d1": 3}}).startswith("root.d1: ")


def test_exponentially_expanding_references_cannot_stall_validation():
    definitions = {f"d{index}": {"anyOf": [build_ref(f"d{index + 1}")] * 2} for index in range(40)} | {"d40": STRING}
    schema = ParameterSchema(build_object(a=build_ref("d0")) | {"$defs": definitions})
    assert schema.find_argument_error({"a": "x"}) is None
    assert schema.find_argument_error({"a": 1}) == "The arguments do not match the tool's schema."


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([], "should be a JSON Schema object"),
        (STRING, "type: should be 'object'"),
        (build_object(a={"type": "text"}), "properties.a.type: "),
        (build_object(a={"pattern": "("}), "properties.a.pattern: "),
        (build_object(a=build_ref("absent")), "does not exist"),
        (build_object(**{"two words": STRING}), "properties.two words: "),
        (build_object(a={"default": float("nan")}), "cannot be written as JSON"),
        (build_object(a={"description": "x" * 60_000}), "longer than 50,000"),
        (build_object(a={"description": "x" * 600_000}), "longer than 500,000"),
        (json.loads('{"items":' * 100 + "{}" + "}" * 100), "nests more than"),
    ],
)
def test_an_unusable_schema_reports_the_cause(parameters, message):
    with pytest.raises(UnusableSchema) as caught:
        ParameterSchema(parameters)
    assert message in str(caught.value)


def test_remote_and_file_references_are_never_fetched(site, tmp_path):
    site.pages["/"] = (200, {}, b"{}")
    (file := tmp_path / "schema.json").write_text("{}")
    for target in (site.build_url(host="127.0.0.1"), file.as_uri()):
        for parameters in (build_object(a={"$ref": target}), {"not": {"$ref": target}}, {"$schema": target}):
            with pytest.raises(UnusableSchema):
                ParameterSchema(parameters)
    assert site.requests == []


def test_an_argument_error_names_its_path_and_stays_short():
    schema = ParameterSchema(
        build_object(rows={"type": "array", "items": build_object(n=INTEGER)}) | {"additionalProperties": False}
    )
    error = schema.find_argument_error({"rows": [{"n": 1}] + [{"n": "x" * 1000}] * 1000})
    assert error.startswith('rows[1].n: the value is not of type "integer"')
    assert len(error) < 300
    assert "'colour' was unexpected" in schema.find_argument_error({"colour": 1})
    assert schema.find_argument_error([]) == "The arguments should be a JSON object."


leaves = st.sampled_from([{}, True, False, STRING, INTEGER, {"enum": ["a", 1, None]}, {"$ref": "#"}, {"const": "a"}])
schemas = st.recursive(
    leaves,
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "type": st.sampled_from(["object", "array", ["string", "null"]]),
            "properties": st.dictionaries(st.sampled_from(["a", "title"]), inner),
            "required": st.just(["a"]),
            "items": inner,
            **dict.fromkeys(["anyOf", "allOf", "oneOf"], st.lists(inner, min_size=1, max_size=2)),
        },
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(schemas)
def test_any_schema_is_rejected_or_converted_to_a_valid_portable_object(parameters):
    with suppress(UnusableSchema):
        portable = ParameterSchema(parameters).portable
        assert jsonschema_rs.meta.is_valid(portable)
        assert portable["type"] == "object"
        assert "anyOf" not in portable
        assert not any(word in dump_compact_json(portable) for word in ("$ref", "allOf", "oneOf"))
